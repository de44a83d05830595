// The arrays that a generated cell reads and writes. Each is [steps, groups, rows, width], and may
// lack any of the first three axes.
#pragma once

#include "common/device/prelude.h"

namespace jaxgpu::scan {

template <class T_, int64_t kWidth_, bool kHasSteps_, bool kHasGroups_, bool kHasRows_>
struct Array {
  using T = T_;
  static constexpr int64_t kWidth = kWidth_;
  static constexpr bool kHasSteps = kHasSteps_, kHasGroups = kHasGroups_, kHasRows = kHasRows_;
};

// What all of a cell's arrays share. `Index` is wide enough for the offset of any value in them.
template <int kGroups_, int kRows_, bool kReverse, class Index_>
struct Arrays {
  using Index = Index_;
  static constexpr int kGroups = kGroups_, kRows = kRows_;

  template <class A>
  static constexpr int64_t kStepSize =
      A::kWidth * (A::kHasGroups ? kGroups : 1) * (A::kHasRows ? kRows : 1);

  // The distance from a value to the same value in the next step.
  template <class A>
  static constexpr int64_t kAdvance = !A::kHasSteps ? 0
                                      : kReverse    ? -kStepSize<A>
                                                    : kStepSize<A>;

  template <class A>
  __device__ static auto* at(void* buffer, int steps, int step, int group, int row, Index place) {
    const Index time = !A::kHasSteps ? 0 : kReverse ? steps - 1 - step : step;
    const Index line =
        (A::kHasGroups ? group : 0) * Index{A::kHasRows ? kRows : 1} + (A::kHasRows ? row : 0);
    return static_cast<typename A::T*>(buffer) +
           (time * Index{kStepSize<A>} + (line * Index{A::kWidth} + place));
  }
};

}  // namespace jaxgpu::scan
