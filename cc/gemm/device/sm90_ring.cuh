// What the Hopper product's producer and consumers share: sizes, and the ring of stages.
#pragma once

#include "common/device/ring.cuh"
#include "common/device/tma.cuh"
#include "gemm/device/results.cuh"
#include "gemm/device/tiling.h"

namespace jaxgpu::gemm {

// kRun is the number of steps after which a product in two pieces takes its main sum off the tensor
// core.
template <class F_, int kTile, Source kA, bool kBKMajor_, int kRun_ = kSteps>
struct Variant {
  using F = F_;
  using T = typename F::T;
  static constexpr bool kGathers = kA == Source::kGathered;
  static constexpr bool kAKMajor = kA != Source::kLineMajor, kBKMajor = kBKMajor_;
  static constexpr int kRun = kRun_;
  static constexpr int kRows = kTiles[kTile].rows, kColumns = kTiles[kTile].columns;
  static constexpr int kGroups = kTiles[kTile].groups();
  static constexpr int kThreads = (1 + kGroups) * kGroupThreads;
  static constexpr int kStageDepth = kBlockBytes / sizeof(T);

  // Registers per thread. Where the sums leave room, a producer that gathers keeps an equal share.
  static constexpr int kSums = kColumns / 2 * (F::kTwoPieces ? 3 : 1);
  static constexpr bool kMovesRegisters = kGroups > 1 && !(kGathers && kSums <= 96);
  static constexpr int kProducerRegisters = kGathers ? 56 : kGroups == 2 ? 40 : 32;
  static constexpr int kConsumerRegisters = kGathers ? 224 : kGroups == 2 ? 232 : 160;

  // A stage is A's planes, then B's.
  static constexpr int kAPlaneBytes = kRows * kBlockBytes, kBPlaneBytes = kColumns * kBlockBytes;
  static constexpr int kBStart = F::kPlanes * kAPlaneBytes;
  static constexpr int kStageBytes = kTiles[kTile].stage_bytes(F::kPlanes);
  static constexpr int kOutputBytes = kTiles[kTile].output_bytes();
  static_assert(kAPlaneBytes % 2048 == 0 && kBPlaneBytes % 2048 == 0, "halves start on a swizzle");
};

// A stage's `full` barrier counts the bytes that land in it by TMA, and the threads that gather.
// Its `empty` barrier counts the consumer warps of the whole cluster, since either producer may
// write it.
template <class V>
class Ring : public sm90::Ring {
 public:
  __device__ Ring(uint32_t shared, const Schedule& schedule)
      : sm90::Ring(shared + V::kOutputBytes, V::kStageBytes, schedule.stages) {}

  __device__ void set_up(int cluster) const {
    sm90::Ring::set_up(V::kGathers ? 1 + kGroupThreads : 1, 4 * V::kGroups * cluster);
  }

  __device__ uint32_t end() const { return barriers() + kBarrierBytes; }
};

// Calls visit(corner) for each of this block's tiles. One may lie wholly below the last row.
template <class V, class Visit>
__device__ void for_each_tile(const WgmmaArgs& args, Visit visit) {
  const uint32_t cluster = args.schedule.cluster, clusters = gridDim.x / cluster;
  for (uint32_t index = blockIdx.x / cluster; index < args.order.count; index += clusters) {
    Corner corner = args.order[index];
    corner.row += blockIdx.x % cluster * V::kRows;
    visit(corner);
  }
}

}  // namespace jaxgpu::gemm
