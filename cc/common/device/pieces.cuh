// float32 as the sum of two narrow pieces, which tensor cores can multiply exactly:
//
//   x = high + low / 2^11,   a b ~ a.high b.high + (a.high b.low + a.low b.high) / 2^11
//
// The factor keeps `low` clear of the narrow type's subnormals. An operand is off by at most 2^-23
// of itself (2^-22 in float16's last binade), and the product left out is at most 2^-22 of a b.
#pragma once

#include "common/device/mma.cuh"
#include "common/device/packed.cuh"

namespace jaxgpu {

inline constexpr float kLowFactor = 2048.f;

// T is float16, or float for TF32. A value that T cannot hold, inf included, leaves inf or NaN.
template <class T, int N>
struct Pieces {
  Packed<T, N> high, low;

  template <class Element>
  __device__ explicit Pieces(Element x)
      : high(round_as_mma(Packed<T, N>::from(x))),
        low(round_as_mma(
            Packed<T, N>::from([&](int i) { return (x(i) - high[i]) * kLowFactor; }))) {}
};

__device__ __forceinline__ float join_sums(float main, float cross) {
  return fmaf(cross, 1 / kLowFactor, main);
}

// The three TF32 products, for operands that are cut into pieces as they are multiplied. `b` holds
// two of mma's B fragments, and `which` picks one. A tensor core reads just the high piece of a raw
// `a`, so only the low piece costs work.
__device__ __forceinline__ void tf32x3_mma(float (&main)[4], float (&a_low_sums)[4],
                                           float (&b_low_sums)[4], const Packed<float, 4>& a,
                                           const Packed<float, 4>& b, int which) {
  const auto a_low =
      Packed<float, 4>::from([&](int i) { return a[i] - __uint_as_float(a.words[i] & kTf32Bits); });
  const auto b_high = round_as_mma(b);
  const auto b_low = Packed<float, 4>::from([&](int i) { return b[i] - b_high[i]; });
  mma<float>(b_low_sums, a.words, b_low.words[2 * which], b_low.words[2 * which + 1]);
  mma<float>(main, a.words, b_high.words[2 * which], b_high.words[2 * which + 1]);
  mma<float>(a_low_sums, a_low.words, b_high.words[2 * which], b_high.words[2 * which + 1]);
}

// An inf has a NaN for its low piece, so there the main product alone is IEEE's result.
__device__ __forceinline__ float join_tf32x3_mma(float main, float cross) {
  return isfinite(main) ? main + cross : main;
}

// The least and greatest exponents among some values, zeros aside, as float32 stores them.
// `{}` is the empty range.
class ExponentRange {
 public:
  __device__ static ExponentRange of(float x) {
    const uint32_t exponent = __float_as_uint(x) >> 23 & 0xff;
    ExponentRange range;
    range.word_ = x == 0 ? 0 : exponent | (0xff - exponent) << 16;
    return range;
  }

  __device__ void include(ExponentRange other) { word_ = __vmaxu2(word_, other.word_); }
  __device__ ExponentRange of_lane(int mask) const {
    return bit_cast<ExponentRange>(__shfl_xor_sync(~0u, word_, mask));
  }
  // Atomically includes this range in one that memory holds as two words: `first` has the greatest
  // exponent, and `second` the least.
  __device__ void include_atomically_in(ExponentRange& first, ExponentRange& second) const {
    atomicMax(&first.word_, word_ & 0xffff);
    atomicMax(&second.word_, word_ & 0xffff0000);
  }

  __device__ bool empty() const { return word_ == 0; }
  __device__ int greatest() const { return word_ & 0xff; }
  __device__ int least() const { return 0xff - (word_ >> 16); }

 private:
  uint32_t word_;  // The least is inverted, so that one maximum of halves updates both.
};

// What a product must know of one row of A or column of B.
//
// For float16 pieces the line is divided by root^2, a power of four that brings its largest value
// into [2^13, 2^15). Holding the root lets two lines' scales multiply without leaving float32.
class LineScale {
 public:
  __device__ LineScale(ExponentRange range, bool scaled) {
    const int root = scaled ? (max(range.greatest(), 1) - kBias - 13) >> 1 : 0;
    const bool wide = range.least() == 0 || range.least() - kBias - 2 * root < -14;
    const bool huge = range.greatest() >= kBias + 48;
    const bool vast = range.greatest() - range.least() > 40 && range.greatest() < kBias + 23;
    word_ = (root + kBias) << 23 | (scaled && wide ? kWide : 0) | (huge ? kHuge : 0) |
            (vast ? kVast : 0) | (range.greatest() == 0xff ? kInfinite : 0) |
            (range.empty() ? kZero : 0);
  }

  __device__ float root() const { return __uint_as_float(word_ & kExponent); }
  __device__ float inverse_root() const {
    return __uint_as_float((2 * kBias << 23) - (word_ & kExponent));
  }

  // Some value falls among float16's subnormals, and so is off by up to 2^-36 after scaling.
  __device__ bool wide() const { return word_ & kWide; }
  // The line's values span more than 2^40. They are under 2^23, so a sum stays finite even if they
  // and those of another such line are each multiplied by 2^24.
  __device__ bool vast() const { return word_ & kVast; }
  // There is an inf or a NaN.
  __device__ bool infinite() const { return word_ & kInfinite; }
  // There is an inf, a NaN, or a value so large that a piece or a partial sum may overflow.
  __device__ bool huge() const { return word_ & kHuge; }
  // Every value is zero, so a finite result is exact.
  __device__ bool zero() const { return word_ & kZero; }

 private:
  static constexpr int kBias = 127;
  static constexpr uint32_t kExponent = 0xffu << 23, kWide = 1, kHuge = 2, kZero = 4, kVast = 8,
                            kInfinite = 16;
  uint32_t word_;
};

}  // namespace jaxgpu
