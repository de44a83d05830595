// A value that is loaded in one step and read in a later one.
#pragma once

#include "common/device/packed.cuh"

namespace jaxgpu::scan {

// It stays as it is in memory, in a whole register, until it is read. Otherwise the compiler packs
// or moves a narrow value at once, by an instruction that waits for the load.
template <class T>
class Fetched {
 public:
  __device__ void load(const T* from) {
    if constexpr (sizeof(T) == 1) {
      asm volatile("ld.global.nc.u8 %0, [%1];" : "=r"(word_) : "l"(from));
    } else if constexpr (sizeof(T) == 2) {
      asm volatile("ld.global.nc.u16 %0, [%1];" : "=r"(word_) : "l"(from));
    } else {
      word_ = bit_cast<uint32_t>(load_constant(from));
    }
  }

  __device__ auto value() const {
    if constexpr (sizeof(T) == 1) {
      return word_ != 0;
    } else if constexpr (sizeof(T) == 2) {
      return T::of_pair(word_, false);
    } else {
      return bit_cast<T>(word_);
    }
  }

 private:
  uint32_t word_;
};

}  // namespace jaxgpu::scan
