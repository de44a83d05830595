// The stepwise kernel: it keeps nothing on chip between steps, so it serves any size on any GPU.
//
// In each round, every block takes its tiles through a product and the cells, and then all meet at
// a barrier. The launch is cooperative, with no more blocks than can run at once. This file has the
// rounds and the cells. A `Product` type has the rest:
//
//   Cell, T, kPass, kGeometry
//   compute(factors, shared, await_operand)   leaves a tile's sums in shared memory
#pragma once

#include <cooperative_groups.h>

#include "common/device.h"
#include "common/divisor.h"
#include "common/launch.cuh"
#include "rnn/backward_strand.cuh"
#include "rnn/forward_strand.cuh"
#include "rnn/stepwise_tiling.h"

namespace jaxgpu::rnn::stepwise {

// One tile's product. Whatever lies past `rows`, `units` or `depth` reads as zero.
template <class T>
struct Factors {
  const T* weights;  // The tile's first, in w_hh.
  int weight_pitch, gate_pitch;
  const T* operand;  // Its first row.
  int64_t operand_pitch;
  int rows, units, depth;
  bool from_the_end;  // A hint: start with the part of the weights that L2 saw last.
};

// Round 0 takes up the state. Round r multiplies the h that round r - 1 left, and takes step r - 1.
template <class Cell, class T, int V>
class ForwardRound {
 public:
  __device__ static Factors<T> factors(const ForwardArgs& args, T* scratch, Place corner,
                                       int round) {
    const Problem& p = args.problem;
    const int pitch = Cell::kGates * p.pitch;
    const int64_t first_row = corner.layer * int64_t{p.batch} + corner.row;
    return {
        static_cast<const T*>(args.w_hh) + int64_t{corner.layer} * p.pitch * pitch + corner.unit,
        pitch,
        p.pitch,
        h(p, scratch, round - 1) + first_row * p.pitch,
        p.pitch,
        static_cast<int>(p.batch - corner.row),
        p.pitch - corner.unit,
        p.pitch,
        round % 2 == 0};
  }

  __device__ ForwardRound(const ForwardArgs& args, T* scratch, Place place, int round)
      : strand_(args, place, max(round - 1, 0)),
        h_(h(args.problem, scratch, round) + strand_.cursor().state_offset() + place.unit),
        round_(round) {}

  __device__ void prefetch() const { strand_.prefetch(0); }

  __device__ void load() {
    if (round_ == 0) return strand_.start();
    strand_.fetch(inputs_, 0);
    strand_.resume();
  }

  template <class Sums>
  __device__ void finish(Sums sums) {
    if (round_ > 0) {
      strand_.begin(inputs_);
#pragma unroll
      for (int gate = 0; gate < Cell::kGates; ++gate) strand_.add_recurrent(gate, sums(gate));
      strand_.step();
      strand_.finish();
    }
    strand_.store_state();
    store_if(strand_.cursor().inside(), strand_.h(), h_);
  }

 private:
  __device__ static T* h(const Problem& p, T* scratch, int round) {
    return scratch + (round & 1) * p.layers() * p.batch * p.pitch;
  }

  ForwardStrand<Cell, T, V> strand_;
  typename ForwardStrand<Cell, T, V>::Inputs inputs_ = {};
  T* h_;
  int round_;
};

// Round r multiplies the gradients that round r - 1 wrote, then takes step r if there is one.
template <class Cell, class T, int V>
class BackwardRound {
 public:
  __device__ static Factors<T> factors(const BackwardArgs& args, T*, Place corner, int round) {
    const Problem& p = args.problem;
    const int pitch = Cell::kGates * p.pitch;
    const void* d_recurrent = Cell::kSlots == Cell::kGates ? args.d_projection : args.d_recurrent;
    const Cursor last(p, {}, corner, Pass::kBackward, round - 1);
    return {
        static_cast<const T*>(args.w_hh) + (int64_t{corner.layer} * p.pitch + corner.unit) * pitch,
        pitch,
        0,
        last.track<const T>(d_recurrent, Cell::kGates, 0).at(),
        int64_t{p.time_major ? 1 : p.steps} * p.directions * pitch,
        static_cast<int>(p.batch - corner.row),
        p.pitch - corner.unit,
        pitch,
        round % 2 == 0};
  }

  __device__ BackwardRound(const BackwardArgs& args, T*, Place place, int round)
      : strand_(args, place, round), is_first_(round == 0), is_last_(round == args.problem.steps) {}

  __device__ void prefetch() const { strand_.prefetch(0); }

  __device__ void load() {
    strand_.fetch(inputs_, 0);
    is_first_ ? strand_.start() : strand_.resume();
  }

  template <class Sums>
  __device__ void finish(Sums sums) {
    strand_.add_recurrent(sums(0));
    strand_.close_step();
    if (!is_last_) {
      strand_.begin(inputs_);
      strand_.step();
      strand_.finish();
    }
    strand_.store_state();
  }

 private:
  BackwardStrand<Cell, T, V> strand_;
  typename BackwardStrand<Cell, T, V>::Inputs inputs_ = {};
  bool is_first_, is_last_;
};

// Neighbouring tiles share their rows.
struct Tiles {
  int count;
  Divisor across, down;
};

extern __shared__ __align__(128) uint8_t shared[];

// Collective. Takes one tile through one round.
template <class Product, class Args, class Await>
__device__ __forceinline__ void run_tile(const Args& args, typename Product::T* scratch,
                                         Place corner, int round, Await await_operand) {
  static constexpr Geometry kG = Product::kGeometry;
  constexpr int V = std::min(kG.rows * kG.units / kThreads, 4);
  constexpr int kRowsAtOnce = kThreads * V / kG.units;
  using Round = std::conditional_t<Product::kPass == Pass::kForward,
                                   ForwardRound<typename Product::Cell, typename Product::T, V>,
                                   BackwardRound<typename Product::Cell, typename Product::T, V>>;

  const int first_row = threadIdx.x * V / kG.units, unit = threadIdx.x * V % kG.units;
  const auto cells = [&](int row) {
    return Round(args, scratch, {corner.layer, corner.row + row, corner.unit + unit}, round);
  };

  // A step that none of the tile's rows takes needs no product.
  const bool multiplies =
      Span(args.problem, args.masks, Product::kPass, corner, kG.rows).includes(round - 1);
  const auto multiply = [&] {
    if (!multiplies) return await_operand();
    Product::compute(Round::factors(args, scratch, corner, round), shared, await_operand);
  };
  const auto sums_of = [&](int row) {
    return [&, row](int panel) {
      const float* first = reinterpret_cast<const float*>(shared) + row * kG.sum_pitch() + unit;
      Packed<float, V> total = {};
#pragma unroll
      for (int split = 0; multiplies && split < kG.splits; ++split) {
        const auto part =
            Packed<float, V>::load(first + split * kG.rows * kG.sum_pitch() + panel * kG.units);
        total = Packed<float, V>::from([&](int i) { return total[i] + part[i]; });
      }
      return total;
    };
  };

  // A small tile's loads overlap its product. A large one has no registers for that.
  if constexpr (kRowsAtOnce == kG.rows) {
    Round own = cells(first_row);
    own.load();
    multiply();
    own.finish(sums_of(first_row));
  } else {
#pragma unroll 1
    for (int row = first_row; row < kG.rows; row += kRowsAtOnce) cells(row).prefetch();
    multiply();
#pragma unroll 1
    for (int row = first_row; row < kG.rows; row += kRowsAtOnce) {
      Round own = cells(row);
      own.load();
      own.finish(sums_of(row));
    }
  }
}

// A thread always has the same cells, so only the operand has to wait for the barrier.
template <class Product, class Args>
__global__ void __launch_bounds__(kThreads, Product::kGeometry.blocks_at_once)
    stepwise_kernel(const __grid_constant__ Args args, typename Product::T* scratch,
                    const Tiles tiles) {
  const auto grid = cooperative_groups::this_grid();
  cooperative_groups::grid_group::arrival_token arrival = {};
#pragma unroll 1
  for (int round = 0; round <= args.problem.steps; ++round) {
    if (round > 0) arrival = grid.barrier_arrive();
#pragma unroll 1
    for (uint32_t tile = blockIdx.x; tile < tiles.count; tile += gridDim.x) {
      const auto [line, across] = tiles.across.divide(tile);
      const auto [layer, down] = tiles.down.divide(line);
      const Place corner = {layer, down * Product::kGeometry.rows,
                            across * Product::kGeometry.units};
      if (tile != blockIdx.x) __syncthreads();  // The last tile's sums have been read.
      run_tile<Product>(args, scratch, corner, round, [&] {
        if (round > 0 && tile == blockIdx.x) grid.barrier_wait(std::move(arrival));
      });
    }
  }
}

template <class Product, class Args>
Status launch_rounds(const Args& args, void* scratch, const Device& device, cudaStream_t stream) {
  constexpr Geometry kG = Product::kGeometry;
  const int64_t count = kG.tiles(args.problem);
  if (count > std::numeric_limits<int>::max()) {
    return invalid_argument("a step has ", count, " tiles; the most is 2^31 - 1");
  }
  const Tiles tiles = {static_cast<int>(count), Divisor(ceil_div(args.problem.pitch, kG.units)),
                       Divisor(ceil_div(args.problem.batch, kG.rows))};

  const auto kernel = stepwise_kernel<Product, Args>;
  int at_once = 0;
  JAXGPU_TRY(allow_shared_memory(kernel, kG.shared_bytes()));
  JAXGPU_TRY(cuda_status(
      cudaOccupancyMaxActiveBlocksPerMultiprocessor(&at_once, kernel, kThreads, kG.shared_bytes()),
      "counting the blocks that fit"));
  const Grid grid = {std::min<int64_t>(count, at_once * device.multiprocessors), kThreads,
                     kG.shared_bytes()};
  return launch_together(kernel, grid, stream, args, static_cast<typename Product::T*>(scratch),
                         tiles);
}

}  // namespace jaxgpu::rnn::stepwise
