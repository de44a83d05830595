// The single-step kernel: x @ w_ih, h @ w_hh and the cell in one launch, for loops that act between
// steps. Such a step is bound by latency, so warps load their weights straight into registers.
#pragma once

#include "common/device/activation.cuh"
#include "rnn/device/forward_strand.cuh"
#include "rnn/device/single_step.h"
#include "rnn/device/slab.cuh"

namespace jaxgpu::rnn::single {

// A panel of the weights times the block's rows. `chunk(tile, k)` loads a lane's part of a row.
template <class T, int kTiles, int kSplits, class LoadChunk>
__device__ __forceinline__ void multiply(const T* weights, int pitch, bool has_units, int depth,
                                         int split, LoadChunk chunk, PanelSums<1> (&sums)[kTiles]) {
  constexpr int kInFlight = kMostTiles / kTiles, kStride = kSplits * kSlabSize<T>;
  const int own = lane_in_group() * kChunkSize<T>;
#pragma unroll 1
  for (int first = split * kSlabSize<T>; first < depth; first += kInFlight * kStride) {
    Slab<T> slabs[kInFlight];
    Chunk<T> operands[kInFlight][kTiles] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int k = first + i * kStride + own;
      slabs[i] = Slab<T>::template load<Pass::kForward>(weights + int64_t{k} * pitch, pitch,
                                                        has_units && k < depth);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        if (k < depth) operands[i][tile] = chunk(tile, k);
      }
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const Fragments<T> fragments(slabs[i], false);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        sums[tile].add(fragments, round_for_mma(operands[i][tile]));
      }
    }
  }
}

// Leaves this warp's sums in shared memory. A row past the end repeats the last.
template <class Cell, class T, int kTiles>
__device__ __forceinline__ void multiply(const ForwardArgs& args, const Input& input, Place corner,
                                         float* shared) {
  constexpr int kGates = Cell::kGates, kSplits = splits(kGates);
  const Problem& p = args.problem;
  const int warp = threadIdx.x / kWarpSize, gate = warp % kGates, part = warp / kGates;
  if (part >= 2 * kSplits) return;

  const bool of_x = part < kSplits;
  const int depth = of_x ? input.features : p.pitch, pitch = kGates * p.pitch;
  const int unit = corner.unit + 4 * lane_group();
  const T* weights = static_cast<const T*>(of_x ? input.w_ih : args.w_hh) +
                     (int64_t{corner.layer} * depth * pitch + gate * p.pitch + unit);
  int64_t rows[kTiles];
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    const int64_t row = corner.row + tile * kTileRows + lane_group();
    rows[tile] = corner.layer * int64_t{p.batch} + std::min<int64_t>(row, p.batch - 1);
  }

  PanelSums<1> sums[kTiles];
  const auto run = [&](auto chunk) {
    multiply<T, kTiles, kSplits>(weights, pitch, unit < p.pitch, depth, part % kSplits, chunk,
                                 sums);
  };
  if (of_x) {
    const T* x = static_cast<const T*>(input.x);
    run([&](int tile, int k) { return Chunk<T>::load(x + rows[tile] * depth + k); });
  } else {
    const float* states[kTiles];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const bool is_reset = args.masks.resets && args.masks.resets[rows[tile]];
      states[tile] = is_reset ? args.reset_state.h : args.initial.h;
    }
    run([&](int tile, int k) {
      Packed<float, kChunkSize<T>> h = {};
      if (states[tile]) h = h.load(states[tile] + rows[tile] * depth + k);
      return Chunk<T>::from([&](int i) { return h[i]; });
    });
  }

#pragma unroll
  for (int i = 0; i < 2 * kTiles; ++i) {
    const int row = (part * kTiles + i / 2) * kTileRows + 2 * lane_in_group() + i % 2;
    sums[i / 2].row(i % 2).store(shared + row * sum_pitch(kGates) + gate * kPanelSize +
                                 4 * lane_group());
  }
}

// The blocks of a row of the grid share their rows of the batch.
template <class Cell, class T, int kTiles, class Args>
__global__ void __launch_bounds__(kThreads, 1)
    single_step_kernel(const __grid_constant__ Args args, const Input input) {
  extern __shared__ __align__(16) float shared[];
  constexpr int V = kThreadUnits, kGates = Cell::kGates, kRows = kTiles * kTileRows;
  const uint32_t across = ceil_div(args.problem.pitch, kPanelSize);
  const uint32_t down = ceil_div(args.problem.batch, kRows), stripe = blockIdx.x / across;
  const Place corner = {int(stripe / down), stripe % down * kRows,
                        int(blockIdx.x % across * kPanelSize)};
  const int row = threadIdx.x * V / kPanelSize, unit = threadIdx.x * V % kPanelSize;

  // The state and the biases are on their way while the products run.
  using Strand = ForwardStrand<Cell, T, V>;
  const int64_t own_row = row < kRows ? corner.row + row : args.problem.batch;
  Strand strand(args, {corner.layer, own_row, corner.unit + unit}, 0);
  strand.start();
  multiply<Cell, T, kTiles>(args, input, corner, shared);
  __syncthreads();
  if (row >= kRows) return;

  const auto total = [&](int product, int gate) {
    Packed<float, V> sum = {};
#pragma unroll
    for (int split = 0; split < splits(kGates); ++split) {
      const int line = (product * splits(kGates) + split) * kRows + row;
      const auto part = sum.load(shared + line * sum_pitch(kGates) + gate * kPanelSize + unit);
      sum = sum.from([&](int i) { return sum[i] + part[i]; });
    }
    return sum;
  };
  typename Strand::Inputs no_projection = {};
  strand.begin(no_projection);
#pragma unroll
  for (int gate = 0; gate < kGates; ++gate) {
    strand.add_input(gate, total(0, gate));
    strand.add_recurrent(gate, total(1, gate));
  }
  strand.step();
  strand.write();
  strand.store_state();
}

}  // namespace jaxgpu::rnn::single
