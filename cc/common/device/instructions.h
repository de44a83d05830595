// Which instructions a kernel may use. Planners and kernels both ask here, and never the card's
// name or __CUDA_ARCH__, so that a GPU can run an older one's code.
#pragma once

#include "common/device/dtype.h"

namespace jaxgpu {

struct Instructions {
  // Of the instructions that the kernels use, each set has all of those before it. That puts
  // Blackwell before Hopper, whose wgmma it lacks.
  enum Set { kTuring, kAmpere, kBlackwell, kHopper } set;

  // Tensor-core products of this type. float32 stands for TF32.
  constexpr bool has_mma(DType type) const { return set >= kAmpere || type == DType::kFloat16; }
  constexpr bool has_long_mma() const { return set >= kAmpere; }  // 16 values of k at once.
  constexpr bool has_async_copies() const { return set >= kAmpere; }
  constexpr bool has_paired_rounding() const { return set >= kAmpere; }  // Also to bfloat16.
  constexpr bool has_warp_reductions() const { return set >= kAmpere; }

  constexpr bool has_tf32_rounding() const { return set >= kBlackwell; }  // With ties to even.
  constexpr bool has_clusters() const { return set >= kBlackwell; }  // And mbarriers that sleep.

  constexpr bool has_wgmma() const { return set == kHopper; }
  // Whether warps can trade registers. Blackwell's can too, but its cell warps would spill with as
  // few registers as Hopper's keep.
  constexpr bool can_move_registers() const { return set == kHopper; }
};

#ifdef __CUDACC_RTC__
inline constexpr Instructions kInstructions = {Instructions::Set(JAXGPU_INSTRUCTIONS)};
#endif

}  // namespace jaxgpu
