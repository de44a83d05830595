// Adds the partial sums of a product whose K was split, in an order that follows from their number.
#pragma once

#include "common/device/memory.cuh"
#include "gemm/device/formats.cuh"
#include "gemm/device/launches.h"

namespace jaxgpu::gemm {

// A result has `adders` threads. Each adds every adders-th split, and a tree then adds their sums.
template <class T, int kInFlight>
__global__ void __launch_bounds__(kThreads, 4)
    sum_kernel(const float* parts, T* c, int64_t total, int64_t size, int splits, int adders) {
  __shared__ float sums[kThreads];
  const int shift = __ffs(kThreads) - __ffs(adders), results = 1 << shift;
  const int adder = threadIdx.x >> shift;
  const int64_t index = int64_t{blockIdx.x} * results + (threadIdx.x & (results - 1));

  float sum = 0;
  if (index < total) {
    const int64_t matrix = total == size ? 0 : index / size;
    const float* part = parts + index + matrix * (splits - 1) * size;
    for (int first = adder; first < splits; first += kInFlight * adders) {
      Packed<float, 1> values[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int split = first + i * adders;
        load_if(split < splits, values[i], part + split * size);
      }
#pragma unroll
      for (const auto& value : values) sum += value[0];
    }
  }
  for (int half = adders / 2; half > 0; half /= 2) {
    if (half <= adder && adder < 2 * half) sums[threadIdx.x] = sum;
    __syncthreads();
    if (adder < half) sum += sums[threadIdx.x + half * results];
  }
  if (index < total && adder == 0) c[index] = T(sum);
}

}  // namespace jaxgpu::gemm
