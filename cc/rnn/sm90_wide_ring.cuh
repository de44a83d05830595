// How the blocks of a wide team hand each other the operand: through a ring of slots in L2.
//
// There is no flag and no barrier between blocks. A slot starts out full of a word that no result
// can be, and readers poll the data itself. Conversions give only positive NaNs, so all ones will
// do.
//
// A block that sends round r has read all of r - 1, so every block has finished with r - 2. It
// empties its own part of that slot, which round r + 2 will use, and fences. Nobody polls for r + 2
// before seeing this block's r + 1, which comes after the fence.
#pragma once

#include "common/memory.cuh"
#include "common/split.cuh"
#include "rnn/slab.cuh"
#include "rnn/wide_tiling.h"

namespace jaxgpu::rnn::wide {

inline constexpr uint32_t kEmpty = ~0u;

// What the tensor cores multiply. float16 has TF32's precision, and scales give it the range.
template <class T>
using Narrow = std::conditional_t<sizeof(T) == 4, float16, T>;
template <class T>
inline constexpr bool kIsScaled = sizeof(T) == 4;

// They order as the magnitudes do, with NaN on top.
__device__ __forceinline__ uint32_t magnitude_bits(float x) {
  return __float_as_uint(x) & ~0u >> 1;
}
__device__ __forceinline__ LineScale scale_for(uint32_t largest) {
  return {ExponentRange::of(__uint_as_float(largest)), true};
}

// A slot is [slab][tile of 8 rows]. A tile is [row][64 bytes], so that a warp's load is one dense
// run, and then for float32 [row][2] scales: the root of the factor that 16 values were divided by.
template <class T>
class Ring {
 public:
  static constexpr int kTileBytes = kTileRows * slab_row_bytes(sizeof(T));

  __device__ Ring(void* rings, int team, int rows, int slot_bytes)
      : slots_(static_cast<std::byte*>(rings) + team * kRingSlots * slot_bytes),
        slab_bytes_(rows / kTileRows * kTileBytes),
        slot_bytes_(slot_bytes) {}

  __device__ int slab_bytes() const { return slab_bytes_; }

  __device__ int offset(uint32_t row, uint32_t k) const {
    return tile_offset(row, k) + row % kTileRows * kSlabBytes + k % kSlabDepth * 2;
  }
  __device__ int scale_offset(uint32_t row, uint32_t k) const {
    return tile_offset(row, k) + kTileRows * kSlabBytes + row % kTileRows * 8 + k / kUnits % 2 * 4;
  }

  // Rounds count on from one job to the next.
  __device__ std::byte* slot(uint32_t round) const {
    return slots_ + round % kRingSlots * slot_bytes_;
  }

 private:
  __device__ int tile_offset(uint32_t row, uint32_t k) const {
    return k / kSlabDepth * slab_bytes_ + row / kTileRows * kTileBytes;
  }

  std::byte* slots_;
  int slab_bytes_, slot_bytes_;
};

// These go to L2, where every block sees the same. Each word arrives whole.

__device__ __forceinline__ void post(uint32_t word, void* to) {
  asm volatile("st.relaxed.gpu.global.b32 [%0], %1;" ::"l"(to), "r"(word) : "memory");
}

// This thread's posts so far become visible before any of its later ones.
__device__ __forceinline__ void fence_posts() { asm volatile("fence.release.gpu;" ::: "memory"); }

__device__ __forceinline__ void poll_if(bool condition, uint32_t& word, const void* from) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p ld.relaxed.gpu.global.b32 %0, [%2]; }"
               : "+r"(word)
               : "r"(int{condition}), "l"(from)
               : "memory");
}

__device__ __forceinline__ void poll_if(bool condition, uint32_t (&w)[4], const void* from) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %4, 0; @p ld.relaxed.gpu.global.v4.b32 {%0,%1,%2,%3}, [%5]; }"
      : "+r"(w[0]), "+r"(w[1]), "+r"(w[2]), "+r"(w[3])
      : "r"(int{condition}), "l"(from)
      : "memory");
}

// A lane's eight values of one row of a slab.
template <class T>
struct Parcel {
  Chunk<Narrow<T>> values;
  uint32_t root;

  __device__ bool is_missing() const {
    const uint32_t* w = values.words;
    return max(max(max(w[0], w[1]), max(w[2], w[3])), kIsScaled<T> ? root : 0) == kEmpty;
  }

  __device__ void poll(bool condition, const std::byte* from, int to_scale) {
    poll_if(condition, values.words, from);
    if constexpr (kIsScaled<T>) poll_if(condition, root, from + to_scale);
  }
};

// Barriers within a block. Each warp that takes part must call them.
enum Barrier { kSumsWritten = 1, kSumsRead, kWeightsLoaded };

__device__ __forceinline__ void meet(Barrier barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(int{barrier}), "r"(threads) : "memory");
}

}  // namespace jaxgpu::rnn::wide
