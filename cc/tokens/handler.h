// The token ops' XLA custom calls.
#pragma once

#include <vector>

#include "common/target.h"

namespace jaxgpu::tokens {

std::vector<Target> targets();

}  // namespace jaxgpu::tokens
