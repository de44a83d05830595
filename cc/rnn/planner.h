// Chooses a kernel, and a schedule for it, from the problem's shape and the device's facts.
#pragma once

#include <optional>
#include <vector>

#include "common/device.h"
#include "rnn/kernels.h"
#include "rnn/wide_tiling.h"

namespace jaxgpu::rnn {

// What the caller permits.
struct Limits {
  bool portable = false;     // No Hopper instructions.
  bool tensor_cores = true;  // False multiplies by FMA, and takes the exact activations.
  bool has_ring = true;      // Whether the workspace has room for the wide kernel.
};

// With neither schedule, the stepwise kernel.
struct Plan {
  std::optional<Schedule> resident;
  std::optional<wide::Schedule> wide;
  Arithmetic arithmetic;
};

Plan plan(const Problem& problem, Pass pass, Limits limits, const Device& device);

// Every way that the resident kernel can run the problem, and what each is expected to cost.
std::vector<Schedule> resident_schedules(const Problem& problem, Pass pass, const Device& device);
double cycles_per_step(const Problem& problem, Pass pass, const Schedule& schedule,
                       const Device& device);

// The same for the wide kernel.
std::vector<wide::Schedule> wide_schedules(const Problem& problem, Pass pass, const Device& device);
double cycles_per_step(const Problem& problem, Pass pass, const wide::Schedule& schedule,
                       const Device& device);

}  // namespace jaxgpu::rnn
