// A parcel is what each block hands to the blocks in its reach, once a step.
//
// A team falls into runs of `kReach` blocks. A block's inbox has a chunk for each block of its run.
// Either it writes its own chunk there and all the others get a copy, or the parcel is scattered:
// then each block gets a different chunk, piece by piece, straight from the sender's registers.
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
  static constexpr int kSenders = kIsScattered ? kReach : kReach - 1;  // Of those that arrive.
  static_assert(kChunkBytes % 16 == 0 && Team::kBlocks % kReach == 0);

  __device__ static int me() { return Team::rank() % kReach; }
  __device__ static int first_rank() { return Team::rank() - me(); }
  // The blocks that it trades with, from the next one on. If it scatters, it is the last itself.
  __device__ static int partner(int n) { return uint32_t(me() + 1 + n) % kReach; }

  __device__ static int slot(int step) { return (step & 1) * kSlotBytes; }
  __device__ static int inbox(int step) { return kInbox + slot(step); }
  __device__ static int chunk(int step, int sender) { return inbox(step) + sender * kChunkBytes; }
  __device__ static int own(int step) { return chunk(step, me()); }
};

// The compiler would rather work a thread's places out again in every step than hold them, and
// that arithmetic would stand between one exchange and the next. So they are pinned in registers,
// unless the loop has too many.
template <bool kPin>
__device__ __forceinline__ int pinned(int place) {
  return kPin ? keep_in_register(place) : place;
}

}  // namespace jaxgpu::scan
