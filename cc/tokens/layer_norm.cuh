// What LayerNorm's two passes share: a row's statistics, and the choice of a kernel.
#pragma once

#include "gemm/formats.cuh"
#include "tokens/problem.h"
#include "tokens/team.cuh"

namespace jaxgpu::tokens {

// Takes a row's values to zero mean and unit variance. The mean comes first, then the variance.
//
// Values are measured from the row's first. That difference is exact when the mean dwarfs the
// spread, where the mean's own rounding would be a large error, and it is zero in a constant row.
// They are also scaled by powers of two, so that no finite row overflows.
template <class T>
class Normalizer {
 public:
  // `share` is 1 / D.
  template <class L>
  __device__ Normalizer(const Team<L>& team, Row<T, L>& x, float share, float epsilon)
      : origin_(kHeadroom * x.first_of_row()) {
    float means[kMayOverflow ? 2 : 1] = {};  // Of the offsets, and of their magnitudes.
    const auto add_offsets = [&](const Columns<L>& columns) {
      columns.for_each([&](int i) {
        means[0] += offset(x[i]) * share;
        if constexpr (kMayOverflow) means[1] += fabsf(offset(x[i])) * share;
      });
    };
    team.sweep(add_offsets, x);
    team.sum(means);
    if constexpr (kMayOverflow) shrink_ = means[1] > kLargeOffset ? kShrinkLarge : 1;
    mean_ = means[0] * shrink_;

    float squares[1] = {};
    const auto add_squares = [&](const Columns<L>& columns) {
      columns.for_each([&](int i) { squares[0] += centred(x[i]) * centred(x[i]); });
    };
    team.sweep(add_squares, x);
    team.sum(squares);
    gain_ = rsqrtf(squares[0] * share + epsilon * unit() * unit());
  }

  __device__ float operator()(float x) const { return centred(x) * gain_; }
  __device__ float inverse_deviation() const { return gain_ * unit(); }

 private:
  static constexpr bool kMayOverflow = !std::is_same_v<T, float16>;
  static constexpr float kHeadroom = kMayOverflow ? 0.25f : 1;  // For two subtractions.
  // Either way, the sum of up to 2^31 squares stays within float32's normal range.
  static constexpr float kLargeOffset = 0x1p30f, kShrinkLarge = 0x1p-80f;

  __device__ float offset(float x) const { return fmaf(x, kHeadroom, -origin_); }
  __device__ float centred(float x) const { return fmaf(offset(x), shrink_, -mean_); }
  __device__ float unit() const { return kHeadroom * shrink_; }

  float origin_, shrink_ = 1, mean_, gain_;
};

// Calls visit(T{}, Parameter{}, Layout{}, team size).
template <class Visit>
Status with_variant(const LayerNorm& norm, Visit visit) {
  return gemm::with_type(norm.type, [&](auto element) {
    const auto with_layout = [&](auto layout) {
      const TeamSize size(norm.width, decltype(layout)::kValues);
      return norm.float32_parameters ? visit(element, float{}, layout, size)
                                     : visit(element, element, layout, size);
    };
    using Aligned = AlignedLayout<decltype(element)>;
    const bool is_aligned = norm.width % Aligned::kVector == 0;
    const bool fits = norm.width <= kMostTeamThreads * Aligned::kValues;
    return is_aligned && fits ? with_layout(Aligned{}) : with_layout(GeneralLayout{});
  });
}

}  // namespace jaxgpu::tokens
