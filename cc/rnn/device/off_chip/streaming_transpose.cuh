// Transposes the weights before the streaming kernel's forward pass. wgmma needs k contiguous for
// TF32, and for panels of under 64 units.
#pragma once

#include "rnn/device/off_chip/streaming_tiling.h"

namespace jaxgpu::rnn::streaming {

// Maps [layer][k][m] to [layer][m][k], one square per block. Both sizes are multiples of 8.
template <class Word>
__global__ void __launch_bounds__(kTransposeThreads)
    transpose_kernel(const Word* from, Word* to, int depth, int m) {
  constexpr int kRun = 16 / sizeof(Word), kRuns = kTransposeSide / kRun;
  struct alignas(16) Run {
    Word words[kRun];
  };
  __shared__ Word square[kTransposeSide][kTransposeSide + 4 / sizeof(Word)];

  const uint32_t across = ceil_div(m, kTransposeSide), down = ceil_div(depth, kTransposeSide);
  const int first_m = blockIdx.x % across * kTransposeSide,
            first_k = blockIdx.x / across % down * kTransposeSide;
  const int64_t layer = blockIdx.x / across / down * (int64_t{depth} * m);
  const int column = threadIdx.x % kRuns * kRun;

#pragma unroll
  for (int i = 0; i < kTransposeSide; i += kTransposeThreads / kRuns) {
    const int row = i + threadIdx.x / kRuns;
    if (first_k + row >= depth || first_m + column >= m) continue;
    const Run run =
        *reinterpret_cast<const Run*>(from + layer + int64_t{first_k + row} * m + first_m + column);
#pragma unroll
    for (int j = 0; j < kRun; ++j) square[column + j][row] = run.words[j];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kTransposeSide; i += kTransposeThreads / kRuns) {
    const int row = i + threadIdx.x / kRuns;
    if (first_m + row >= m || first_k + column >= depth) continue;
    Run run;
#pragma unroll
    for (int j = 0; j < kRun; ++j) run.words[j] = square[row][column + j];
    *reinterpret_cast<Run*>(to + layer + int64_t{first_m + row} * depth + first_k + column) = run;
  }
}

}  // namespace jaxgpu::rnn::streaming
