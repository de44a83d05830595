// The passes before a convolution: survey each image's exponents, then round or split its values
// where they lie. An image has one scale, since any of its values may meet any other in a sum.
#include "common/launch.cuh"
#include "common/memory.cuh"
#include "common/split.cuh"
#include "gemm/formats.cuh"
#include "gemm/kernels.h"
#include "gemm/layout.h"

namespace jaxgpu::gemm {
namespace {

constexpr int kThreads = 256;
constexpr int kFours = kImageRun / 4 / kThreads;  // A thread's, all in flight at once.

// An image is cut into runs of values, which its `parts` blocks take in turn.
struct Images {
  Packing packing;
  int count, parts;  // Images in each matrix, and blocks for each image.
  int64_t values;
};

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
  ExponentRange* const survey;  // Of the image, one for each part.

 private:
  const Images& images_;
};

// Collective.
__device__ ExponentRange over_block(ExponentRange range) {
  __shared__ ExponentRange of_warps[kThreads / kWarpSize];
#pragma unroll
  for (int lanes = kWarpSize / 2; lanes > 0; lanes /= 2) {
    range.include(bit_cast<ExponentRange>(__shfl_xor_sync(~0u, bit_cast<int>(range), lanes)));
  }
  if (threadIdx.x % kWarpSize == 0) of_warps[threadIdx.x / kWarpSize] = range;
  __syncthreads();
#pragma unroll
  for (const ExponentRange& other : of_warps) range.include(other);
  return range;
}

__global__ void __launch_bounds__(kThreads)
    survey_images_kernel(const __grid_constant__ Images images) {
  const Part part(images, blockIdx.x);
  ExponentRange range = {};
  part.for_each_four([&](const Packed<float, 4>& four, int64_t, int64_t) {
#pragma unroll
    for (int j = 0; j < 4; ++j) range.include(ExponentRange::of(four[j]));
  });
  range = over_block(range);
  if (threadIdx.x == 0) part.survey[part.index] = range;
}

template <class F>
__global__ void __launch_bounds__(kThreads)
    pack_images_kernel(const __grid_constant__ Images images) {
  using T = typename F::T;
  // Backwards, so as to start with what the survey left in L2, and end with what is needed first.
  const Part part(images, gridDim.x - 1 - blockIdx.x);
  const Operand& packed = images.packing.to;
  T* to = reinterpret_cast<T*>(const_cast<std::byte*>(packed.matrix(part.matrix)));

  if constexpr (F::kSplit) {
    ExponentRange range = {};
    for (int i = threadIdx.x; i < images.parts; i += kThreads) range.include(part.survey[i]);
    const LineScale scale(over_block(range), F::kScaled);
    if (part.index + threadIdx.x == 0) {
      const_cast<LineScale*>(packed.scales(part.matrix))[part.image] = scale;
    }
    const float factor = scale.inverse_root();
    part.for_each_four([&](const Packed<float, 4>& four, int64_t offset, int64_t left) {
      const Pieces<T, 4> pieces([&](int j) { return four[j] * factor * factor; });
      part.store(pieces.high, to + offset, left);
      part.store(pieces.low, to + offset + packed.plane_stride / sizeof(T), left);
    });
  } else {
    part.for_each_four([&](const Packed<float, 4>& four, int64_t offset, int64_t left) {
      const auto rounded = round_for_mma(Packed<T, 4>::from([&](int j) { return four[j]; }));
      part.store(rounded, to + offset, left);
    });
  }
}

}  // namespace

Status run_image_packing(const Packing& packing, const Patches& patches, Mode mode,
                         cudaStream_t stream) {
  const int64_t values = patches.image_values();
  const Images images = {packing, patches.images(), image_parts(values), values};
  const Grid grid = {int64_t{packing.from.batches} * images.count * images.parts, kThreads};
  if (is_split(mode)) JAXGPU_TRY(launch(survey_images_kernel, grid, stream, images));
  return with_format(mode, [&](auto format) {
    return launch(pack_images_kernel<decltype(format)>, grid, stream, images);
  });
}

}  // namespace jaxgpu::gemm
