// The product's XLA custom calls.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "common/target.h"
#include "gemm/problem.h"

namespace jaxgpu::gemm {

std::vector<Target> targets();

std::optional<Mode> parse_mode(std::string_view name);

}  // namespace jaxgpu::gemm
