// The product's XLA custom calls.
#pragma once

#include <vector>

#include "common/target.h"

namespace jaxgpu::gemm {

std::vector<Target> targets();

}  // namespace jaxgpu::gemm
