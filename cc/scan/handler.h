// The XLA custom calls that run a generated loop.
#pragma once

#include <vector>

#include "common/target.h"

namespace jaxgpu::scan {

std::vector<Target> targets();

}  // namespace jaxgpu::scan
