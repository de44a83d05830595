// A ring of stages in shared memory, which threads fill by cp.async. The whole block meets at a
// barrier for each stage.
//
// On Turing a warp waits for its copies as it makes them, so the ring has a single slot.
#pragma once

#include "common/device/copies.cuh"
#include "gemm/device/tiling.h"

namespace jaxgpu::gemm {

__device__ __forceinline__ void meet_at_ring() { meet<1>(blockDim.x); }

// For warps that copy nothing, in place of `CopyRing::run`.
template <class Use>
__device__ void follow_ring(int stages, int slots, Use use) {
  for (int stage = 0, slot = 0; stage < stages; ++stage, slot = slot + 1 == slots ? 0 : slot + 1) {
    meet_at_ring();
    if constexpr (!kInstructions.has_async_copies()) meet_at_ring();
    use(stage, slot);
  }
}

template <class Fetch>
class CopyRing {
 public:
  // The ring calls fetch(stage, slot) ahead of each stage's use, and starts the first ones here.
  __device__ CopyRing(int stages, int slots, Fetch fetch)
      : stages_(stages), slots_(slots), fetch_(fetch) {
    for (int stage = 0; stage < slots - 1; ++stage) start(stage, stage);
  }

  // Collective. Calls use(stage, slot) for each stage, once its copies have landed.
  template <class Use>
  __device__ void run(Use use) const {
    for (int stage = 0, slot = 0, spare = slots_ - 1; stage < stages_; ++stage) {
      wait_for_copies<kMaxStages - 2>(slots_ - 2);
      meet_at_ring();  // This stage has landed, and everyone has finished with the last.
      start(stage + slots_ - 1, spare);
      if constexpr (!kInstructions.has_async_copies()) meet_at_ring();
      use(stage, slot);
      spare = slot;
      slot = slot + 1 == slots_ ? 0 : slot + 1;
    }
  }

 private:
  __device__ void start(int stage, int slot) const {
    if (stage < stages_) fetch_(stage, slot);
    commit_copies();
  }

  int stages_, slots_;
  Fetch fetch_;
};

}  // namespace jaxgpu::gemm
