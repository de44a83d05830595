// What the streaming kernel's warps share: the order of their tasks, and their shared memory.
//
// A *task* is one tile in one round. They are numbered round by round and dealt to the clusters in
// turn, so a round need not fill whole waves. A task waits only for tasks with lower numbers, and
// every cluster is running, so the lowest unfinished one can always go on.
#pragma once

#include "common/device/ring.cuh"
#include "common/device/tma.cuh"
#include "rnn/device/cursor.cuh"
#include "rnn/device/off_chip/streaming_tiling.h"

namespace jaxgpu::rnn::streaming {

// This block's place in its cluster.
__device__ __forceinline__ int rank_in(const Launch& launch) {
  return blockIdx.x & (launch.geometry.splits - 1);
}

struct Task {
  int round;
  Place corner;
  uint32_t* counter;
  uint32_t may_start_at;  // The value of `counter` once the stripe has ended the previous round.

  // A step that none of the tile's rows takes needs no product. The whole warp must call this.
  template <class Args>
  __device__ bool multiplies(const Args& args, const Geometry& g) const {
    return Span(args.problem, args.masks, Args::kPass, corner, g.rows).includes(round - 1);
  }

  __device__ void await_last_round() const {
    while (static_cast<int32_t>(load_acquire(counter) - may_start_at) < 0) continue;
  }
};

__device__ __forceinline__ uint32_t first_tile(const Launch& launch) {
  return blockIdx.x / launch.geometry.splits;
}

__device__ __forceinline__ Task task_of(const Launch& launch, uint32_t tile, int round) {
  const Geometry& g = launch.geometry;
  const auto [band, within] = launch.band_tiles.divide(tile);
  uint32_t stripe = band * g.band, column = within;
  if (g.band > 1) {
    const uint32_t height = min(uint32_t(g.stripes) - stripe, uint32_t(g.band));
    stripe += column % height, column /= height;
  }
  const auto [layer, down] = launch.down.divide(stripe);
  const Place corner = {layer, down * g.rows, int(column * g.units)};
  return {round, corner, launch.counters + int64_t{stripe} * (kCounterBytes / 4),
          round * uint32_t(g.across) * g.splits};
}

template <class Visit>
__device__ __forceinline__ void for_each_task(const Problem& problem, const Launch& launch,
                                              Visit visit) {
  const Geometry& g = launch.geometry;
  const uint32_t tiles = uint32_t(g.stripes) * uint32_t(g.across), clusters = gridDim.x / g.splits;
  uint32_t tile = first_tile(launch);
#pragma unroll 1
  for (int round = 0; round <= problem.steps;) {
    visit(task_of(launch, tile, round));
    tile += clusters;
    if (tile >= tiles) tile -= tiles, ++round;
  }
}

extern __shared__ __align__(1024) uint8_t swizzled_shared[];

// The sums as [row][m], any kept weights, and then the ring. A stage holds a stretch of the tile's
// weights, unless they are kept, and then the same stretch of its operand.
class Shared {
 public:
  __device__ explicit Shared(const Geometry& g) : g_(g) {}

  __device__ sm90::Ring ring() const {
    return {kept() + uint32_t(g_.kept_bytes), g_.stage_bytes(), g_.stages};
  }

  __device__ uint32_t kept() const { return start() + g_.sum_bytes(); }
  __device__ uint32_t weights_kept() const { return barrier(4); }  // It has only one phase.

  // Runs of 8 values are permuted, so that four rows of a column span the banks.
  __device__ uint32_t sum(int row, int m) const {
    return start() + row * g_.sum_row_bytes() + (4 * m ^ (row % 2 * 64 + row / 2 % 2 * 32));
  }

  // These two barriers have a phase for each task that multiplies. Every block of the cluster
  // arrives on them.
  __device__ uint32_t sums_written() const { return barrier(0); }
  __device__ uint32_t sums_read() const { return barrier(1); }

  // These two barriers have a phase for every task.
  __device__ uint32_t cells_may_start() const { return barrier(2); }
  __device__ uint32_t cells_done() const { return barrier(3); }

  __device__ void set_up() const {
    sm90::mbarrier_init(sums_written(), g_.splits * kGroupThreads);
    sm90::mbarrier_init(sums_read(), g_.splits * kCellThreads);
    sm90::mbarrier_init(cells_may_start(), 2);
    sm90::mbarrier_init(cells_done(), kCellThreads);
    sm90::mbarrier_init(weights_kept(), 1);
    ring().set_up(g_.keeps_weights ? 1 : 2, kGroupThreads / kWarpSize);
  }

  __device__ void arrive_in_every_block(uint32_t barrier) const {
#pragma unroll 1
    for (int rank = 0; rank < g_.splits; ++rank) {
      sm90::mbarrier_arrive_in_block_if(true, barrier, rank);
    }
  }

 private:
  __device__ static uint32_t start() { return shared_address(swizzled_shared); }
  __device__ uint32_t barrier(int i) const { return ring().barriers() + 16 * kMostStages + 8 * i; }

  const Geometry& g_;
};

}  // namespace jaxgpu::rnn::streaming
