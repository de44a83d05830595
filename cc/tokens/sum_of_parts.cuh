// Adds the blocks' parts of d_scale and d_bias, always in the same order, and rounds them once.
#pragma once

#include "common/launch.cuh"
#include "gemm/formats.cuh"
#include "tokens/problem.h"

namespace jaxgpu::tokens {

// Few columns and many parts: so a block is narrow, and its threads split the parts too.
inline constexpr int kColumns = 16, kStrands = 32, kSumThreads = kColumns * kStrands;

// A block for each group, each of the two gradients, and each tile of kColumns.
template <class T>
__global__ void __launch_bounds__(kSumThreads)
    sum_of_parts_kernel(Gradients gradients, int parts, int width, Divisor tiles) {
  const auto [line, tile] = tiles.divide(blockIdx.x);
  const int group = line / 2, which = line % 2;
  T* gradient = static_cast<T*>(which == 0 ? gradients.d_scale : gradients.d_bias);
  if (!gradient) return;

  const int lane = threadIdx.x % kColumns, strand = threadIdx.x / kColumns;
  const int column = tile * kColumns + lane;
  float sum = 0;
  if (column < width) {
#pragma unroll 8
    for (int part = strand; part < parts; part += kStrands) {
      sum += gradients.parts[((int64_t{group} * parts + part) * 2 + which) * width + column];
    }
  }
  __shared__ float sums[kStrands][kColumns];
  sums[strand][lane] = sum;
  __syncthreads();

  if (strand != 0 || column >= width) return;
#pragma unroll
  for (int other = 1; other < kStrands; ++other) sum += sums[other][lane];
  gradient[int64_t{group} * width + column] = T(sum);
}

inline Status run_sum_of_parts(const LayerNorm& norm, const Gradients& gradients,
                               cudaStream_t stream) {
  const int64_t tiles = ceil_div(norm.width, kColumns), blocks = 2 * tiles * norm.groups;
  if (blocks == 0 || !(gradients.d_scale || gradients.d_bias)) return {};
  return gemm::with_type(norm.parameter_type(), [&](auto element) {
    return launch(sum_of_parts_kernel<decltype(element)>, {blocks, kSumThreads}, stream, gradients,
                  norm.parts(), norm.width, Divisor(tiles));
  });
}

}  // namespace jaxgpu::tokens
