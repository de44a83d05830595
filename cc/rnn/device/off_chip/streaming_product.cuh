// The streaming kernel's product: two warps fill the ring by TMA, and a warpgroup multiplies.
#pragma once

#include "common/device/wgmma.cuh"
#include "rnn/device/off_chip/streaming_tasks.cuh"

namespace jaxgpu::rnn::streaming {

// The stages of k that this block takes.
struct Turns {
  int first, count;

  __device__ explicit Turns(const Launch& launch)
      : first(rank_in(launch) * launch.geometry.turns / launch.geometry.splits),
        count((rank_in(launch) + 1) * launch.geometry.turns / launch.geometry.splits - first) {}
};

struct Box {
  const TensorMap& map;
  int4 at;
  int bytes;
};

// One warp calls this. For each stage of a task, it loads the box locate(task) at that stage's k.
template <class Args, class Locate>
__device__ __forceinline__ void feed(const Args& args, const Launch& launch, int offset,
                                     Locate locate) {
  const Turns turns(launch);
  const int depth = kDepthBytes / size_of(args.problem.dtype);
  sm90::Ring ring = Shared(launch.geometry).ring();
  for_each_task(args.problem, launch, [&](const Task& task) {
    if (task.multiplies(args, launch.geometry) && threadIdx.x % kWarpSize == 0) {
      auto [map, at, bytes] = locate(task);
#pragma unroll 1
      for (int turn = 0; turn < turns.count; ++turn, ring.advance()) {
        // Every other round starts from the end, with the weights that L2 saw last.
        at.x = (turns.first + (task.round % 2 ? turn : turns.count - 1 - turn)) * depth;
        ring.wait_until_empty();
        sm90::mbarrier_arrive_expecting(ring.full(), bytes);
        sm90::load_box(ring.stage() + offset, map, at, ring.full());
      }
    }
    __syncwarp();
  });
}

// The weights depend on no earlier round, so they load while the operand is still being computed.
template <class Args>
__device__ __forceinline__ void feed_weights(const Args& args, const Launch& launch) {
  feed(args, launch, 0, [&](const Task& task) {
    const int4 at = {0, task.corner.unit, 0, task.corner.layer};
    return Box{launch.weights, at, launch.geometry.weight_bytes()};
  });
}

// The TMA coordinates at which the previous round left the task's rows. `operand_shape` in
// launch.cc defines the axes.
template <class Args>
__device__ __forceinline__ int4 operand_place(const Problem& p, const Task& task) {
  const int row = task.corner.row, layer = task.corner.layer;
  if (!std::is_same_v<Args, BackwardArgs>) return {0, row, layer, (task.round - 1) % 2};
  const int group = group_of(p, layer), direction = direction_of(p, layer);
  const int time = is_reversed(p, layer) ? task.round - 1 : p.steps - task.round;
  if (p.time_major) return {0, row, direction, group * p.steps + time};
  return {0, row, time * p.directions + direction, group};
}

template <class Args>
__device__ __forceinline__ void feed_operand(const Args& args, const Launch& launch) {
  const Geometry& g = launch.geometry;
  feed(args, launch, g.weight_bytes(), [&](const Task& task) {
    const int4 at = operand_place<Args>(args.problem, task);
    const int rows = min(g.rows, args.problem.batch - at.y);
    task.await_last_round();
    sm90::fence_global_for_copy();
    return Box{rows < g.rows ? launch.short_operand : launch.operand, at, rows * kDepthBytes};
  });
}

// One warpgroup calls this. The batch rows are wgmma's M, 64 at a time.
template <class T, int kRows, int kM, class Args>
__device__ __forceinline__ void multiply(const Args& args, const Launch& launch) {
  const Shared shared(launch.geometry);
  const int turns = Turns(launch).count, lane = threadIdx.x % kWarpSize;
  sm90::Ring ring = shared.ring();
  int parity = 0;

  for_each_task(args.problem, launch, [&](const Task& task) {
    if (!task.multiplies(args, launch.geometry)) return;
    float sums[kRows / 64][kM / 2] = {};
#pragma unroll
    for (auto& half : sums) sm90::pin(half);

    // One stage's products stay in flight while the next one's are issued.
    uint32_t previous = 0;
#pragma unroll 1
    for (int turn = 0; turn < turns; ++turn, ring.advance()) {
      const sm90::Descriptor<true> stage(ring.stage());
      ring.wait_until_full();
      sm90::wgmma_fence();
#pragma unroll
      for (int step = 0; step < kDepthBytes / 32; ++step) {
#pragma unroll
        for (int half = 0; half < kRows / 64; ++half) {
          sm90::wgmma<T>(sums[half], stage.at((kM + 64 * half) * kDepthBytes, step),
                         stage.at(0, step), true);
        }
      }
      sm90::wgmma_commit();
      sm90::wgmma_wait<1>();
      sm90::mbarrier_arrive_if(turn > 0 && lane == 0, previous);
      previous = ring.empty();
    }
    sm90::wgmma_wait<0>();
#pragma unroll
    for (auto& half : sums) sm90::pin(half);
    sm90::mbarrier_arrive_if(lane == 0, previous);

    // Handing the sums over frees these warps for the next tile while the cells take this one.
    sm90::mbarrier_wait(shared.sums_read(), parity ^= 1);
    constexpr int kRowBytes = Geometry{{}, kM}.sum_row_bytes();
    const uint32_t own = shared.sum(threadIdx.x / kWarpSize % 4 * 16 + lane / 4, lane % 4 * 2);
#pragma unroll
    for (int i = 0; i < kRows / 64 * kM / 2; i += 2) {
      const int half = i / (kM / 2), j = i % (kM / 2);
      const int row = 64 * half + j / 2 % 2 * 8, byte = j / 4 * 32;
      const auto pair = Packed<float, 2>::from([&](int k) { return sums[half][j + k]; });
      store_shared_if(true, pair, (own ^ byte % 128) + byte / 128 * 128 + row * kRowBytes);
    }
    if (launch.geometry.splits > 1) sm90::fence_shared_for_cluster();
    shared.arrive_in_every_block(shared.sums_written());
  });
}

// Calls the `multiply` that matches the launch's tile. The cells' code is the same for every tile.
template <class T, int kPanels, int kUnits = kMostM, class Args>
__device__ __forceinline__ void multiply_any_tile(const Args& args, const Launch& launch) {
  constexpr int kM = kPanels * kUnits;
  if constexpr (kM > kMostM) {
    multiply_any_tile<T, kPanels, kUnits / 2>(args, launch);
  } else if constexpr (kM >= kLeastM && kUnits >= kLeastUnits) {
    if (launch.geometry.units != kUnits) {
      multiply_any_tile<T, kPanels, kUnits / 2>(args, launch);
    } else if (launch.geometry.rows == kMostRows) {
      multiply<T, kMostRows, kM>(args, launch);
    } else {
      multiply<T, kLeastRows, kM>(args, launch);
    }
  }
}

}  // namespace jaxgpu::rnn::streaming
