// The first pass before a product in two pieces: it finds the range of each line's exponents.
#pragma once

#include "gemm/device/squares.cuh"

namespace jaxgpu::gemm {

__global__ void __launch_bounds__(kThreads) survey_kernel(const __grid_constant__ Jobs jobs) {
  __shared__ ExponentRange found[kSide][kSide + 1];
  const Work work =
      find_work(jobs, jobs.ends_at_the_start ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
  const Operand& from = work.packing.from;
  if (work.skipped()) return;

  ExponentRange ranges[kValues] = {};
  const int turns = (int(ceil_div(from.depth, kSide)) - work.part + jobs.parts - 1) / jobs.parts;
  for (int turn = 0; turn < turns; ++turn) {
    const int square = work.part + (jobs.ends_at_the_start ? turns - 1 - turn : turn) * jobs.parts;
    float values[kValues];
    load_square<float>(work, square * kSide, values);
#pragma unroll
    for (int i = 0; i < kValues; ++i) ranges[i].include(ExponentRange::of(values[i]));
  }

  lay_out(from, ranges, found);
  __syncthreads();
  if (threadIdx.x < min(kSide, from.lines - work.first_line)) {
    ExponentRange range = {};
#pragma unroll 16
    for (int k = 0; k < kSide; ++k) range.include(found[threadIdx.x][k]);
    const auto word = [&](int i) -> ExponentRange& {
      return survey_word(work.packing, work.matrix, i, work.first_line + threadIdx.x);
    };
    if (is_surveyed_atomically(from.depth)) {
      range.include_atomically_in(word(0), word(1));
    } else {
      word(work.part) = range;
    }
  }
}

}  // namespace jaxgpu::gemm
