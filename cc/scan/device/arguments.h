// What a generated loop is launched with. The limits are repeated in jaxgpu/ffi/scan.py.
#pragma once

#include "common/device/prelude.h"

namespace jaxgpu::scan {

inline constexpr size_t kMaxBuffers = 250;
inline constexpr int kMaxSteps = 1 << 30;

struct Arguments {
  void* buffers[kMaxBuffers];  // The operands, and then the results.
  void* posts;                 // Memory for the link through L2. It starts out as zeros.
  int steps, first_team;
};

}  // namespace jaxgpu::scan
