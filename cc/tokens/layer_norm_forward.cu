// LayerNorm of the chosen rows, a team to each. The other rows are never read.
#include "common/launch.cuh"
#include "tokens/kernels.h"
#include "tokens/layer_norm.cuh"

namespace jaxgpu::tokens {
namespace {

template <class T, class Parameter, class L>
__global__ void __launch_bounds__(kMostTeamThreads)
    layer_norm_kernel(LayerNorm norm, TeamSize size, float share, const void* biases, T* y) {
  Team<L> team(size, norm.width);
  const int rows = norm.selection.compact_rows();
  const int turn = blockIdx.x * size.block_teams() + team.index();
  const int row = std::min(turn, rows - 1), group = norm.group_rows.divide(row).quotient;
  team.set_idle(turn >= rows);

  // All loads start at once, so that a small call waits for memory only once.
  Row<T, L> x(team, norm.x, norm.selection.padded_row(row));
  Row<Parameter, L> scale(team, norm.scale, group), bias(team, biases, group);

  const Normalizer<T> normalize(team, x, share, norm.epsilon);
  const auto write = [&](const Columns<L>& columns) {
    columns.store(y + int64_t{row} * norm.width,
                  [&](int i) { return normalize(x[i]) * scale[i] + bias[i]; });
  };
  team.sweep(write, x, scale, bias);
}

}  // namespace

Status run_layer_norm(const LayerNorm& norm, const void* bias, void* y, cudaStream_t stream) {
  const int rows = norm.selection.compact_rows();
  if (rows == 0 || norm.width == 0) return {};
  return with_variant(norm, [&](auto element, auto parameter, auto layout, TeamSize size) {
    using T = decltype(element);
    return launch(layer_norm_kernel<T, decltype(parameter), decltype(layout)>,
                  {ceil_div(rows, size.block_teams()), size.block_threads()}, stream, norm, size,
                  1.0f / norm.width, bias, static_cast<T*>(y));
  });
}

}  // namespace jaxgpu::tokens
