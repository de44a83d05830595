// Division by a number that the host knows, as a multiplication and a shift.
#pragma once

#include "common/device/prelude.h"

namespace jaxgpu {

// The divisor and the dividend must be below 2^31. `{}` divides by one, and so does a divisor of
// zero.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int64_t value) : value_(value > 0 ? value : 1) {
    while (int64_t{1} << shift_ < value_) ++shift_;
    multiplier_ = (((int64_t{1} << shift_) - value_) << 32) / value_ + 1;
  }

  struct Result {
    int quotient, remainder;
  };

  Result divide(int n) const {
    const uint32_t high = uint64_t{multiplier_} * uint32_t(n) >> 32;
    const int quotient = (high + n) >> shift_;
    return {quotient, n - quotient * value_};
  }

 private:
  int value_ = 1, shift_ = 0;
  uint32_t multiplier_ = 0;
};

}  // namespace jaxgpu
