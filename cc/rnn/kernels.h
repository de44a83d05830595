// The recurrence kernels' entry points, for ForwardArgs or BackwardArgs. Each only enqueues work,
// and needs a problem with at least one row and one unit, and a schedule from the planner.
#pragma once

#include <variant>

#include "common/device.h"
#include "common/status.h"
#include "rnn/problem.h"
#include "rnn/stepwise_tiling.h"
#include "rnn/streaming_tiling.h"
#include "rnn/tiling.h"
#include "rnn/wide_tiling.h"

namespace jaxgpu::rnn {

namespace tiny {

inline constexpr int kMostPitch = kWarpSize;

struct Schedule {
  bool exact;  // For float32: whether the activations keep its accuracy.
};

template <class Args>
Status run(const Args&, const Schedule&, cudaStream_t);

}  // namespace tiny

template <class Args>
Status run_resident(const Args&, const Schedule&, const Device&, cudaStream_t);

namespace wide {

template <class Args>
Status run(const Args&, const Schedule&, void* rings, const Device&, cudaStream_t);

}  // namespace wide

namespace streaming {

Status run(const ForwardArgs&, const Schedule&, void* scratch, const Device&, cudaStream_t);
Status run(BackwardArgs, const Schedule&, void* scratch, const Device&, cudaStream_t);

}  // namespace streaming

namespace stepwise {

template <class Args>
Status run_by_mma(const Args&, const Schedule&, void* scratch, const Device&, cudaStream_t);
template <class Args>
Status run_by_fma(const Args&, void* scratch, const Device&, cudaStream_t);

}  // namespace stepwise

// A kernel, and how it divides the work.
using Plan =
    std::variant<tiny::Schedule, Schedule, wide::Schedule, streaming::Schedule, stepwise::Schedule>;

// `scratch` holds what the plan's kernel asks for in its tiling header.
template <class Args>
Status run(const Args& args, const Plan& plan, void* scratch, const Device& device,
           cudaStream_t stream) {
  if (const auto* s = std::get_if<tiny::Schedule>(&plan)) return tiny::run(args, *s, stream);
  if (const auto* s = std::get_if<Schedule>(&plan)) return run_resident(args, *s, device, stream);
  if (const auto* s = std::get_if<wide::Schedule>(&plan)) {
    return wide::run(args, *s, scratch, device, stream);
  }
  if (const auto* s = std::get_if<streaming::Schedule>(&plan)) {
    return streaming::run(args, *s, scratch, device, stream);
  }
  const auto& s = std::get<stepwise::Schedule>(plan);
  return s.arithmetic == Arithmetic::kFma ? stepwise::run_by_fma(args, scratch, device, stream)
                                          : stepwise::run_by_mma(args, s, scratch, device, stream);
}

}  // namespace jaxgpu::rnn
