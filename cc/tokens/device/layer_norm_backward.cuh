// LayerNorm's backward pass, which writes each row of d_x once.
//
// The first blocks take the chosen rows. Each finds their statistics again, which costs no more
// memory traffic, and leaves one part of the sums that make d_scale and d_bias. The remaining
// blocks meanwhile write zeros to the rows that were not chosen.
#pragma once

#include "tokens/device/launches.h"
#include "tokens/device/layer_norm.cuh"

namespace jaxgpu::tokens {

template <class T, class L>
__device__ void clear_other_rows(const LayerNorm& norm, CrewSize size, int block, T* d_x) {
  const Crew<L> crew(size, norm.width);
#pragma unroll 1
  for (int turn = 0; turn < kZeroTurns; ++turn) {
    const int row = (block * kZeroTurns + turn) * size.block_crews() + crew.index();
    if (row >= norm.selection.padded_rows() || norm.selection.compact_row(row) != kNoRow) continue;
    crew.sweep([&](const Columns<L>& columns) {
      columns.store(d_x + int64_t{row} * norm.width, [](int) { return 0.0f; });
    });
  }
}

// Adds up the sums of the block's crews, in their order, into `part`.
template <class L>
__device__ void write_part(CrewSize size, int width, const float (&sums)[L::kValues], float* part) {
  const Crew<L> crew(size, width);
  const auto sum = [&](int i) { return sums[i]; };
  if (size.block_crews() == 1) return crew.columns().store(part, sum);

  __shared__ float crew_sums[kLeastBlockThreads * L::kValues];  // [crews, D]
  const Columns<L> columns = crew.columns();
  columns.for_each([&](int i) { crew_sums[crew.index() * width + columns.of_value(i)] = sums[i]; });
  __syncthreads();
#pragma unroll 1
  for (int column = threadIdx.x; column < width; column += kLeastBlockThreads) {
    float total = 0;
#pragma unroll 4
    for (int i = 0; i < size.block_crews(); ++i) total += crew_sums[i * width + column];
    part[column] = total;
  }
  __syncthreads();  // The next call writes to the same place.
}

template <class T, class Parameter, class L>
__global__ void __launch_bounds__(kMostCrewThreads, 1)
    layer_norm_backward_kernel(LayerNorm norm, CrewSize size, float share, Axis parts,
                               const void* d_ys, Gradients gradients) {
  T* d_x = static_cast<T*>(gradients.d_x);
  const int block = blockIdx.x, part_blocks = norm.groups * parts.size;
  if (block >= part_blocks) return clear_other_rows<T, L>(norm, size, block - part_blocks, d_x);

  Crew<L> crew(size, norm.width);
  const Divisor::Result place = parts.divide(block);
  const int group = place.quotient, rows = norm.group_rows.size;
  const int first_turn = place.remainder * size.block_crews();
  const auto part = [&](int which) {
    return gradients.parts + (int64_t{block} * 2 + which) * norm.width;
  };
  float d_scale[L::kValues] = {}, d_bias[L::kValues] = {};

  for (int turn = first_turn; turn < rows; turn += parts.size * size.block_crews()) {
    crew.set_idle(turn + crew.index() >= rows);
    const int row = group * rows + std::min(turn + crew.index(), rows - 1);
    const int x_row = norm.selection.padded_row(row);
    Row<T, L> x(crew, norm.x, x_row), d_y(crew, d_ys, row);
    const Normalizer<T> normalize(crew, x, share, norm.epsilon);
    Row<Parameter, L> scale(crew, norm.scale, group);

    // Normalizing removes two directions from a row, the constant one and the row's own.
    float along[2] = {};
    const auto project = [&](const Columns<L>& columns) {
      columns.for_each([&](int i) {
        along[0] += d_y[i] * scale[i];
        along[1] += d_y[i] * scale[i] * normalize(x[i]);
        d_scale[i] += d_y[i] * normalize(x[i]);
        d_bias[i] += d_y[i];
      });
      if (!crew.loops() || !gradients.parts) return;
      // Registers hold the sums of only one segment, so a crew that loops accumulates in memory.
      // Such a crew is a whole block, and nobody else touches its part.
      columns.for_each([&](int i) {
        const int column = columns.of_value(i);
        part(0)[column] = (turn == first_turn ? 0 : part(0)[column]) + d_scale[i];
        part(1)[column] = (turn == first_turn ? 0 : part(1)[column]) + d_bias[i];
        d_scale[i] = d_bias[i] = 0;
      });
    };
    crew.sweep(project, x, d_y, scale);
    if (!d_x) continue;

    crew.sum(along);
    const auto write = [&](const Columns<L>& columns) {
      columns.store(d_x + int64_t{x_row} * norm.width, [&](int i) {
        const float removed = along[0] * share + along[1] * share * normalize(x[i]);
        return (d_y[i] * scale[i] - removed) * normalize.inverse_deviation();
      });
    };
    crew.sweep(write, x, d_y, scale);
  }

  if (crew.loops() || !gradients.parts) return;
  write_part<L>(size, norm.width, d_scale, part(0));
  write_part<L>(size, norm.width, d_bias, part(1));
}

}  // namespace jaxgpu::tokens
