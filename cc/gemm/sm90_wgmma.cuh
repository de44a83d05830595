// The Hopper product: persistent blocks, each with one producer and up to three consumers.
//
//   the producer    keeps a ring of stages full: one thread by TMA, or a warpgroup that gathers A;
//   a consumer      is a warpgroup, which multiplies 64 rows of each stage and stores the results.
//
// The producer runs ahead into the next tile while the consumers store this one.
#pragma once

#include "common/device.h"
#include "common/launch.cuh"
#include "gemm/sm90_consumer.cuh"
#include "gemm/sm90_producer.cuh"

namespace jaxgpu::gemm {

template <class V>
__global__ void __launch_bounds__(V::kThreads, 1)
    wgmma_kernel(const __grid_constant__ WgmmaArgs args) {
  extern __shared__ __align__(1024) uint8_t swizzled_shared[];
  const uint32_t shared = sm90::shared_address(swizzled_shared);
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

template <class V>
Status launch_variant(const Product& p, const Schedule& schedule, const Device& device,
                      cudaStream_t stream) {
  const int64_t c_pitch = int64_t{p.n()} * size_of(p.c_type);
  const int64_t slabs = int64_t{p.batch} * p.splits.count;
  WgmmaArgs args = {{},
                    {},
                    {},
                    c_pitch % 16 == 0,
                    p,
                    schedule,
                    TileOrder(p, V::kRows * schedule.cluster, V::kColumns)};
  if (args.order.count > std::numeric_limits<int>::max()) {
    return invalid_argument("the product has ", args.order.count, " tiles; the limit is 2^31 - 1");
  }
  if constexpr (!V::kGathers) {
    JAXGPU_TRY(p.gathers ? describe_patches(&args.a, p, V::kRows)
                         : describe_operand(&args.a, p.a, p.mode, V::kRows));
  }
  JAXGPU_TRY(describe_operand(&args.b, p.b, p.mode, V::kColumns));
  if (args.has_c_map) {
    const sm90::TensorShape shape = {
        {p.n(), p.m(), slabs, 1}, {c_pitch, c_pitch * p.m(), c_pitch * p.m() * slabs}, 16};
    JAXGPU_TRY(sm90::describe_tensor(&args.c, p.c, p.c_type, false, shape));
  }

  const int64_t clusters = std::min<int64_t>(args.order.count, device.clusters[schedule.cluster]);
  const Grid grid = {
      clusters * schedule.cluster, V::kThreads,
      kTiles[schedule.tile].shared_bytes(V::F::kPlanes, schedule.stages, V::kGathers),
      schedule.cluster};
  JAXGPU_TRY(allow_shared_memory(wgmma_kernel<V>, device.shared_bytes));
  return launch(wgmma_kernel<V>, grid, stream, args);
}

// Launches the variant that has the schedule's tile.
template <class F, Source kA, bool kBKMajor, int kRun = kSteps, int kTile = 0>
Status launch_wgmma(const Product& p, const Schedule& schedule, const Device& device,
                    cudaStream_t stream) {
  if constexpr (kTile == kTileCount) {
    return invalid_argument("tile ", schedule.tile, " does not serve this mode");
  } else {
    if constexpr (kTiles[kTile].serves(F::kPlanes, kA == Source::kGathered)) {
      using V = Variant<F, kTile, kA, kBKMajor, kRun>;
      if (schedule.tile == kTile) return launch_variant<V>(p, schedule, device, stream);
    }
    return launch_wgmma<F, kA, kBKMajor, kRun, kTile + 1>(p, schedule, device, stream);
  }
}

}  // namespace jaxgpu::gemm
