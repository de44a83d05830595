// Sigmoid and tanh in float32, at two levels of accuracy.
#pragma once

#include "common/device/prelude.h"

namespace jaxgpu {

// For results that are about to be rounded to 11 bits or fewer.
struct FastMath {
  // Not (1 + tanh(x / 2)) / 2, which saves an instruction but loses all relative accuracy in a
  // nearly closed gate.
  __device__ static float sigmoid(float x) {
    constexpr float kLog2E = 1.4426950408889634f;
    float power, result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(-kLog2E * x));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1.f + power));
    return result;
  }

  __device__ static float tanh(float x) {
    float result;
    asm("tanh.approx.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
  }
};

// Within a few units in the last place, of the result or of x. FastMath's sigmoid is already that
// accurate.
struct ExactMath : FastMath {
  __device__ static float tanh(float x) { return tanhf(x); }
};

}  // namespace jaxgpu
