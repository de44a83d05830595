// Shared memory by its 32-bit addresses, and barriers for some of a block's warps.
#pragma once

#include "common/device/memory.cuh"

namespace jaxgpu {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

template <class T, int N>
__device__ __forceinline__ void store_shared_if(bool condition, const Packed<T, N>& value,
                                                uint32_t address) {
  JAXGPU_STORE_IF("st.shared", "", value.words, sizeof(value), "r"(int{condition}), "r"(address),
                  "n"(0));
}

template <class T, int N>
__device__ __forceinline__ Packed<T, N> load_shared(uint32_t address) {
  return Packed<T, N>::load(__cvta_shared_to_generic(address));
}

// Like __syncthreads, for some of a block's warps. __syncthreads itself uses barrier 0.
template <int kBarrier>
__device__ __forceinline__ void meet(int threads) {
  asm volatile("bar.sync %0, %1;" ::"n"(kBarrier), "r"(threads) : "memory");
}

}  // namespace jaxgpu
