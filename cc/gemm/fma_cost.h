// The estimated cycles of the FMA kernel with one of its tilings.
#pragma once

#include "gemm/costs.h"
#include "gemm/device/fma_tiling.h"
#include "runtime/device.h"

namespace jaxgpu::gemm {

double fma_cycles(const Product& dense, const FmaTiling& tiling, const Device& device,
                  const Costs& costs);

}  // namespace jaxgpu::gemm
