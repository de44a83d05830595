// Adjacent values that are loaded in one step and read in a later one.
#pragma once

#include "common/device/memory.cuh"

namespace jaxgpu::scan {

// The values stay as they are in memory, in whole registers, until they are read. Otherwise the
// compiler packs or moves a narrow value at once, by an instruction that waits for the load.
template <class T, int N = 1>
class Fetched {
  static constexpr int kBytes = N * sizeof(T);

 public:
  __device__ void load(const T* from) {
    static_assert(N == 1);
    if constexpr (kBytes == 1) {
      asm volatile("ld.global.nc.u8 %0, [%1];" : "=r"(raw_.words[0]) : "l"(from));
    } else if constexpr (kBytes == 2) {
      asm volatile("ld.global.nc.u16 %0, [%1];" : "=r"(raw_.words[0]) : "l"(from));
    } else {
      raw_.words[0] = bit_cast<uint32_t>(load_constant(from));
    }
  }

  // The old values are kept when `condition` is false.
  __device__ void load_if(bool condition, const T* from) {
    if constexpr (kBytes == 1) {
      asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p ld.global.u8 %0, [%2]; }"
                   : "+r"(raw_.words[0])
                   : "r"(int{condition}), "l"(from));
    } else if constexpr (kBytes == 2) {
      asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p ld.global.u16 %0, [%2]; }"
                   : "+r"(raw_.words[0])
                   : "r"(int{condition}), "l"(from));
    } else {
      jaxgpu::load_if(condition, raw_, from);
    }
  }

  __device__ auto value(int i = 0) const {
    if constexpr (sizeof(T) == 1) {
      return (N == 1 ? raw_.words[0] : raw_.words[0] >> 8 * i & 0xff) != 0;
    } else if constexpr (sizeof(T) == 2) {
      return T::of_pair(raw_.words[i / 2], i % 2);
    } else {
      return bit_cast<T>(raw_.words[i]);
    }
  }

 private:
  Packed<float, (kBytes + 3) / 4> raw_;
};

}  // namespace jaxgpu::scan
