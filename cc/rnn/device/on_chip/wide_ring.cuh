// The link through L2, by which a team's blocks hand each other the operand: a ring of slots.
//
// There is no flag and no barrier between blocks. A slot starts out full of a word that no result
// can be, and readers poll the data itself. That word is all ones, a negative NaN, since
// conversions give only positive NaNs.
//
// A block that sends round r has read all of round r - 1. Every block computed its part of r - 1
// from its last reads of r - 2, so no read of r - 2 can still be to come. The sender therefore
// empties its own part of r - 2's slot, which round r + S - 2 will use if there are S slots.
//
// A fence takes about as long as a step, so there is only one of each kind in a period of P rounds,
// with P <= S - 3. Senders pass a release fence after they send a round f that starts a period, and
// f <= r + P - 1 for the first such round from r. A reader passes an acquire fence after it has
// seen f + 1, which is at most r + S - 3. So when it polls for r + S - 2 it finds the slot empty or
// new, and never as it was in round r - 2.
#pragma once

#include "common/device/memory.cuh"
#include "common/device/pieces.cuh"
#include "rnn/device/on_chip/wide_tiling.h"
#include "rnn/device/slab.cuh"

namespace jaxgpu::rnn::wide {

// `Narrow<T>` is the type that the tensor cores multiply. A scaled type becomes float16, which has
// TF32's precision, and the scales give it the range.
template <class T>
inline constexpr bool kIsScaled = is_scaled(kDType<T>, kInstructions);
template <class T>
using Narrow = std::conditional_t<kIsScaled<T>, float16, T>;

// The bits of |x|. As integers they order as the magnitudes do, with NaN on top.
__device__ __forceinline__ uint32_t magnitude_bits(float x) {
  return __float_as_uint(x) & ~0u >> 1;
}
__device__ __forceinline__ LineScale scale_for(uint32_t largest) {
  return {ExponentRange::of(__uint_as_float(largest)), true};
}

// A slot is [slab][row][64 bytes]. Any scales follow: for each block's 16 values of a row, the
// square root of the factor that they were divided by. Polling costs by the cache line, so what a
// warp loads at once is one dense run, and the scales are [slab][16 rows][row of 8][block][tile].
template <int kTiles>
class Ring {
 public:
  __device__ Ring(void* rings, int length, int team, int rows, const Geometry& g)
      : slots_(static_cast<std::byte*>(rings) + team * length * g.slot_bytes),
        length_(length),
        rows_(rows),
        slabs_(g.slabs),
        slot_bytes_(g.slot_bytes) {}

  __device__ int offset(uint32_t row, uint32_t k) const {
    return (k / kSlabDepth * rows_ + row) * kSlabBytes + k % kSlabDepth * 2;
  }

  __device__ int scale_offset(uint32_t row, uint32_t k) const {
    const int set = row / (kTiles * kTileRows) * kTiles * kTileRows;
    const int within = (row % kTileRows * 2 + k / kUnits % 2) * kTiles + row / kTileRows % kTiles;
    return slabs_ * rows_ * kSlabBytes + ((k / kSlabDepth * rows_ + set) * 2 + within) * 4;
  }

  __device__ int slab_bytes() const { return rows_ * kSlabBytes; }
  __device__ int slab_scale_bytes() const { return rows_ * 8; }

  // Round numbers continue from one job to the next.
  __device__ std::byte* slot(uint32_t round) const {
    return slots_ + (round & (length_ - 1)) * slot_bytes_;
  }

  // The period is 1 for a short ring, and 4 for a long one.
  __device__ bool starts_a_period(uint32_t round) const {
    static_assert(kShortRing == 4 && kLongRing == 8);
    return length_ == kShortRing || round % 4 == 0;
  }

 private:
  std::byte* slots_;
  int length_, rows_, slabs_, slot_bytes_;
};

// These stores and loads go to L2, where every block sees the same values. Each word arrives whole.

__device__ __forceinline__ void post(const uint32_t (&w)[1], void* to) {
  asm volatile("st.relaxed.gpu.global.b32 [%0], %1;" ::"l"(to), "r"(w[0]) : "memory");
}

__device__ __forceinline__ void post(const uint32_t (&w)[2], void* to) {
  asm volatile("st.relaxed.gpu.global.v2.b32 [%0], {%1,%2};" ::"l"(to), "r"(w[0]), "r"(w[1])
               : "memory");
}

__device__ __forceinline__ void poll_if(bool condition, uint32_t (&w)[1], const void* from) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p ld.relaxed.gpu.global.b32 %0, [%2]; }"
               : "+r"(w[0])
               : "r"(int{condition}), "l"(from)
               : "memory");
}

__device__ __forceinline__ void poll_if(bool condition, uint32_t (&w)[2], const void* from) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.relaxed.gpu.global.v2.b32 {%0,%1}, [%3]; }"
      : "+r"(w[0]), "+r"(w[1])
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

// A lane's part of one slab: eight values from one row of each tile.
template <class T, int kTiles>
struct Parcel {
  Chunk<Narrow<T>> values[kTiles];
  uint32_t roots[kTiles];

  __device__ bool is_missing() const {
    uint32_t most = 0;
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const uint32_t* w = values[tile].words;
      most = max(most, max(max(w[0], w[1]), max(w[2], w[3])));
      if constexpr (kIsScaled<T>) most = max(most, roots[tile]);
    }
    return most == kEmpty;
  }

  __device__ void poll(bool condition, const std::byte* from, const std::byte* scales) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      poll_if(condition, values[tile].words, from + tile * kTileRows * kSlabBytes);
    }
    if constexpr (kIsScaled<T>) poll_if(condition, roots, scales);
  }
};

}  // namespace jaxgpu::rnn::wide
