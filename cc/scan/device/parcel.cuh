// A parcel is what each block hands to the blocks in its reach, once a step.
//
// A team is divided into runs of `kReach` blocks. A block's inbox has a chunk for each block of its
// run. Either a block writes its own chunk there and all the others get a copy, or the parcel is
// scattered: then each block gets a different chunk, piece by piece, straight from the sender's
// registers.
//
// Two slots are enough. To send in step s + 2, a block needs step s + 1's chunk from every block in
// its reach, and each sent that only after all its threads had read step s. If another exchange of
// the step has the same effect, `kSlotBytes` is zero and there is one slot.
#pragma once

#include "common/device/memory.cuh"
#include "scan/device/team.cuh"

namespace jaxgpu::scan {

// Sizes and places count bytes. `kPosts` is the parcel's place among a team's posts in L2.
template <class Team, int kReach_, int kChunkBytes_, int kInbox, int kSlotBytes, bool kIsScattered_,
          int kPosts_>
struct Parcel {
  static constexpr int kReach = kReach_, kChunkBytes = kChunkBytes_, kPosts = kPosts_;
  static constexpr bool kIsScattered = kIsScattered_;
  // How many chunks arrive by the link.
  static constexpr int kSenders = kIsScattered ? kReach : kReach - 1;
  static_assert(kChunkBytes % 16 == 0 && Team::kBlocks % kReach == 0);

  __device__ static int me() { return Team::rank() % kReach; }
  __device__ static int first_rank() { return Team::rank() - me(); }
  // The n-th block that this one trades with, counting from the next. In a scattered parcel, the
  // last partner is this block itself.
  __device__ static int partner(int n) { return uint32_t(me() + 1 + n) % kReach; }

  __device__ static int slot(int step) { return (step & 1) * kSlotBytes; }
  __device__ static int inbox(int step) { return kInbox + slot(step); }
  __device__ static int chunk(int step, int sender) { return inbox(step) + sender * kChunkBytes; }
  __device__ static int own(int step) { return chunk(step, me()); }
};

// The compiler would recompute a thread's offsets in every step rather than hold them, and that
// arithmetic would delay the next exchange. So they are pinned in registers, unless the loop has
// too many of them.
template <bool kPin>
__device__ __forceinline__ int pinned(int place) {
  return kPin ? keep_in_register(place) : place;
}

}  // namespace jaxgpu::scan
