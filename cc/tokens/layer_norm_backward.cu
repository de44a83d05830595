// LayerNorm's backward pass, which writes each row of d_x once.
//
// The first blocks take the chosen rows. Each finds their statistics again, which costs no more
// memory traffic, and leaves one part of the sums that make d_scale and d_bias. The remaining
// blocks meanwhile write zeros to the rows that were not chosen.
#include "common/launch.cuh"
#include "tokens/kernels.h"
#include "tokens/layer_norm.cuh"
#include "tokens/sum_of_parts.cuh"

namespace jaxgpu::tokens {
namespace {

constexpr int kZeroTurns = 8;  // The rows that a team clears.

template <class T, class L>
__device__ void clear_other_rows(const LayerNorm& norm, TeamSize size, int block, T* d_x) {
  const Team<L> team(size, norm.width);
#pragma unroll 1
  for (int turn = 0; turn < kZeroTurns; ++turn) {
    const int row = (block * kZeroTurns + turn) * size.block_teams() + team.index();
    if (row >= norm.selection.padded_rows() || norm.selection.compact_row(row) != kNoRow) continue;
    team.sweep([&](const Columns<L>& columns) {
      columns.store(d_x + int64_t{row} * norm.width, [](int) { return 0.0f; });
    });
  }
}

// Adds up the sums of the block's teams, in their order, into `part`.
template <class L>
__device__ void write_part(TeamSize size, int width, const float (&sums)[L::kValues], float* part) {
  const Team<L> team(size, width);
  const auto sum = [&](int i) { return sums[i]; };
  if (size.block_teams() == 1) return team.columns().store(part, sum);

  __shared__ float team_sums[kLeastBlockThreads * L::kValues];  // [teams, D]
  const Columns<L> columns = team.columns();
  columns.for_each([&](int i) { team_sums[team.index() * width + columns.of_value(i)] = sums[i]; });
  __syncthreads();
#pragma unroll 1
  for (int column = threadIdx.x; column < width; column += kLeastBlockThreads) {
    float total = 0;
#pragma unroll 4
    for (int i = 0; i < size.block_teams(); ++i) total += team_sums[i * width + column];
    part[column] = total;
  }
  __syncthreads();  // The next call writes to the same place.
}

template <class T, class Parameter, class L>
__global__ void __launch_bounds__(kMostTeamThreads, 1)
    layer_norm_backward_kernel(LayerNorm norm, TeamSize size, float share, Axis parts,
                               const void* d_ys, Gradients gradients) {
  T* d_x = static_cast<T*>(gradients.d_x);
  const int block = blockIdx.x, part_blocks = norm.groups * parts.size;
  if (block >= part_blocks) return clear_other_rows<T, L>(norm, size, block - part_blocks, d_x);

  Team<L> team(size, norm.width);
  const Divisor::Result place = parts.divide(block);
  const int group = place.quotient, rows = norm.group_rows.size;
  const int first_turn = place.remainder * size.block_teams();
  const auto part = [&](int which) {
    return gradients.parts + (int64_t{block} * 2 + which) * norm.width;
  };
  float d_scale[L::kValues] = {}, d_bias[L::kValues] = {};

  for (int turn = first_turn; turn < rows; turn += parts.size * size.block_teams()) {
    team.set_idle(turn + team.index() >= rows);
    const int row = group * rows + std::min(turn + team.index(), rows - 1);
    const int x_row = norm.selection.padded_row(row);
    Row<T, L> x(team, norm.x, x_row), d_y(team, d_ys, row);
    const Normalizer<T> normalize(team, x, share, norm.epsilon);
    Row<Parameter, L> scale(team, norm.scale, group);

    // Normalizing removes two directions from a row, the constant one and the row's own.
    float along[2] = {};
    const auto project = [&](const Columns<L>& columns) {
      columns.for_each([&](int i) {
        along[0] += d_y[i] * scale[i];
        along[1] += d_y[i] * scale[i] * normalize(x[i]);
        d_scale[i] += d_y[i] * normalize(x[i]);
        d_bias[i] += d_y[i];
      });
      if (!team.loops() || !gradients.parts) return;
      // Registers hold the sums of only one segment, so these go on in memory. Such a team is a
      // whole block, and nobody else touches its part.
      columns.for_each([&](int i) {
        const int column = columns.of_value(i);
        part(0)[column] = (turn == first_turn ? 0 : part(0)[column]) + d_scale[i];
        part(1)[column] = (turn == first_turn ? 0 : part(1)[column]) + d_bias[i];
        d_scale[i] = d_bias[i] = 0;
      });
    };
    team.sweep(project, x, d_y, scale);
    if (!d_x) continue;

    team.sum(along);
    const auto write = [&](const Columns<L>& columns) {
      columns.store(d_x + int64_t{x_row} * norm.width, [&](int i) {
        const float removed = along[0] * share + along[1] * share * normalize(x[i]);
        return (d_y[i] * scale[i] - removed) * normalize.inverse_deviation();
      });
    };
    team.sweep(write, x, d_y, scale);
  }

  if (team.loops() || !gradients.parts) return;
  write_part<L>(size, norm.width, d_scale, part(0));
  write_part<L>(size, norm.width, d_bias, part(1));
}

}  // namespace

Status run_layer_norm_backward(const LayerNorm& norm, const void* d_y, const Gradients& gradients,
                               cudaStream_t stream) {
  const int rows = norm.selection.padded_rows();
  const bool has_zeros = gradients.d_x && rows > norm.selection.compact_rows();
  const auto launch_variant = [&](auto element, auto parameter, auto layout, TeamSize size) {
    const int64_t zero_blocks = has_zeros ? ceil_div(rows, size.block_teams() * kZeroTurns) : 0;
    const int64_t blocks = int64_t{norm.groups} * norm.parts() + zero_blocks;
    if (blocks == 0 || norm.width == 0) return Status{};
    return launch(
        layer_norm_backward_kernel<decltype(element), decltype(parameter), decltype(layout)>,
        {blocks, size.block_threads()}, stream, norm, size, 1.0f / norm.width, Axis(norm.parts()),
        d_y, gradients);
  };
  JAXGPU_TRY(with_variant(norm, launch_variant));
  return run_sum_of_parts(norm, gradients, stream);
}

}  // namespace jaxgpu::tokens
