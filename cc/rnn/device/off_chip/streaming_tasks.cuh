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
  return blockIdx.x % launch.geometry.splits;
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

template <class Visit>
__device__ __forceinline__ void for_each_task(const Problem& problem, const Launch& launch,
                                              Visit visit) {
  const Geometry& g = launch.geometry;
  const uint32_t stripes = g.stripes, across = g.across, down = g.down, tiles = stripes * across;
  const uint32_t clusters = gridDim.x / g.splits;
  uint32_t tile = blockIdx.x / g.splits;
#pragma unroll 1
  for (int round = 0; round <= problem.steps;) {
    const uint32_t first_line = tile / (g.band * across) * g.band;
    const uint32_t height = min(stripes - first_line, uint32_t(g.band));
    const uint32_t within = tile - first_line * across, stripe = first_line + within % height;
    const Place corner = {int(stripe / down), stripe % down * g.rows,
                          int(within / height * g.units)};
    visit(Task{round, corner, launch.counters + int64_t{stripe} * (kCounterBytes / 4),
               round * across * g.splits});

    tile += clusters;
    if (tile >= tiles) tile -= tiles, ++round;
  }
}

extern __shared__ __align__(1024) uint8_t swizzled_shared[];

// The sums as [row][m], then the ring, whose stages are a tile's weights and then its operand.
class Shared {
 public:
  __device__ explicit Shared(const Geometry& g) : g_(g) {}

  __device__ sm90::Ring ring() const {
    return {start() + g_.sum_bytes(), g_.stage_bytes(), g_.stages};
  }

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
    ring().set_up(2, kGroupThreads / kWarpSize);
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
