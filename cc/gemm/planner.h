// Chooses a kernel, and a schedule for it, from the product's shape and the device's facts.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "gemm/costs.h"
#include "gemm/device/fma_tiling.h"
#include "gemm/device/tiling.h"
#include "runtime/device.h"

namespace jaxgpu::gemm {

// What the caller permits.
struct Limits {
  bool portable = false;             // No instruction that an A100 lacks.
  int stages = 0;                    // kMinStages to kMaxStages, or 0 for the planner's choice.
  std::optional<int> schedule = {};  // One of `plans`, in place of the cheapest.
};

enum class Method { kFma, kMma, kWgmma, kStencil };

struct Plan {
  Method kernel;
  Schedule schedule;  // The mma kernel reads only its stages, and the FMA kernel none of it.
  int tiling;         // An index into kFmaTilings, for the FMA kernel or the repair.

  Tile tile() const {
    const FmaTiling& fma = kFmaTilings[tiling];
    return kernel == Method::kFma ? Tile{fma.rows, fma.columns} : kTiles[schedule.tile];
  }
};

using Priced = std::vector<std::pair<Plan, double>>;

// Every way to run the product, with its estimated cycles. All use the same kernel, and give the
// same bits. The mma and stencil kernels have a single plan, whose cost is NaN.
Priced plans(const Product& dense, const Product& packed, Limits limits, const Device& device,
             const Costs& costs);

Plan cheapest(const Priced& plans);

}  // namespace jaxgpu::gemm
