// Warp-level tensor-core products with float32 sums.
#pragma once

#include "common/device/integer.h"
#include "common/device/packed.cuh"

namespace jaxgpu {

// An mma deals its operands out to eight groups of four lanes.
__device__ __forceinline__ int lane_group() { return threadIdx.x % kWarpSize / 4; }
__device__ __forceinline__ int lane_in_group() { return threadIdx.x % 4; }

// The bits of a float32 that tensor cores read. They drop the rest, which would bias every product.
inline constexpr uint32_t kTf32Bits = 0xffffe000;

// Rounds those bits to nearest, and from a tie to even, so that every GPU gives the same. Ampere's
// own instruction takes a tie away from zero, and Turing has none. The other bits may be anything.
__device__ __forceinline__ uint32_t round_tf32_bits(uint32_t word) {
  const float x = __uint_as_float(word);
  if constexpr (kInstructions.has_tf32_rounding()) {
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(word) : "f"(x));
  } else {
    // It adds half a unit, unless the low 14 bits show a tie above an even value. In C++ this
    // takes twice as many instructions.
    asm("{ .reg .b32 low; .reg .f32 size; .reg .pred p;"
        "  lop3.b32 low, %0, 0x1000, 0x3fff, 0x28;"  // (a ^ b) & c
        "  setp.ne.b32 p, low, 0;"
        "  abs.f32 size, %1;"
        "  setp.lt.and.f32 p, size, 0f7f800000, p;"
        "  @p add.u32 %0, %0, 0x1000; }"
        : "+r"(word)
        : "f"(x));
  }
  return word;
}

// Rounds float32 to TF32, for values that only tensor cores will read. The unused bits may be
// anything, so a second rounding would spoil the values.
template <class T, int N>
__device__ __forceinline__ Packed<T, N> round_for_mma(Packed<T, N> packed) {
  if constexpr (std::is_same_v<T, float>) {
#pragma unroll
    for (uint32_t& word : packed.words) word = round_tf32_bits(word);
  }
  return packed;
}

// Rounds to exactly the values that tensor cores multiply, with the unused bits zero.
template <class T, int N>
__device__ __forceinline__ Packed<T, N> round_as_mma(Packed<T, N> packed) {
  packed = round_for_mma(packed);
  if constexpr (std::is_same_v<T, float> && !kInstructions.has_tf32_rounding()) {
#pragma unroll
    for (uint32_t& word : packed.words) word &= kTf32Bits;
  }
  return packed;
}

// d[16 x 8] += a[16 x k] b[k x 8], where k spans 32 bytes. float32 operands multiply as TF32.
template <class T>
__device__ __forceinline__ void mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0,
                                    uint32_t b1) {
#define JAXGPU_MMA(shape, type)                                    \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type      \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])             \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, float16> && !kInstructions.has_long_mma()) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, "
          "{%0,%1,%2,%3};"
          : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
          : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half == 0 ? b0 : b1));
    }
  } else if constexpr (std::is_same_v<T, float16>) {
    JAXGPU_MMA("m16n8k16", "f16");
  } else if constexpr (std::is_same_v<T, bfloat16>) {
    JAXGPU_MMA("m16n8k16", "bf16");
  } else {
    JAXGPU_MMA("m16n8k8", "tf32");
  }
#undef JAXGPU_MMA
}

}  // namespace jaxgpu
