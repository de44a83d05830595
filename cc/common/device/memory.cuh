// Predicated loads and stores. In a loop that is bound by latency, the branches that the compiler
// builds around an `if` cost more than the accesses, and stop it from interleaving the rest.
#pragma once

#include "common/device/packed.cuh"

namespace jaxgpu {

// An instruction that runs only if operand 0 is not zero.
#define JAXGPU_IF(instruction) "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p " instruction "; }"

// A store of 2, 4, 8 or 16 bytes from the words `w`. Operands 0 to 2 are the condition, the address
// and one that `tail` may use.
#define JAXGPU_STORE_IF(op, tail, w, bytes, ...)                                                   \
  if constexpr ((bytes) == 2) {                                                                    \
    asm volatile(JAXGPU_IF(op ".b16 [%1], %3" tail)::__VA_ARGS__, "h"((w)[0]) : "memory");         \
  } else if constexpr ((bytes) == 4) {                                                             \
    asm volatile(JAXGPU_IF(op ".b32 [%1], %3" tail)::__VA_ARGS__, "r"((w)[0]) : "memory");         \
  } else if constexpr ((bytes) == 8) {                                                             \
    asm volatile(JAXGPU_IF(op ".v2.b32 [%1], {%3,%4}" tail)::__VA_ARGS__, "r"((w)[0]), "r"((w)[1]) \
                 : "memory");                                                                      \
  } else {                                                                                         \
    static_assert((bytes) == 16);                                                                  \
    asm volatile(JAXGPU_IF(op ".v4.b32 [%1], {%3,%4,%5,%6}" tail)::__VA_ARGS__, "r"((w)[0]),       \
                 "r"((w)[1]), "r"((w)[2]), "r"((w)[3])                                             \
                 : "memory");                                                                      \
  }

// A load of 2, 4, 8 or 16 bytes into the words `w`.
#define JAXGPU_LOAD_IF(op, w, bytes, ...)                                                        \
  if constexpr ((bytes) == 2) {                                                                  \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p " op ".b16 %0, [%2]; }"               \
                 : "+h"((w)[0])                                                                  \
                 : __VA_ARGS__);                                                                 \
  } else if constexpr ((bytes) == 4) {                                                           \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p " op ".b32 %0, [%2]; }"               \
                 : "+r"((w)[0])                                                                  \
                 : __VA_ARGS__);                                                                 \
  } else if constexpr ((bytes) == 8) {                                                           \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p " op ".v2.b32 {%0,%1}, [%3]; }"       \
                 : "+r"((w)[0]), "+r"((w)[1])                                                    \
                 : __VA_ARGS__);                                                                 \
  } else {                                                                                       \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %4, 0; @p " op ".v4.b32 {%0,%1,%2,%3}, [%5]; }" \
                 : "+r"((w)[0]), "+r"((w)[1]), "+r"((w)[2]), "+r"((w)[3])                        \
                 : __VA_ARGS__);                                                                 \
  }

// Leaves `to` as it is when `condition` is false. With `kIsLive`, here and in `store_if`, another
// block may access the same address at the same time. The access then goes to L2, and no word is
// torn.
template <bool kIsLive = false, class T, int N>
__device__ __forceinline__ void load_if(bool condition, Packed<T, N>& to, const void* from) {
#pragma unroll
  for (int i = 0; i < to.kWords; i += 4) {
    const uint32_t* place = static_cast<const uint32_t*>(from) + i;
    if constexpr (kIsLive) {
      JAXGPU_LOAD_IF("ld.relaxed.gpu.global", to.words + i, sizeof(to), "r"(int{condition}),
                     "l"(place));
    } else {
      JAXGPU_LOAD_IF("ld.global", to.words + i, sizeof(to), "r"(int{condition}), "l"(place));
    }
  }
}

// Zero when `condition` is false.
__device__ __forceinline__ uint32_t load_byte_if(bool condition, const uint8_t* from) {
  uint32_t byte = 0;
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p ld.global.u8 %0, [%2]; }"
               : "+r"(byte)
               : "r"(int{condition}), "l"(from));
  return byte;
}

template <bool kIsLive = false, class T, int N>
__device__ __forceinline__ void store_if(bool condition, const Packed<T, N>& from, void* to) {
  constexpr int kBytes = alignof(Packed<T, N>);
#pragma unroll
  for (int i = 0; i < from.kWords; i += 4) {
    uint32_t* place = static_cast<uint32_t*>(to) + i;
    if constexpr (kIsLive) {
      JAXGPU_STORE_IF("st.relaxed.gpu.global", "", from.words + i, kBytes, "r"(int{condition}),
                      "l"(place), "n"(0));
    } else {
      JAXGPU_STORE_IF("st.global", "", from.words + i, kBytes, "r"(int{condition}), "l"(place),
                      "n"(0));
    }
  }
}

__device__ __forceinline__ void prefetch_to_l2_if(bool condition, const void* address) {
  asm volatile(JAXGPU_IF("prefetch.global.L2 [%1]")::"r"(int{condition}), "l"(address));
}

// Older GPUs, and compilers before CUDA 12.8, have only fences that order all memory both ways.
inline constexpr bool kHasLightFences =
    kInstructions.has_clusters() && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208;

// Whoever reads a relaxed store that follows a release fence, and then passes an acquire fence,
// sees all that came before the first fence.
__device__ __forceinline__ void fence_release() {
  if constexpr (kHasLightFences) {
    asm volatile("fence.release.gpu;" ::: "memory");
  } else {
    asm volatile("fence.acq_rel.gpu;" ::: "memory");
  }
}

__device__ __forceinline__ void fence_acquire() {
  if constexpr (kHasLightFences) {
    asm volatile("fence.acquire.gpu;" ::: "memory");
  } else {
    asm volatile("fence.acq_rel.gpu;" ::: "memory");
  }
}

// A counter that orders memory between blocks: whoever reads a count sees what was written before.
__device__ __forceinline__ void increment_release(uint32_t* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

__device__ __forceinline__ uint32_t load_acquire(const uint32_t* counter) {
  uint32_t count;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}

// Makes the compiler finish computing `value` here. Left alone, it puts work off until the first
// use, which may be on the far side of a wait.
template <class Value>
__device__ __forceinline__ void compute_now(Value& value) {
  float floats[sizeof(Value) / sizeof(float)];
  static_assert(sizeof(floats) == sizeof(Value));
  memcpy(floats, &value, sizeof(Value));
#pragma unroll
  for (float& element : floats) asm volatile("" : "+f"(element));
  memcpy(&value, floats, sizeof(Value));
}

// Returns `value`, hiding where it came from. The compiler must then keep it in a register rather
// than work it out again at each use. The whole warp must call this.
__device__ __forceinline__ uint32_t keep_in_register(uint32_t value) {
  return __shfl_xor_sync(~0u, value, 0);
}

}  // namespace jaxgpu
