// The barriers and clusters of Hopper and Blackwell, and Hopper's register reallocation. Addresses
// are 32-bit shared-memory ones.
#pragma once

#include "common/device/shared.cuh"

namespace jaxgpu::sm90 {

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

__device__ __forceinline__ void mbarrier_arrive_if(bool condition, uint32_t barrier) {
  asm volatile(JAXGPU_IF("mbarrier.arrive.shared::cta.b64 _, [%1]")::"r"(int{condition}),
               "r"(barrier)
               : "memory");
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

// A block's writes to its own shared memory reach the other blocks of its cluster if it calls
// `fence_shared_for_cluster` before it arrives on their barrier, and they call
// `acquire_shared_in_cluster` after their wait.
__device__ __forceinline__ void fence_shared_for_cluster() {
  if constexpr (kHasLightFences) {
    asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  } else {
    asm volatile("fence.acq_rel.cluster;" ::: "memory");
  }
}

__device__ __forceinline__ void acquire_shared_in_cluster() {
  if constexpr (kHasLightFences) {
    asm volatile("fence.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory");
  } else {
    asm volatile("fence.acq_rel.cluster;" ::: "memory");
  }
}

__device__ __forceinline__ Packed<float, 4> load_from_block(uint32_t address, int rank) {
  Packed<float, 4> value;
  uint32_t* w = value.words;
  asm volatile("ld.shared::cluster.v4.b32 {%0,%1,%2,%3}, [%4];"
               : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
               : "r"(in_block(address, rank)));
  return value;
}

// Stores into block `rank` and counts the bytes on its `barrier`, without waiting for either.
template <class T, int N>
__device__ __forceinline__ void send_if(bool condition, const Packed<T, N>& value, int rank,
                                        uint32_t address, uint32_t barrier) {
  JAXGPU_STORE_IF("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes", ", [%2]",
                  value.words, sizeof(value), "r"(int{condition}), "r"(in_block(address, rank)),
                  "r"(in_block(barrier, rank)));
}

// Registers per thread. All four warps of a warpgroup must make the same call. Where registers
// cannot be moved, these do nothing.

template <int kRegisters>
__device__ __forceinline__ void grow_registers() {
  if constexpr (kInstructions.can_move_registers()) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
  }
}

template <int kRegisters>
__device__ __forceinline__ void shrink_registers() {
  if constexpr (kInstructions.can_move_registers()) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
  }
}

}  // namespace jaxgpu::sm90
