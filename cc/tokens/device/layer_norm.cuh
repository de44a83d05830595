// What LayerNorm's two passes share: a row's statistics.
#pragma once

#include "tokens/device/crew.cuh"
#include "tokens/device/problem.h"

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
  __device__ Normalizer(const Crew<L>& crew, Row<T, L>& x, float share, float epsilon)
      : origin_(kHeadroom * x.first_of_row()) {
    float means[kMayOverflow ? 2 : 1] = {};  // The means of the offsets and of their magnitudes.
    const auto add_offsets = [&](const Columns<L>& columns) {
      columns.for_each([&](int i) {
        means[0] += offset(x[i]) * share;
        if constexpr (kMayOverflow) means[1] += fabsf(offset(x[i])) * share;
      });
    };
    crew.sweep(add_offsets, x);
    crew.sum(means);
    if constexpr (kMayOverflow) shrink_ = means[1] > kLargeOffset ? kShrinkLarge : 1;
    mean_ = means[0] * shrink_;

    float squares[1] = {};
    const auto add_squares = [&](const Columns<L>& columns) {
      columns.for_each([&](int i) { squares[0] += centred(x[i]) * centred(x[i]); });
    };
    crew.sweep(add_squares, x);
    crew.sum(squares);
    gain_ = rsqrtf(squares[0] * share + epsilon * unit() * unit());
  }

  __device__ float operator()(float x) const { return centred(x) * gain_; }
  __device__ float inverse_deviation() const { return gain_ * unit(); }

 private:
  static constexpr bool kMayOverflow = !std::is_same_v<T, float16>;
  static constexpr float kHeadroom = kMayOverflow ? 0.25f : 1;  // Leaves room for two subtractions.
  // Whether or not a row is shrunk, the sum of up to 2^31 squares stays in float32's normal range.
  static constexpr float kLargeOffset = 0x1p30f, kShrinkLarge = 0x1p-80f;

  __device__ float offset(float x) const { return fmaf(x, kHeadroom, -origin_); }
  __device__ float centred(float x) const { return fmaf(offset(x), shrink_, -mean_); }
  __device__ float unit() const { return kHeadroom * shrink_; }

  float origin_, shrink_ = 1, mean_, gain_;
};

}  // namespace jaxgpu::tokens
