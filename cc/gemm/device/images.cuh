// What the passes before a convolution share. They read its images where they lie. An image has one
// scale, since any of its values may meet any other in a sum.
#pragma once

#include "common/device/memory.cuh"
#include "common/device/pieces.cuh"
#include "gemm/device/formats.cuh"
#include "gemm/device/launches.h"
#include "gemm/device/layout.h"

namespace jaxgpu::gemm {

// Groups of four values that a thread has in flight at once.
constexpr int kFours = kImageRun / 4 / kThreads;

class Part {
 public:
  __device__ Part(const Images& images, uint32_t block)
      : matrix(block / images.parts / images.count),
        image(block / images.parts % images.count),
        index(block % images.parts),
        survey(static_cast<ExponentRange*>(images.packing.survey) + (block - index)),
        images_(images) {}

  __device__ bool is_aligned() const { return images_.values % 4 == 0; }

  // Calls visit(four, offset, left) for each of this thread's fours of values. `offset` counts from
  // the matrix's first value, and `left` to the image's end. What lies past that reads as zero.
  template <class Visit>
  __device__ void for_each_four(Visit visit) const {
    const float* from = reinterpret_cast<const float*>(images_.packing.from.matrix(matrix));
    const int64_t start = image * images_.values, end = start + images_.values;
    for (int64_t run = start + index * kImageRun; run < end; run += images_.parts * kImageRun) {
      const auto offset = [&](int i) { return run + 4 * (i * kThreads + threadIdx.x); };
      Packed<float, 4> fours[kFours] = {};
      if (is_aligned()) {
#pragma unroll
        for (int i = 0; i < kFours; ++i) load_if(offset(i) < end, fours[i], from + offset(i));
      } else {
#pragma unroll
        for (int i = 0; i < kFours; ++i) {
          fours[i] = Packed<float, 4>::from(
              [&](int j) { return offset(i) + j < end ? __ldg(from + offset(i) + j) : 0.f; });
        }
      }
#pragma unroll
      for (int i = 0; i < kFours; ++i) visit(fours[i], offset(i), end - offset(i));
    }
  }

  template <class T>
  __device__ void store(const Packed<T, 4>& four, T* to, int64_t left) const {
    if (is_aligned()) return store_if(left > 0, four, to);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if (j < left) to[j] = T(four[j]);
    }
  }

  const int matrix, image, index;
  ExponentRange* const survey;  // The image's survey, with one range for each part.

 private:
  const Images& images_;
};

// The union of all the block's ranges. Every thread of the block must call this.
__device__ ExponentRange over_block(ExponentRange range) {
  __shared__ ExponentRange of_warps[kThreads / kWarpSize];
#pragma unroll
  for (int lanes = kWarpSize / 2; lanes > 0; lanes /= 2) {
    range.include(range.of_lane(lanes));
  }
  if (threadIdx.x % kWarpSize == 0) of_warps[threadIdx.x / kWarpSize] = range;
  __syncthreads();
#pragma unroll
  for (const ExponentRange& other : of_warps) range.include(other);
  return range;
}

}  // namespace jaxgpu::gemm
