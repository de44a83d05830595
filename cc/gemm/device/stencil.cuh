// A convolution with a few taps, channels and outputs, by FMA. It has too little arithmetic to pay
// for a trip through shared memory, so each thread reads its own patches through L1.
#pragma once

#include "gemm/device/fma_tile.cuh"

namespace jaxgpu::gemm {

template <class T, int kColumns>
__global__ void __launch_bounds__(kThreads) stencil_kernel(const __grid_constant__ Product p) {
  constexpr int kOwn = kStencilRows / kThreads;
  __shared__ Patches::Place taps[kStencilDepth];
  __shared__ float weights[kStencilDepth][kColumns];
  const uint32_t blocks = ceil_div(p.m(), kStencilRows);
  const int batch = blockIdx.x / blocks,
            first_row = blockIdx.x % blocks * kStencilRows + threadIdx.x;

  const int own_k = threadIdx.x / kColumns, column = threadIdx.x % kColumns;
  if (own_k < p.k()) {
    const T* w = reinterpret_cast<const T*>(p.b.matrix(batch)) + own_k * p.n();
    weights[own_k][column] = column < p.n() ? float(w[column]) : 0;
    if (column == 0) taps[own_k] = p.patches.tap(own_k);
  }
  Patches::Place origins[kOwn];
#pragma unroll
  for (int i = 0; i < kOwn; ++i) origins[i] = p.patches.origin(first_row + i * kThreads);
  __syncthreads();

  float sums[kOwn][kColumns] = {};
  const std::byte* images = p.a.matrix(batch);
#pragma unroll 3
  for (int k = 0; k < p.k(); ++k) {
    const Patches::Place tap = taps[k];
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const float value = p.patches.value<T>(true, images, origins[i], tap);
#pragma unroll
      for (int j = 0; j < kColumns; ++j) sums[i][j] = fmaf(value, weights[k][j], sums[i][j]);
    }
  }

  const bool ready = p.ready.holds(p.b.index(batch));
#pragma unroll
  for (int e = 0; e < kOwn * kColumns; ++e) {
    const int i = e / kColumns, j = e % kColumns, row = first_row + i * kThreads;
    if (row >= p.m() || j >= p.n()) continue;
    const float sum = ready ? end_chain(sums[i][j]) : NAN;
    const int64_t place = (int64_t{batch} * p.m() + row) * p.n() + j;
    if (p.c_type == DType::kFloat32) {
      static_cast<float*>(p.c)[place] = sum;
    } else {
      static_cast<T*>(p.c)[place] = T(sum);
    }
  }
}

}  // namespace jaxgpu::gemm
