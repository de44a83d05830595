// How one kind of warp in a block tells the other that data is ready, or has been read. Every
// thread of one side signals, and every thread of the other awaits, once in each phase.
//
// With mbarriers, a signal does not wait. GPUs before Hopper could only spin on an mbarrier, so on
// them both sides meet at a named barrier. That costs little, because the two sides take strict
// turns, and the one that awaits has mostly arrived already. It does rule out several tiles in
// flight.
#pragma once

#include "common/device/sm90.cuh"

namespace jaxgpu::rnn {

class Handover {
 public:
  // `threads` counts both sides.
  __device__ Handover(uint32_t mbarrier, int threads) : mbarrier_(mbarrier), threads_(threads) {}

  // One thread calls this, before a barrier for the whole block.
  __device__ void set_up(int signalling_threads) const {
    if constexpr (kUsesMbarriers) sm90::mbarrier_init(mbarrier_, signalling_threads);
  }

  __device__ void signal() const {
    if constexpr (kUsesMbarriers) {
      sm90::mbarrier_arrive(mbarrier_);
    } else {
      meet<kBarrier>(threads_);
    }
  }

  __device__ void await(int parity) const {
    if constexpr (kUsesMbarriers) {
      sm90::mbarrier_wait(mbarrier_, parity);
    } else {
      meet<kBarrier>(threads_);
    }
  }

 private:
  static constexpr bool kUsesMbarriers = kInstructions.has_clusters();
  static constexpr int kBarrier = 2;  // The wide kernel's multipliers use named barrier 1.

  uint32_t mbarrier_;
  int threads_;
};

}  // namespace jaxgpu::rnn
