// The stepwise kernel: it keeps nothing on chip between steps, so it serves any size on any GPU.
//
// In each round, every block takes its tiles through a product and the cells, and then all meet at
// a barrier. So a launch of several rounds is cooperative, with no more blocks than can run at
// once. A `Product` type has:
//
//   Cell, T, kPass, kGeometry
//   compute(terms, shared, await_operand)   leaves the sum of a tile's products in shared memory
#pragma once

#include "common/device/grid_barrier.cuh"
#include "rnn/device/off_chip/round.cuh"
#include "rnn/device/off_chip/stepwise_tiling.h"

namespace jaxgpu::rnn::stepwise {

extern __shared__ __align__(128) uint8_t shared[];

// Runs one round of one tile. Every thread of the block must call this.
template <class Product, class Args, class Await>
__device__ __forceinline__ void run_tile(const Args& args, typename Product::T* scratch,
                                         Place corner, int round, Await await_operand) {
  static constexpr Geometry kG = Product::kGeometry;
  constexpr int V = std::min(kG.rows * kG.units / kThreads, 4);
  constexpr int kRowsAtOnce = kThreads * V / kG.units;
  using Cell = typename Product::Cell;
  using Round = rnn::Round<Args, Cell, typename Product::T, V>;

  const int first_row = threadIdx.x * V / kG.units, unit = threadIdx.x * V % kG.units;
  const auto cells = [&](int row) {
    return Round(args, scratch, {corner.layer, corner.row + row, corner.unit + unit}, round);
  };

  // A step that none of the tile's rows takes needs no product.
  const bool multiplies =
      Span(args.problem, args.masks, Product::kPass, corner, kG.rows).includes(round - 1);
  const auto multiply = [&] {
    if (!multiplies) return await_operand();
    const auto recurrent = Round::factors(args, scratch, corner, round);
    if constexpr (kIsFolded<Args, Cell>) {
      const auto input = input_factors<typename Product::T, Cell::kGates>(args, corner, round);
      Product::compute({recurrent, input}, shared, await_operand);
    } else {
      Product::compute({recurrent}, shared, await_operand);
    }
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

  // A small tile loads its cells' inputs during the product. A large one lacks the registers.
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
                    const Tiles tiles, const Rounds rounds) {
  GridBarrier barrier;
#pragma unroll 1
  for (int round = rounds.first; round <= rounds.last; ++round) {
    if (round > rounds.first) barrier.arrive();
#pragma unroll 1
    for (uint32_t tile = blockIdx.x; tile < tiles.count; tile += gridDim.x) {
      const auto [stripe, across] = tiles.across.divide(tile);
      const auto [layer, down] = tiles.down.divide(stripe);
      const Place corner = {layer, down * Product::kGeometry.rows,
                            across * Product::kGeometry.units};
      if (tile != blockIdx.x) __syncthreads();  // All threads have read the previous tile's sums.
      run_tile<Product>(args, scratch, corner, round, [&] {
        if (round > rounds.first && tile == blockIdx.x) barrier.wait();
      });
    }
  }
}

}  // namespace jaxgpu::rnn::stepwise
