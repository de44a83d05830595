// Chooses a kernel, and a schedule for it, from the product's shape and the device's facts.
#pragma once

#include <vector>

#include "common/device.h"
#include "gemm/tiling.h"

namespace jaxgpu::gemm {

// What the caller permits.
struct Limits {
  bool portable = false;  // No Hopper instructions.
  int stages = 0;         // kMinStages to kMaxStages, or 0 for the planner's choice.
};

enum class Kernel { kFma, kMma, kWgmma };

struct Plan {
  Kernel kernel;
  Schedule schedule;  // The mma kernel reads only its stages.
};

Plan plan(const Product& product, Limits limits, const Device& device);

// Every way that the wgmma kernel can run the product, and what each is expected to cost.
std::vector<Schedule> wgmma_schedules(const Product& product, Limits limits, const Device& device);
double cycles(const Product& product, const Schedule& schedule, const Device& device);

}  // namespace jaxgpu::gemm
