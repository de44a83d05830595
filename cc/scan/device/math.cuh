// The elementwise operations of jax.lax, on float, int32_t, uint32_t and bool. Where C++ leaves a
// result undefined, they give XLA's.
#pragma once

#include "common/device/activation.cuh"
#include "common/device/packed.cuh"

#define JAXGPU_OPERATION __device__ __forceinline__

namespace jaxgpu::scan::lax {

template <class T>
inline constexpr bool kIsFloat = std::is_same_v<T, float>;
template <class T>
inline constexpr bool kIsSigned = std::is_same_v<T, int32_t>;
template <class T>
using Wrapping = std::conditional_t<kIsSigned<T>, uint32_t, T>;

// Names end in an underscore, since C++ and its library have taken most of them.

#define JAXGPU_BINARY(name, Result, expression) \
  template <class T>                            \
  JAXGPU_OPERATION Result name(T a, T b) {      \
    return expression;                          \
  }

JAXGPU_BINARY(add_, T, Wrapping<T>(a) + Wrapping<T>(b))
JAXGPU_BINARY(sub_, T, Wrapping<T>(a) - Wrapping<T>(b))
JAXGPU_BINARY(mul_, T, Wrapping<T>(a) * Wrapping<T>(b))
JAXGPU_BINARY(max_, T, a > b || a != a ? a : b)
JAXGPU_BINARY(min_, T, a < b || a != a ? a : b)
JAXGPU_BINARY(and_, T, a& b)
JAXGPU_BINARY(or_, T, a | b)
JAXGPU_BINARY(xor_, T, a ^ b)
JAXGPU_BINARY(eq_, bool, a == b)
JAXGPU_BINARY(ne_, bool, a != b)
JAXGPU_BINARY(ge_, bool, a >= b)
JAXGPU_BINARY(gt_, bool, a > b)
JAXGPU_BINARY(le_, bool, a <= b)
JAXGPU_BINARY(lt_, bool, a < b)
JAXGPU_BINARY(shift_left_, T, uint32_t(b) < 32 ? uint32_t(a) << b : 0)
JAXGPU_BINARY(shift_right_logical_, T, uint32_t(b) < 32 ? uint32_t(a) >> b : 0)
JAXGPU_BINARY(shift_right_arithmetic_, T, int32_t(a) >> std::min(uint32_t(b), 31u))
JAXGPU_BINARY(atan2_, T, atan2f(a, b))
JAXGPU_BINARY(pow_, T, powf(a, b))
#undef JAXGPU_BINARY

// A value and what breaks a tie, for an argmax. Neither is a NaN.
struct alignas(8) Ranked {
  float value, tie;
};

JAXGPU_OPERATION Ranked complex_(float value, float tie) { return {value, tie}; }
JAXGPU_OPERATION float imag_(Ranked x) { return x.tie; }

template <>
JAXGPU_OPERATION Ranked max_(Ranked a, Ranked b) {
  const bool first = a.value > b.value | (a.value == b.value & a.tie > b.tie);
  return {first ? a.value : b.value, first ? a.tie : b.tie};
}

#define JAXGPU_UNARY(name, function) \
  JAXGPU_OPERATION float name(float x) { return function(x); }

JAXGPU_UNARY(acos_, acosf)
JAXGPU_UNARY(acosh_, acoshf)
JAXGPU_UNARY(asin_, asinf)
JAXGPU_UNARY(asinh_, asinhf)
JAXGPU_UNARY(atan_, atanf)
JAXGPU_UNARY(atanh_, atanhf)
JAXGPU_UNARY(cbrt_, cbrtf)
JAXGPU_UNARY(ceil_, ceilf)
JAXGPU_UNARY(cos_, cosf)
JAXGPU_UNARY(cosh_, coshf)
JAXGPU_UNARY(erf_, erff)
JAXGPU_UNARY(erf_inv_, erfinvf)
JAXGPU_UNARY(erfc_, erfcf)
JAXGPU_UNARY(exp2_, exp2f)
JAXGPU_UNARY(expm1_, expm1f)
JAXGPU_UNARY(floor_, floorf)
JAXGPU_UNARY(lgamma_, lgammaf)
JAXGPU_UNARY(log1p_, log1pf)
JAXGPU_UNARY(log_, logf)
JAXGPU_UNARY(logistic_, ExactMath::sigmoid)
JAXGPU_UNARY(round_to_bfloat16_, bfloat16)
JAXGPU_UNARY(round_to_float16_, float16)
JAXGPU_UNARY(rsqrt_, rsqrtf)
JAXGPU_UNARY(sin_, sinf)
JAXGPU_UNARY(sinh_, sinhf)
JAXGPU_UNARY(sqrt_, sqrtf)
JAXGPU_UNARY(tan_, tanf)
#undef JAXGPU_UNARY

// `kCoarse` picks a faster approximation, for a result that is meant to have 16 bits.
template <int kCoarse = 0>
JAXGPU_OPERATION float exp_(float x) {
  return kCoarse ? __expf(x) : expf(x);
}
template <int kCoarse = 0>
JAXGPU_OPERATION float tanh_(float x) {
  return kCoarse ? FastMath::tanh(x) : ExactMath::tanh(x);
}

template <int kTiesToEven = 0>
JAXGPU_OPERATION float round_(float x) {
  return kTiesToEven ? rintf(x) : roundf(x);
}

template <int kMantissaBits = 0>
JAXGPU_OPERATION float reduce_precision_(float x) {
  if constexpr (kMantissaBits >= 23) {
    return x;
  } else {
    constexpr uint32_t kUnit = 1u << (23 - kMantissaBits);
    const uint32_t word = __float_as_uint(x), tie = (word & kUnit) != 0;
    return x != x ? x : __uint_as_float((word + kUnit / 2 - 1 + tie) & ~(kUnit - 1));
  }
}

JAXGPU_OPERATION bool is_finite_(float x) { return isfinite(x); }

template <class T>
JAXGPU_OPERATION T neg_(T x) {
  return -Wrapping<T>(x);
}

template <class T>
JAXGPU_OPERATION T abs_(T x) {
  if constexpr (kIsFloat<T>) {
    return fabsf(x);
  } else {
    return x < T{} ? neg_(x) : x;
  }
}

template <class T>
JAXGPU_OPERATION T sign_(T x) {
  return x > T{} ? T(1) : x < T{} ? T(-1) : x;
}

template <class T>
JAXGPU_OPERATION T not_(T x) {
  return std::is_same_v<T, bool> ? !x : ~x;
}

template <class T>
JAXGPU_OPERATION T div_(T a, T b) {
  if constexpr (kIsFloat<T>) {
    float quotient;  // Within two units in the last place, and with no branch.
    asm("div.full.f32 %0, %1, %2;" : "=f"(quotient) : "f"(a), "f"(b));
    return quotient;
  } else {
    return b == 0 ? T(-1) : kIsSigned<T> && b == T(-1) ? neg_(a) : a / b;
  }
}

template <class T>
JAXGPU_OPERATION T rem_(T a, T b) {
  if constexpr (kIsFloat<T>) {
    return fmodf(a, b);
  } else {
    return b == 0 ? a : kIsSigned<T> && b == T(-1) ? 0 : a % b;
  }
}

template <class T>
JAXGPU_OPERATION T clamp_(T least, T x, T most) {
  return min_(max_(x, least), most);
}

template <class Index, class T, class... Rest>
JAXGPU_OPERATION T select_n_(Index which, T first, Rest... rest) {
  int n = 0;
  ((first = int(which) >= ++n ? rest : first), ...);
  return first;
}

// A float that is out of an integer's range saturates, and a NaN becomes zero.
template <class To, class From>
JAXGPU_OPERATION To convert_element_type_(From x) {
  if constexpr (kIsFloat<From> && kIsSigned<To>) {
    return __float2int_rz(x);
  } else if constexpr (kIsFloat<From> && std::is_same_v<To, uint32_t>) {
    return __float2uint_rz(x);
  } else {
    return static_cast<To>(x);
  }
}

template <class To, class From>
JAXGPU_OPERATION To bitcast_convert_type_(From x) {
  return bit_cast<To>(x);
}

}  // namespace jaxgpu::scan::lax

#undef JAXGPU_OPERATION
