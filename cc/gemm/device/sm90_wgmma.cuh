// The Hopper product: persistent blocks, each with one producer and up to three consumers.
//
//   the producer    keeps a ring of stages full: one thread by TMA, or a warpgroup that gathers A;
//   a consumer      is a warpgroup, which multiplies 64 rows of each stage and stores the results.
//
// The producer runs ahead into the next tile while the consumers store this one.
#pragma once

#include "gemm/device/sm90_consumer.cuh"
#include "gemm/device/sm90_producer.cuh"

namespace jaxgpu::gemm {

// Every thread of the block must call this. For most operands, the first line settles the answer.
__device__ bool is_all_vast(const Operand& packed) {
  if (!packed.scales(0)[0].vast()) return false;
  bool all = true;
  for (int matrix = 0; matrix < packed.batches; ++matrix) {
#pragma unroll 4
    for (int i = threadIdx.x; i < packed.lines; i += blockDim.x)
      all &= packed.scales(matrix)[i].vast();
  }
  return __syncthreads_and(all);
}

template <class V>
__global__ void __launch_bounds__(V::kThreads, 1)
    wgmma_kernel(const __grid_constant__ WgmmaArgs args) {
  if constexpr (V::F::kScaled) {  // Leave if the vast pass will make every result.
    const Product& p = args.product;
    if (p.has_vast_pass && is_all_vast(p.a) && is_all_vast(p.b)) return;
  }

  extern __shared__ __align__(1024) uint8_t swizzled_shared[];
  const uint32_t shared = shared_address(swizzled_shared);
  const Ring<V> ring(shared, args.schedule);
  const int warp = __shfl_sync(~0u, threadIdx.x / kWarpSize, 0);  // Tells ptxas that it is uniform.

  if (threadIdx.x == 0) ring.set_up(args.schedule.cluster);
  sm90::cluster_sync();
  if (warp < 4) {
    if constexpr (V::kMovesRegisters) sm90::shrink_registers<V::kProducerRegisters>();
    produce(args, ring, warp);
  } else {
    if constexpr (V::kMovesRegisters) sm90::grow_registers<V::kConsumerRegisters>();
    Consumer<V>(args, ring, shared, warp - 4).run();
  }
  sm90::cluster_sync();  // The other block may still be arriving on this one's barriers.
}

}  // namespace jaxgpu::gemm
