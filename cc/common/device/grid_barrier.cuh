// A barrier for all the blocks of a cooperative launch.
//
// CUDA lends such a launch a counter, and passes its address in two environment registers. CUDA's
// cooperative groups use the same counter, but their header takes over a second to compile. The
// arrivals of a round add up to 2^31, so the counter's top bit flips when the last block arrives,
// and its other bits are then as they were.
#pragma once

#include "common/device/prelude.h"

namespace jaxgpu {

class GridBarrier {
 public:
  // Every thread of the block calls both functions, and follows each `arrive` by one `wait`.

  __device__ void arrive() {
    __syncthreads();
    if (threadIdx.x != 0) return;
    const uint32_t share = blockIdx.x == 0 ? kTopBit - (gridDim.x - 1) : 1;
    asm volatile("atom.add.release.gpu.u32 %0, [%1], %2;"
                 : "=r"(on_arrival_)
                 : "l"(counter()), "r"(share)
                 : "memory");
  }

  __device__ void wait() const {
    while (threadIdx.x == 0 && !((count() ^ on_arrival_) & kTopBit)) continue;
    __syncthreads();
  }

 private:
  static constexpr uint32_t kTopBit = 1u << 31;

  // The counter is the second word of the memory that CUDA lends.
  __device__ static uint32_t* counter() {
    uint32_t high, low;
    asm("mov.u32 %0, %%envreg1; mov.u32 %1, %%envreg2;" : "=r"(high), "=r"(low));
    return reinterpret_cast<uint32_t*>(uint64_t{high} << 32 | low) + 1;
  }

  __device__ static uint32_t count() {
    uint32_t value;
    asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(value) : "l"(counter()) : "memory");
    return value;
  }

  uint32_t on_arrival_ = 0;
};

}  // namespace jaxgpu
