// The streaming kernel, for layers whose step is a large product. It has the stepwise kernel's
// rounds, but takes the product by wgmma, runs the cells beside it, and has no grid barrier.
//
//   warps 0, 1    fill the ring with the weights and the operand
//   warp 2        tells other blocks when the cells have ended a task
//   warp 3        tells the cells when other blocks have ended the round before
//   warps 4-7     multiply
//   warps 8-15    are the cells
#pragma once

#include "common/device/activation.cuh"
#include "rnn/device/off_chip/round.cuh"
#include "rnn/device/off_chip/streaming_product.cuh"

namespace jaxgpu::rnn::streaming {

using Sums = Packed<float, kThreadUnits>;

// One thread runs `announce_ends` and another `admit_cells`. The cells start a task only once both
// have seen them end the previous one, so neither thread can miss a barrier phase. A release takes
// a microsecond, so this thread makes it in place of the cells.
__device__ __forceinline__ void announce_ends(const Problem& problem, const Launch& launch) {
  const Shared shared(launch.geometry);
  int parity = 1;
  sm90::mbarrier_arrive(shared.cells_may_start());
  for_each_task(problem, launch, [&](const Task& task) {
    sm90::mbarrier_wait(shared.cells_done(), parity ^= 1);
    sm90::mbarrier_arrive(shared.cells_may_start());
    increment_release(task.counter);
  });
}

__device__ __forceinline__ void admit_cells(const Problem& problem, const Launch& launch) {
  const Shared shared(launch.geometry);
  int parity = 0;
  for_each_task(problem, launch, [&](const Task& task) {
    task.await_last_round();
    sm90::mbarrier_wait(shared.cells_done(), parity ^= 1);
    sm90::mbarrier_arrive(shared.cells_may_start());
  });
}

// In a stock cell's backward pass, a thread adds the bias gradients of all its rows into its first
// row's, once per task. The caller sums the batch anyway, and updating every row would be half of
// all the traffic.
template <class Args, class Cell>
class BiasGradient {
 public:
  __device__ BiasGradient(const Problem&, float*, Place) {}

  template <class Round>
  __device__ void add(const Round&) const {}
};

template <class Cell>
class BiasGradient<BackwardArgs, Cell> {
  static constexpr int kSlots = Cell::kSlots;

 public:
  __device__ BiasGradient(const Problem& p, float* d_bias, Place place)
      : wanted_(d_bias && place.row < p.batch && place.unit < p.pitch),
        pitch_(p.pitch),
        first_(d_bias + (place.layer * int64_t{p.batch} + place.row) * kSlots * pitch_ +
               place.unit) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) load_if(wanted_, sums_[slot], first_ + slot * pitch_);
  }

  template <class Round>
  __device__ void add(const Round& round) const {
    const auto& strand = round.strand();
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const auto sums = Sums::from([&](int i) { return sums_[slot][i] + strand.d_bias(i, slot); });
      store_if(wanted_, sums, first_ + slot * pitch_);
    }
  }

 private:
  bool wanted_;
  int pitch_;
  float* first_;
  Sums sums_[kSlots] = {};
};

// Adds up the blocks' parts, in the order of their ranks. `sums` starts out zero.
template <int kPanels>
__device__ __forceinline__ void read_sums(Sums (&sums)[kPanels], const Geometry& g, int row,
                                          int unit) {
  const auto at = [&](int panel) { return Shared(g).sum(row, panel * g.units + unit); };
  if (g.splits == 1) {
#pragma unroll
    for (int p = 0; p < kPanels; ++p) sums[p] = load_shared<float, kThreadUnits>(at(p));
    return;
  }
#pragma unroll 1
  for (int rank = 0; rank < g.splits; rank += 2) {
#pragma unroll
    for (int p = 0; p < kPanels; ++p) {
      const Sums a = sm90::load_from_block(at(p), rank), b = sm90::load_from_block(at(p), rank + 1);
      sums[p] = Sums::from([&](int i) { return sums[p][i] + (a[i] + b[i]); });
    }
  }
}

// Each block of a cluster runs the cells of its share of the tile's rows, from all blocks' sums.
template <class Cell, class T, class Args>
__device__ __forceinline__ void run_cells(const Args& args, const Launch& launch, int thread) {
  const Geometry& g = launch.geometry;
  const Shared shared(g);
  const int share = g.rows / g.splits, end = (rank_in(launch) + 1) * share;
  const int first = end - share + thread * kThreadUnits / g.units, stride = kCellsAtOnce / g.units;
  const int unit = thread * kThreadUnits % g.units;
  int task_parity = 1, sum_parity = 1;

  for_each_task(args.problem, launch, [&](const Task& task) {
    const Place place = {task.corner.layer, task.corner.row + first, task.corner.unit + unit};
    Round<Args, Cell, T, kThreadUnits> cells(args, static_cast<T*>(launch.h), place, task.round);
    const bool multiplies = task.multiplies(args, g);
    auto scout = cells;
#pragma unroll 1
    for (int row = first; row < end; row += stride, scout.move_down(stride)) scout.prefetch();

    sm90::mbarrier_wait(shared.cells_may_start(), task_parity ^= 1);
    const BiasGradient<Args, Cell> d_bias(args.problem, launch.d_bias, place);
    cells.load();
    if (multiplies) {
      sm90::mbarrier_wait(shared.sums_written(), sum_parity ^= 1);
      if (g.splits > 1) sm90::acquire_shared_in_cluster();
    }
#pragma unroll 1
    for (int row = first;; cells.move_down(stride), cells.load()) {
      Sums sums[sum_count(Args::kPass, Cell::kGates)] = {};
      if (multiplies) read_sums(sums, g, row, unit);
      cells.finish([&](int panel) { return sums[panel]; });
      if ((row += stride) >= end) break;
    }
    d_bias.add(cells);
    sm90::mbarrier_arrive(shared.cells_done());
    if (multiplies) shared.arrive_in_every_block(shared.sums_read());
  });
}

template <class Cell, class T, class Args>
__global__ void __launch_bounds__(2 * kGroupThreads + kCellThreads, 1)
    streaming_kernel(const __grid_constant__ Args args, const __grid_constant__ Launch launch) {
  const int warp = __shfl_sync(~0u, threadIdx.x / kWarpSize, 0);  // Tells ptxas that it is uniform.
  if (threadIdx.x == 0) Shared(launch.geometry).set_up();
  sm90::cluster_sync();
  if (warp < 4) {
    sm90::shrink_registers<40>();
    if (warp == 0) feed_weights<kIsFolded<Args, Cell>>(args, launch);
    if (warp == 1) feed_operand<kIsFolded<Args, Cell>>(args, launch);
    if (threadIdx.x == 2 * kWarpSize) announce_ends(args.problem, launch);
    if (threadIdx.x == 3 * kWarpSize) admit_cells(args.problem, launch);
  } else if (warp < 8) {
    sm90::grow_registers<168>();
    multiply_any_tile<T, sum_count(Args::kPass, Cell::kGates)>(args, launch);
  } else {
    sm90::grow_registers<152>();
    run_cells<Cell, T>(args, launch, threadIdx.x - 2 * kGroupThreads);
  }
  sm90::cluster_sync();  // Other blocks may still be reading this one's sums.
}

}  // namespace jaxgpu::rnn::streaming
