// Copies into shared memory, and fragment loads from it. Addresses are 32-bit shared-memory ones.
//
// Turing has no cp.async. There a copy is done when it returns, and nothing is left to wait for.
#pragma once

#include "common/device/shared.cuh"

namespace jaxgpu {

// Copies 4, 8 or 16 bytes, or writes as many zeros and reads nothing. Only 16 can bypass L1.
template <int kBytes = 16, bool kThroughL1 = (kBytes < 16)>
__device__ __forceinline__ void copy_or_zero(bool inside, uint32_t to, const void* from) {
  if constexpr (kInstructions.has_async_copies()) {
    static constexpr char kCache[] = {'c', kThroughL1 ? 'a' : 'g', 0};
    asm volatile(
        "{ .reg .pred p; setp.eq.b32 p, %2, 0; cp.async.%4.shared.global [%0], [%1], %3, p; }" ::
            "r"(to),
        "l"(from), "r"(int{inside}), "n"(kBytes), "C"(kCache)
        : "memory");
  } else {
    Packed<float, kBytes / 4> words = {};
    load_if(inside, words, from);
    store_shared_if(true, words, to);
  }
}

// Loads two bytes, which cp.async cannot move.
__device__ __forceinline__ uint32_t load_half_or_zero(bool inside, const void* from) {
  uint32_t value = 0;
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p ld.global.nc.u16 %0, [%2]; }"
               : "+r"(value)
               : "r"(int{inside}), "l"(from));
  return value;
}

// One of the barrier's arrivals, made when this thread's copies so far have landed.
__device__ __forceinline__ void arrive_after_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

__device__ __forceinline__ void wait_for_all_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

__device__ __forceinline__ void commit_copies() {
  if constexpr (kInstructions.has_async_copies()) {
    asm volatile("cp.async.commit_group;" ::: "memory");
  }
}

// Waits for all but the last `pending` groups, of which there may be up to kMost.
template <int kMost>
__device__ __forceinline__ void wait_for_copies(int pending) {
  if constexpr (kInstructions.has_async_copies()) {
    if constexpr (kMost > 0) {
      if (pending < kMost) return wait_for_copies<kMost - 1>(pending);
    }
    asm volatile("cp.async.wait_group %0;" ::"n"(kMost) : "memory");
  }
}

// Four 8 x 8 matrices of 16-bit values. Lane 8i + r gives the address of row r of matrix i.
template <bool kTranspose>
__device__ __forceinline__ void load_matrices(uint32_t (&to)[4], uint32_t address) {
  if constexpr (kTranspose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address)
                 : "memory");
  }
}

}  // namespace jaxgpu
