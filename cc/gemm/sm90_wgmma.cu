// The variants of the Hopper product that are compiled, and which one a product takes.
#include "gemm/kernels.h"
#include "gemm/sm90_wgmma.cuh"

namespace jaxgpu::gemm {

// The bias from truncating a run does not depend on K, while FMA's error shrinks with it. So a
// shorter sum than this takes shorter runs, to stay ahead of FMA on same-sign data.
constexpr int kLeastDepthForLongRuns = 1024;

Status run_wgmma(const Product& p, const Schedule& schedule, const Device& device,
                 cudaStream_t stream) {
  return with_format(p.mode, [&](auto format) {
    using F = decltype(format);
    auto launcher = launch_wgmma<F, true, true>;
    if constexpr (F::kSplit) {
      if (p.k() < kLeastDepthForLongRuns) launcher = launch_wgmma<F, true, true, kSteps / 2>;
    } else if constexpr (sizeof(typename F::T) == 2) {
      if (!p.a.k_major && p.b.k_major) launcher = launch_wgmma<F, false, true>;
      if (p.a.k_major && !p.b.k_major) launcher = launch_wgmma<F, true, false>;
      if (!p.a.k_major && !p.b.k_major) launcher = launch_wgmma<F, false, false>;
    }
    return launcher(p, schedule, device, stream);
  });
}

}  // namespace jaxgpu::gemm
