// Ampere's asynchronous copies and fragment loads. Addresses are 32-bit shared-memory ones.
#pragma once

#include <cstdint>

#include "common/packed.cuh"

namespace jaxgpu::sm80 {

// Copies 16 bytes, or writes 16 zeros and reads nothing.
__device__ __forceinline__ void copy_or_zero(bool inside, uint32_t to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(inside ? 16 : 0)
               : "memory");
}

__device__ __forceinline__ void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all but the last `pending` groups, of which there may be up to kMost.
template <int kMost>
__device__ __forceinline__ void wait_for_copies(int pending) {
  if constexpr (kMost > 0) {
    if (pending < kMost) return wait_for_copies<kMost - 1>(pending);
  }
  asm volatile("cp.async.wait_group %0;" ::"n"(kMost) : "memory");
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

}  // namespace jaxgpu::sm80
