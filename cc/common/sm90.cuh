// Hopper's barriers, clusters and register reallocation. Addresses are 32-bit shared-memory ones.
#pragma once

#include <cstdint>

#include "common/memory.cuh"
#include "common/packed.cuh"

namespace jaxgpu::sm90 {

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

// Transaction barriers. A phase ends once it has had its arrivals, and the bytes that they said to
// expect have landed, in either order.

__device__ __forceinline__ void mbarrier_init(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Comes between `mbarrier_init` and the sync that lets other blocks or the copy engine use it.
__device__ __forceinline__ void mbarrier_init_fence() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ __forceinline__ void mbarrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

__device__ __forceinline__ void mbarrier_arrive_expecting(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

__device__ __forceinline__ void mbarrier_wait(uint32_t barrier, int parity) {
  asm volatile(
      "{\n"
      "  .reg .pred done;\n"
      "again:\n"
      "  mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "  @!done bra again;\n"
      "}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// Clusters.

__device__ __forceinline__ void cluster_sync() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// The same place in the shared memory of block `rank`.
__device__ __forceinline__ uint32_t in_block(uint32_t address, int rank) {
  uint32_t mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

__device__ __forceinline__ void mbarrier_arrive_in_block_if(bool condition, uint32_t barrier,
                                                            int rank) {
  asm volatile(JAXGPU_IF("mbarrier.arrive.shared::cluster.b64 _, [%1]")::"r"(int{condition}),
               "r"(in_block(barrier, rank))
               : "memory");
}

// Stores into block `rank` and counts the bytes on its `barrier`, without waiting for either.
template <class T, int N>
__device__ __forceinline__ void send_if(bool condition, const Packed<T, N>& value, int rank,
                                        uint32_t address, uint32_t barrier) {
  JAXGPU_STORE_IF("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes", ", [%2]",
                  value.words, sizeof(value), "r"(int{condition}), "r"(in_block(address, rank)),
                  "r"(in_block(barrier, rank)));
}

// Registers per thread. All four warps of a warpgroup must make the same call.

template <int kRegisters>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace jaxgpu::sm90
