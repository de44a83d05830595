// Chooses a kernel, and a schedule for it, from the problem's shape and the device's facts.
#pragma once

#include <optional>
#include <vector>

#include "common/device.h"
#include "rnn/kernels.h"

namespace jaxgpu::rnn {

// What the caller permits.
struct Limits {
  bool portable = false;     // No Hopper instructions.
  bool tensor_cores = true;  // False multiplies by FMA, and takes the exact activations.
};

struct Plan {
  std::optional<Schedule> resident;  // If empty, the stepwise kernel.
  Arithmetic arithmetic;
};

Plan plan(const Problem& problem, Pass pass, Limits limits, const Device& device);

// Every way that the resident kernel can run the problem, and what each is expected to cost.
std::vector<Schedule> resident_schedules(const Problem& problem, Pass pass, const Device& device);
double cycles_per_step(const Problem& problem, Pass pass, const Schedule& schedule,
                       const Device& device);

}  // namespace jaxgpu::rnn
