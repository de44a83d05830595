// The two 16-bit floats. With these types, kernels need none of CUDA's headers, which may not be
// installed.
#pragma once

#include "common/device/instructions.h"

namespace jaxgpu {

// `pair` rounds two values to nearest, and holds the first in the low half of a word.

struct float16 {
  uint16_t bits;

  float16() = default;
  __device__ explicit float16(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  __device__ operator float() const {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }

  __device__ static uint32_t pair(float first, float second) {
    if constexpr (kInstructions.has_paired_rounding()) {
      uint32_t word;
      asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(first), "f"(second));
      return word;
    } else {
      return float16(first).bits | uint32_t{float16(second).bits} << 16;
    }
  }

  __device__ static float of_pair(uint32_t word, bool second) {
    float x;
    if (second) {
      asm("{ .reg .f16 a, b; mov.b32 {a, b}, %1; cvt.f32.f16 %0, b; }" : "=f"(x) : "r"(word));
    } else {
      asm("{ .reg .f16 a, b; mov.b32 {a, b}, %1; cvt.f32.f16 %0, a; }" : "=f"(x) : "r"(word));
    }
    return x;
  }

  __device__ static uint32_t multiply_pairs(uint32_t a, uint32_t b) {
    uint32_t word;
    asm("mul.f16x2 %0, %1, %2;" : "=r"(word) : "r"(a), "r"(b));
    return word;
  }
};

struct bfloat16 {
  uint16_t bits;

  bfloat16() = default;
  __device__ explicit bfloat16(float x) {
    if constexpr (kInstructions.has_paired_rounding()) {
      asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    } else {
      // Adding just under half a unit rounds to nearest. The last bit that is kept breaks a tie.
      const uint32_t word = __float_as_uint(x);
      bits = x != x ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
    }
  }
  __device__ operator float() const { return of_pair(bits, false); }

  __device__ static uint32_t pair(float first, float second) {
    if constexpr (kInstructions.has_paired_rounding()) {
      uint32_t word;
      asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(first), "f"(second));
      return word;
    } else {
      return bfloat16(first).bits | uint32_t{bfloat16(second).bits} << 16;
    }
  }

  __device__ static float of_pair(uint32_t word, bool second) {
    return __uint_as_float(second ? word & 0xffff0000u : word << 16);
  }
};

template <class T>
inline constexpr DType kDType = std::is_same_v<T, float>     ? DType::kFloat32
                                : std::is_same_v<T, float16> ? DType::kFloat16
                                                             : DType::kBFloat16;

// Loads memory that no thread of this launch writes.
template <class T>
__device__ __forceinline__ T load_constant(const T* from) {
  if constexpr (sizeof(T) != 2) {
    return __ldg(from);
  } else {
    T value;
    value.bits = __ldg(&from->bits);
    return value;
  }
}

}  // namespace jaxgpu
