// The variants of the Hopper product whose threads gather A, and which one a convolution takes.
#include "gemm/kernels.h"
#include "gemm/sm90_wgmma.cuh"

namespace jaxgpu::gemm {

Status run_gathering_wgmma(const Product& p, const Schedule& schedule, const Device& device,
                           cudaStream_t stream) {
  return with_format(p.mode, [&](auto format) {
    using F = decltype(format);
    auto launcher = launch_wgmma<F, Source::kGathered, true>;
    if constexpr (F::kSplit) {
      if (takes_short_runs(p)) launcher = launch_wgmma<F, Source::kGathered, true, kSteps / 2>;
    } else if constexpr (sizeof(typename F::T) == 2) {
      if (!p.b.k_major) launcher = launch_wgmma<F, Source::kGathered, false>;
    }
    return launcher(p, schedule, device, stream);
  });
}

}  // namespace jaxgpu::gemm
