// Scales a convolution's float32 images, and rounds them or cuts them into two pieces.
#pragma once

#include "gemm/device/images.cuh"

namespace jaxgpu::gemm {

template <class F>
__global__ void __launch_bounds__(kThreads)
    pack_images_kernel(const __grid_constant__ Images images) {
  using T = typename F::T;
  // Blocks run backwards, so as to start with what the survey left in L2, and end with what the
  // product needs first.
  const Part part(images, gridDim.x - 1 - blockIdx.x);
  const Operand& packed = images.packing.to;
  T* to = reinterpret_cast<T*>(const_cast<std::byte*>(packed.matrix(part.matrix)));

  if constexpr (F::kTwoPieces) {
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
      // The mma kernel rounds again what it reads, so the bits below TF32's must be zero.
      const auto rounded = round_as_mma(Packed<T, 4>::from([&](int j) { return four[j]; }));
      part.store(rounded, to + offset, left);
    });
  }
}

}  // namespace jaxgpu::gemm
