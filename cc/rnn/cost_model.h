// Estimates how long each of the recurrence's kernels takes.
#pragma once

#include "rnn/costs.h"
#include "rnn/launch.h"

namespace jaxgpu::rnn {

// The cycles for one step of the whole problem, including a step's share of the start-up time.
double cycles_per_step(const Problem&, Pass, const Plan&, const Device&, const Costs& = {});

// The bytes of weights that stay in Hopper's L2 beside the streaming kernel's other traffic.
inline constexpr double kCachedBytes = 29e6;

inline double weight_bytes(const Problem& p) {
  return 1. * p.gates() * p.pitch * (p.pitch + p.inputs) * size_of(p.dtype);
}

}  // namespace jaxgpu::rnn
