// Chooses a kernel, and a schedule for it, from the problem's shape and the device's facts.
#pragma once

#include <vector>

#include "rnn/launch.h"
#include "runtime/device.h"

namespace jaxgpu::rnn {

constexpr Arithmetic arithmetic(bool tensor_cores, bool tf32x3) {
  return !tensor_cores ? Arithmetic::kFma : tf32x3 ? Arithmetic::kTf32x3 : Arithmetic::kTensorCore;
}

// What the caller permits.
struct Limits {
  Arithmetic arithmetic = Arithmetic::kTensorCore;  // The least accurate arithmetic allowed.
  bool has_ring = true;    // Whether the workspace has room for the wide kernel.
  bool may_stream = true;  // Whether it has room for the streaming kernel.
};

// Every way to run the problem. There is always one.
std::vector<Plan> candidates(const Problem&, Pass, Limits, const Device&);

// The candidate that the cost model finds cheapest.
Plan plan(const Problem&, Pass, Limits, const Device&);

}  // namespace jaxgpu::rnn
