// From run-time types and modes to the C++ types that kernels are compiled for.
#pragma once

#include "common/packed.cuh"
#include "common/status.h"
#include "gemm/problem.h"

namespace jaxgpu::gemm {

// What the tensor cores read: one plane of T, or a high and a low one. float stands for TF32.
template <class T_, int kPlanes_>
struct Format {
  using T = T_;
  static constexpr int kPlanes = kPlanes_;
  static constexpr bool kSplit = kPlanes == 2;
  static constexpr bool kScaled = kSplit && std::is_same_v<T, float16>;
};

// Calls visit(T{}).
template <class Visit>
Status with_type(DType type, Visit visit) {
  if (type == DType::kFloat16) return visit(float16{});
  if (type == DType::kBFloat16) return visit(bfloat16{});
  return visit(float{});
}

// Calls visit(Format{}).
template <class Visit>
Status with_format(Mode mode, Visit visit) {
  if (is_scaled(mode)) return visit(Format<float16, 2>{});
  if (mode == Mode::kTf32x3) return visit(Format<float, 2>{});
  if (mode == Mode::kFp16) return visit(Format<float16, 1>{});
  if (mode == Mode::kBf16) return visit(Format<bfloat16, 1>{});
  return visit(Format<float, 1>{});
}

}  // namespace jaxgpu::gemm
