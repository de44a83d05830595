// The recurrence's custom calls.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "common/target.h"
#include "rnn/device/problem.h"

namespace jaxgpu::rnn {

std::vector<Target> targets();

// "lstm", "gru", "tanh" or "relu".
std::optional<CellKind> parse_cell(std::string_view name);

}  // namespace jaxgpu::rnn
