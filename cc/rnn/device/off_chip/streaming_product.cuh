// The streaming kernel's product: two warps fill the ring by TMA, and a warpgroup multiplies.
#pragma once

#include "common/device/wgmma.cuh"
#include "rnn/device/off_chip/streaming_tasks.cuh"

namespace jaxgpu::rnn::streaming {

// The stages of a product's k that this block takes.
struct Turns {
  int first, count;

  __device__ Turns(const Launch& launch, int all)
      : first(rank_in(launch) * all / launch.geometry.splits),
        count((rank_in(launch) + 1) * all / launch.geometry.splits - first) {}
};

__device__ __forceinline__ int turns_in_a_task(const Launch& launch) {
  return Turns(launch, launch.geometry.input_turns).count +
         Turns(launch, launch.geometry.turns).count;
}

// The values of k in a stage.
__device__ __forceinline__ int depth_of(const Problem& problem) {
  return kDepthBytes / size_of(problem.dtype);
}

struct Box {
  const TensorMap& map;
  int4 at;
  int bytes;
};

// Fills one part of each of the ring's stages, which starts `offset` bytes into the stage.
class Feeder {
 public:
  __device__ Feeder(const Problem& problem, const Launch& launch, int offset)
      : launch_(launch),
        ring_(Shared(launch.geometry).ring()),
        offset_(offset),
        depth_(depth_of(problem)) {}

  // One warp calls this. One of its threads calls visit(task) for each task that multiplies.
  template <class Args, class Visit>
  __device__ void for_each_product(const Args& args, Visit visit) const {
    for_each_task(args.problem, launch_, [&](const Task& task) {
      if (task.multiplies(args, launch_.geometry) && threadIdx.x % kWarpSize == 0) visit(task);
      __syncwarp();
    });
  }

  // Loads the box at each of this block's stages of k.
  __device__ void load(const Task& task, Turns turns, Box box) {
#pragma unroll 1
    for (int turn = 0; turn < turns.count; ++turn, ring_.advance()) {
      // Every other round starts from the end, with the weights that L2 saw last.
      const bool is_upward = task.round % 2 || launch_.geometry.keeps_weights;
      box.at.x = (turns.first + (is_upward ? turn : turns.count - 1 - turn)) * depth_;
      ring_.wait_until_empty();
      sm90::mbarrier_arrive_expecting(ring_.full(), box.bytes);
      sm90::load_box(ring_.stage() + offset_, box.map, box.at, ring_.full());
    }
  }

 private:
  const Launch& launch_;
  sm90::Ring ring_;
  int offset_, depth_;
};

// One thread calls this, to load all the block's weights in the order that a task takes them.
__device__ __forceinline__ void keep_weights(const Problem& problem, const Launch& launch) {
  const Geometry& g = launch.geometry;
  const Shared shared(g);
  const Place corner = task_of(launch, first_tile(launch), 0).corner;
  sm90::mbarrier_arrive_expecting(shared.weights_kept(),
                                  turns_in_a_task(launch) * g.weight_bytes());
  uint32_t to = shared.kept();
  const auto load = [&](const Maps& maps, Turns turns) {
#pragma unroll 1
    for (int turn = turns.first; turn < turns.first + turns.count; ++turn, to += g.weight_bytes()) {
      const int4 at = {turn * depth_of(problem), corner.unit, 0, corner.layer};
      sm90::load_box(to, maps.weights, at, shared.weights_kept());
    }
  };
  load(launch.input, Turns(launch, g.input_turns));
  load(launch.recurrent, Turns(launch, g.turns));
}

// The weights depend on no earlier round, so they load while the operand is still being computed.
template <bool kIsFolded, class Args>
__device__ __forceinline__ void feed_weights(const Args& args, const Launch& launch) {
  const Geometry& g = launch.geometry;
  if (g.keeps_weights) {
    if (threadIdx.x == 0) keep_weights(args.problem, launch);
    return;
  }
  Feeder feeder(args.problem, launch, 0);
  const Turns input_turns(launch, g.input_turns), turns(launch, g.turns);
  feeder.for_each_product(args, [&](const Task& task) {
    const int4 at = {0, task.corner.unit, 0, task.corner.layer};
    if constexpr (kIsFolded)
      feeder.load(task, input_turns, {launch.input.weights, at, g.weight_bytes()});
    feeder.load(task, turns, {launch.recurrent.weights, at, g.weight_bytes()});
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

// x depends on no earlier round either. So a folded product comes first, and runs while the tensor
// cores would otherwise wait.
template <bool kIsFolded, class Args>
__device__ __forceinline__ void feed_operand(const Args& args, const Launch& launch) {
  const Problem& p = args.problem;
  const Geometry& g = launch.geometry;
  Feeder feeder(p, launch, g.operand_offset());
  const Turns input_turns(launch, g.input_turns), turns(launch, g.turns);
  feeder.for_each_product(args, [&](const Task& task) {
    const int row = task.corner.row, layer = task.corner.layer, rows = min(g.rows, p.batch - row);
    const auto box = [&](const Maps& maps, int4 at) {
      return Box{rows < g.rows ? maps.short_operand : maps.operand, at, rows * kDepthBytes};
    };
    if constexpr (kIsFolded) {
      const int4 at = {0, row, time_after(p, layer, task.round - 1), group_of(p, layer)};
      feeder.load(task, input_turns, box(launch.input, at));
    }
    const Box recurrent = box(launch.recurrent, operand_place<Args>(p, task));
    task.await_last_round();
    sm90::fence_global_for_copy();
    feeder.load(task, turns, recurrent);
  });
}

// One warpgroup calls this. The batch rows are wgmma's M, 64 at a time.
template <class T, int kRows, int kM, class Args>
__device__ __forceinline__ void multiply(const Args& args, const Launch& launch) {
  const Shared shared(launch.geometry);
  const int turns = turns_in_a_task(launch), lane = threadIdx.x % kWarpSize;
  const bool keeps_weights = launch.geometry.keeps_weights;
  if (keeps_weights) sm90::mbarrier_wait(shared.weights_kept(), 0);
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
      const sm90::Descriptor<true> operand(ring.stage() + launch.geometry.operand_offset());
      const sm90::Descriptor<true> weights(keeps_weights ? shared.kept() + turn * kM * kDepthBytes
                                                         : ring.stage());
      ring.wait_until_full();
      sm90::wgmma_fence();
#pragma unroll
      for (int step = 0; step < kDepthBytes / 32; ++step) {
#pragma unroll
        for (int half = 0; half < kRows / 64; ++half) {
          sm90::wgmma<T>(sums[half], operand.at(64 * half * kDepthBytes, step), weights.at(0, step),
                         true);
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
