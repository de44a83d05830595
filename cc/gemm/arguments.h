// What the handlers of the product and the convolution both take from a call.
#pragma once

#include <optional>
#include <string_view>

#include "common/call.h"
#include "gemm/device/problem.h"

namespace jaxgpu::gemm {

// Kernels keep single dimensions in 32 bits, with room to count a little past the end.
inline constexpr int64_t kMaxDimension = (int64_t{1} << 31) - (1 << 16);

std::optional<Mode> parse_mode(std::string_view name);
Mode take_mode(Call& call, DType type);

// The shape of a prepared B. It has no bytes if B can be read as it is.
Shape prepared_shape(const Operand& b, Mode mode);

// Sets the batch size and readiness of a product that has its mode and operands. Returns the
// prepared B, if there is one.
const void* take_batch_and_cache(Call& call, Product& p);

}  // namespace jaxgpu::gemm
