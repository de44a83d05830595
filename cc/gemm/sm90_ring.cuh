// What the Hopper product's producer and consumers share: sizes, arguments, and the ring of stages.
#pragma once

#include "common/ring.cuh"
#include "common/tma.cuh"
#include "gemm/results.cuh"
#include "gemm/tiling.h"

namespace jaxgpu::gemm {

inline constexpr int kGroupThreads = 4 * kWarpSize;
inline constexpr int kSteps = kBlockBytes / 32;  // Instructions along k in a stage.

// The bias from truncating a run does not depend on K, while FMA's error shrinks with it. So a
// short sum takes shorter runs, to stay ahead of FMA on same-sign data.
inline bool takes_short_runs(const Product& p) { return p.k() < 1024; }

// Where A comes from. If the copy engine gathers it, that counts as k-major.
enum class Source { kKMajor, kLineMajor, kGathered };

// kRun is the number of steps after which a split product takes its main sum off the tensor core.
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

  // Registers a thread. Where the sums leave room, a producer that gathers keeps an equal share.
  static constexpr int kSums = kColumns / 2 * (F::kSplit ? 3 : 1);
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

struct WgmmaArgs {
  CUtensorMap a, b, c;
  bool has_c_map;  // Not if C's rows are unaligned.
  Product product;
  Schedule schedule;
  TileOrder order;  // Of whole clusters' tiles.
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
