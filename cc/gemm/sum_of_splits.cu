// Adds the partial sums of a product whose K was split, always in the same order.
#include "common/launch.cuh"
#include "gemm/formats.cuh"
#include "gemm/kernels.h"

namespace jaxgpu::gemm {
namespace {

constexpr int kThreads = 256;

template <class T>
__global__ void sum_kernel(const float* parts, T* c, int64_t total, int64_t size, int splits) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= total) return;
  const float* part = parts + index / size * splits * size + index % size;
  float sum = 0;
#pragma unroll 8
  for (int split = 0; split < splits; ++split) sum += __ldg(part + split * size);
  c[index] = T(sum);
}

}  // namespace

Status run_sum_of_splits(const Product& parts, void* c, DType c_type, cudaStream_t stream) {
  const int64_t size = int64_t{parts.m()} * parts.n(), total = parts.batch * size;
  return with_type(c_type, [&](auto element) {
    using T = decltype(element);
    return launch(sum_kernel<T>, {ceil_div(total, kThreads), kThreads}, stream,
                  static_cast<const float*>(parts.c), static_cast<T*>(c), total, size,
                  parts.splits.count);
  });
}

}  // namespace jaxgpu::gemm
