// The convolution's custom call.
#pragma once

#include <vector>

#include "common/target.h"

namespace jaxgpu::conv {

std::vector<Target> targets();

}  // namespace jaxgpu::conv
