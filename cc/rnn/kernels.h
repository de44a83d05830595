// The recurrence kernels' entry points. Each only enqueues work, and needs a problem with at least
// one row and one unit.
#pragma once

#include <cstddef>

#include "common/device.h"
#include "common/status.h"
#include "rnn/problem.h"
#include "rnn/tiling.h"

namespace jaxgpu::rnn {

// Hopper only, with at least one step, on a schedule from the planner.
Status run_resident(const ForwardArgs&, const Schedule&, const Device&, cudaStream_t);
Status run_resident(const BackwardArgs&, const Schedule&, const Device&, cudaStream_t);

enum class Arithmetic { kTensorCore, kFma };

// The stepwise forward pass reads h from one [N, R, B, H] array while it writes the other.
struct StepwiseScratch {
  void* h[2];

  static int64_t bytes(const Problem& problem) {
    return 2 * problem.layers() * problem.batch * problem.pitch * size_of(problem.dtype);
  }

  StepwiseScratch(const Problem& problem, void* scratch)
      : h{scratch, static_cast<std::byte*>(scratch) + bytes(problem) / 2} {}
};

// Any size, on any GPU.
Status run_stepwise(const ForwardArgs&, const StepwiseScratch&, Arithmetic, cudaStream_t);
Status run_stepwise(const BackwardArgs&, Arithmetic, cudaStream_t);

}  // namespace jaxgpu::rnn
