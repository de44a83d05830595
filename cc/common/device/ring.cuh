// A ring of stages in shared memory, which producers fill and consumers empty.
#pragma once

#include "common/device/sm90.cuh"

namespace jaxgpu::sm90 {

// One producer's or consumer's position in the ring. Each stage has two barriers, which lie after
// the last stage.
class Ring {
 public:
  __device__ Ring(uint32_t start, int stage_bytes, int stages)
      : start_(start),
        barriers_(start + stages * stage_bytes),
        stage_bytes_(stage_bytes),
        stages_(stages) {}

  __device__ void set_up(int producers, int consumers) const {
    for (int i = 0; i < stages_; ++i) {
      mbarrier_init(barriers_ + 16 * i, producers);
      mbarrier_init(barriers_ + 16 * i + 8, consumers);
    }
    mbarrier_init_fence();
  }

  __device__ uint32_t barriers() const { return barriers_; }
  __device__ uint32_t stage() const { return start_ + index_ * stage_bytes_; }
  __device__ uint32_t full() const { return barriers_ + 16 * index_; }
  __device__ uint32_t empty() const { return full() + 8; }

  __device__ void wait_until_full() const { mbarrier_wait(full(), lap_); }
  __device__ void wait_until_empty() const { mbarrier_wait(empty(), lap_ ^ 1); }

  __device__ void advance() {
    if (++index_ < stages_) return;
    index_ = 0;
    lap_ ^= 1;
  }

 private:
  uint32_t start_, barriers_;
  int stage_bytes_, stages_, index_ = 0, lap_ = 0;
};

}  // namespace jaxgpu::sm90
