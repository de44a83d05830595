// Scales an operand, rounds it or cuts it into two pieces, and makes its K contiguous or
// leaves its lines side by side.
#pragma once

#include "gemm/device/squares.cuh"

namespace jaxgpu::gemm {

template <class Stored, class F, bool kToKMajor>
__global__ void __launch_bounds__(kThreads) pack_kernel(const __grid_constant__ Jobs jobs) {
  using T = typename F::T;
  constexpr int kChunk = 16 / sizeof(T), kChunks = kSide / kChunk;
  __shared__ float square[kSide][kSide + 1];
  __shared__ float factors[kSide];

  // Blocks run backwards, so as to start with what the survey left in L2.
  const Work work = find_work(jobs, gridDim.x - 1 - blockIdx.x);
  const Operand &from = work.packing.from, &to = work.packing.to;
  if (work.skipped()) return;
  const int first_k = work.part * kSide, lines = min(kSide, from.lines - work.first_line);
  std::byte* matrix = const_cast<std::byte*>(to.matrix(work.matrix));

  // Load, and gather the survey's parts meanwhile.
  float values[kValues];
  load_square<Stored>(work, first_k, values);
  if constexpr (F::kTwoPieces) {
    const int line = threadIdx.x / 4;
    const LineScale scale = scale_of_line<F>(work.packing, work.matrix, work.first_line + line);
    if (lane_in_group() == 0) factors[line] = scale.inverse_root();
    if (lane_in_group() == 0 && first_k == 0 && line < lines) {
      const_cast<LineScale*>(to.scales(work.matrix))[work.first_line + line] = scale;
    }
  }
  lay_out(from, values, square);
  __syncthreads();

  // Convert, and store 16 bytes at a time. The last chunk of a line ends in zeros.
#pragma unroll
  for (int i = 0; i < kSide * kChunks / kThreads; ++i) {
    const int row = (i * kThreads + threadIdx.x) / kChunks, column = threadIdx.x % kChunks * kChunk;
    const int line = kToKMajor ? row : column, k = kToKMajor ? column : row;
    if (line >= lines || first_k + k >= from.depth) continue;
    const int64_t to_line = work.first_line + line, to_k = first_k + k;
    std::byte* chunk = matrix + (kToKMajor ? to_line * to.pitch + to_k * sizeof(T)
                                           : to_k * to.pitch + to_line * sizeof(T));
    const auto value = [&](int j) { return kToKMajor ? square[line][k + j] : square[line + j][k]; };
    if constexpr (F::kTwoPieces) {
      const Pieces<T, kChunk> pieces([&](int j) {
        const float factor = factors[kToKMajor ? line : line + j];
        return value(j) * factor * factor;
      });
      pieces.high.store(chunk);
      pieces.low.store(chunk + to.plane_stride);
    } else {
      Packed<T, kChunk>::from(value).store(chunk);
    }
  }
  if (work.packing.sealed && work.first_line + first_k + threadIdx.x == 0) {
    Packed<float, 4>{{kSeal}}.store(matrix + to.batch_stride - kSealBytes);
  }
}

}  // namespace jaxgpu::gemm
