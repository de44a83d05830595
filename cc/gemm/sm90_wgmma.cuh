// The Hopper product: persistent blocks, each with one producer and up to three consumers.
//
//   the producer    keeps a ring of stages full: one thread by TMA, or a warpgroup that gathers A;
//   a consumer      is a warpgroup, which multiplies 64 rows of each stage and stores the results.
//
// The producer runs ahead into the next tile while the consumers store this one.
#pragma once

#include "common/device.h"
#include "common/launch.cuh"
#include "common/sm90.cuh"
#include "common/tma.cuh"
#include "common/wgmma.cuh"
#include "gemm/gatherer.cuh"
#include "gemm/results.cuh"
#include "gemm/tiling.h"

namespace jaxgpu::gemm {

inline constexpr int kGroupThreads = 4 * kWarpSize;
inline constexpr int kSteps = kBlockBytes / 32;  // Instructions along k in a stage.

// The bias from truncating a run does not depend on K, while FMA's error shrinks with it. So a
// short sum takes shorter runs, to stay ahead of FMA on same-sign data.
inline bool takes_short_runs(const Product& p) { return p.k() < 1024; }

// Where A comes from.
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

  // Registers a thread. A lone consumer has enough without taking any from the producer.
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

// One party's position in the ring. A stage's `full` barrier counts the bytes that land in it by
// TMA, and the threads that gather. Its `empty` barrier counts the consumer warps of the whole
// cluster, since either producer may write it.
template <class V>
class Ring {
 public:
  __device__ Ring(uint32_t shared, const Schedule& schedule)
      : stages_(shared + V::kOutputBytes),
        barriers_(stages_ + schedule.stages * V::kStageBytes),
        size_(schedule.stages) {}

  __device__ void set_up(int cluster) const {
    for (int i = 0; i < size_; ++i) {
      sm90::mbarrier_init(barriers_ + 16 * i, V::kGathers ? 1 + kGroupThreads : 1);
      sm90::mbarrier_init(barriers_ + 16 * i + 8, 4 * V::kGroups * cluster);
    }
    sm90::mbarrier_init_fence();
  }

  __device__ uint32_t end() const { return barriers_ + kBarrierBytes; }
  __device__ uint32_t stage() const { return stages_ + index_ * V::kStageBytes; }
  __device__ uint32_t full() const { return barriers_ + 16 * index_; }
  __device__ uint32_t empty() const { return full() + 8; }

  __device__ void wait_until_full() const { sm90::mbarrier_wait(full(), lap_); }
  __device__ void wait_until_empty() const { sm90::mbarrier_wait(empty(), lap_ ^ 1); }

  __device__ void advance() {
    if (++index_ < size_) return;
    index_ = 0;
    lap_ ^= 1;
  }

 private:
  uint32_t stages_, barriers_;
  int size_, index_ = 0, lap_ = 0;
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

// A panel is loaded in halves, so that two blocks can share the work: half of the lines if it is
// k-major, and otherwise half of k.
constexpr int half_panel_rows(bool k_major, int lines) { return k_major ? lines / 2 : 32; }

// Calls copy(address, coordinates) for each box in that half.
template <bool kKMajor, int kLines, class Copy>
__device__ void for_each_box(uint32_t panel, int half, int line, int k, int plane, int matrix,
                             Copy copy) {
  const int skipped = half * half_panel_rows(kKMajor, kLines);
  panel += skipped * kBlockBytes;
  if constexpr (kKMajor) {
    copy(panel, int4{k, line + skipped, plane, matrix});
  } else {
#pragma unroll
    for (int i = 0; i < kLines; i += 64) {
      copy(panel + i * kBlockBytes, int4{line + i, k + skipped, plane, matrix});
    }
  }
}

// One thread starts the copies of a stage: all of it, or only B if A is gathered.
template <class V>
__device__ void request_stage(const WgmmaArgs& args, const Ring<V>& ring, Corner tile, int k) {
  const Product& p = args.product;
  const auto load_a = [&](uint32_t to, int4 at) { sm90::load_box(to, args.a, at, ring.full()); };
  const auto load_b = [&](uint32_t to, int4 at) { sm90::load_box(to, args.b, at, ring.full()); };
  const auto share_b = [&](uint32_t to, int4 at) {
    sm90::load_box_for_both(to, args.b, at, ring.full());
  };

  sm90::mbarrier_arrive_expecting(ring.full(), V::kStageBytes - (V::kGathers ? V::kBStart : 0));
#pragma unroll
  for (int plane = 0; plane < V::F::kPlanes; ++plane) {
    const auto b_half = [&](int half, auto copy) {
      for_each_box<V::kBKMajor, V::kColumns>(ring.stage() + V::kBStart + plane * V::kBPlaneBytes,
                                             half, tile.column, k, plane, p.b.index(tile.batch),
                                             copy);
    };
    if (args.schedule.cluster == 2) b_half(blockIdx.x % 2, share_b);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (args.schedule.cluster == 1) b_half(half, load_b);
      if constexpr (!V::kGathers) {
        for_each_box<V::kAKMajor, V::kRows>(ring.stage() + plane * V::kAPlaneBytes, half, tile.row,
                                            k, plane, p.a.index(tile.batch), load_a);
      }
    }
  }
}

// Calls visit(k) for each stage of a tile, once the ring has room for it.
template <class V, class Visit>
__device__ void for_each_free_stage(const Product& p, Ring<V>& ring, Corner tile, Visit visit) {
  const int end = tile.first_k(p) + tile.depth(p);
  for (int k = tile.first_k(p); k < end; k += V::kStageDepth, ring.advance()) {
    ring.wait_until_empty();
    visit(k);
  }
}

// For the whole of the first warpgroup.
template <class V>
__device__ void produce(const WgmmaArgs& args, Ring<V> ring, int warp) {
  const Product& p = args.product;
  if constexpr (V::kGathers) {
    constexpr int kWarpRows = V::kRows / 4;
    using WarpGatherer = Gatherer<typename V::F, kWarpRows, kBlockBytes>;
    WarpGatherer gatherer(p, ring.end() + warp * WarpGatherer::kTableBytes);
    for_each_tile<V>(args, [&](Corner tile) {
      gatherer.start(tile.batch, tile.row + warp * kWarpRows);
      for_each_free_stage(p, ring, tile, [&](int k) {
        if (threadIdx.x == 0) request_stage(args, ring, tile, k);
        __syncwarp();
        const uint32_t rows = ring.stage() + warp * kWarpRows * kBlockBytes;
        gatherer.fetch(k, [&](int plane, int row, int byte) {
          return rows + plane * V::kAPlaneBytes + sm90::swizzled(row, byte);
        });
        if (!gatherer.is_asynchronous()) return sm90::mbarrier_arrive(ring.full());
        sm80::arrive_after_copies(ring.full());
      });
    });
    sm80::wait_for_all_copies();
  } else if (threadIdx.x == 0) {
    for_each_tile<V>(args, [&](Corner tile) {
      for_each_free_stage(p, ring, tile, [&](int k) { request_stage(args, ring, tile, k); });
    });
  }
  __syncwarp();
}

template <class V>
class Consumer {
  using T = typename V::T;
  using Sums = Strip<V::kColumns>;

 public:
  // `warp` counts from the first consumer's first.
  __device__ Consumer(const WgmmaArgs& args, Ring<V> ring, uint32_t shared, int warp)
      : args_(args), ring_(ring), warp_(warp), buffer_(shared + warp * 2 * kOutputBufferBytes) {}

  __device__ void run() {
    const Product& p = args_.product;
    for_each_tile<V>(args_, [&](Corner corner) {
      Sums strip = {};
      sm90::pin(strip.sums);
      const int stages = ceil_div(corner.depth(p), V::kStageDepth);
      if constexpr (V::F::kSplit) {
        multiply_pieces(strip.sums, stages);
      } else {
        multiply(strip.sums, stages);
      }

      corner.row += 16 * warp_;
      if (corner.row >= p.m()) return;
      strip.template finish<typename V::F>(p, corner);
      with_result_type<typename V::F>(p, [&](auto out) {
        if (args_.has_c_map) return store_by_tma<decltype(out)>(strip, corner);
        strip.template store<decltype(out)>(p, corner);
      });
    });
    if (lane() == 0) sm90::wait_for_stores<0>();
  }

 private:
  __device__ static int lane() { return threadIdx.x % kWarpSize; }

  __device__ auto a(int plane, int step) const {
    const uint32_t panel = ring_.stage() + warp_ / 4 * kGroupRows * kBlockBytes;
    return sm90::Descriptor<V::kAKMajor>(panel).at(plane * V::kAPlaneBytes, step);
  }
  __device__ auto b(int plane, int step) const {
    const int panel = V::kBStart + plane * V::kBPlaneBytes;
    return sm90::Descriptor<V::kBKMajor>(ring_.stage()).at(panel, step);
  }

  __device__ void wait_for_stage() const {
    ring_.wait_until_full();
    if constexpr (V::kGathers) {
      if (!(args_.product.knob & 1))
        sm90::fence_for_copy();  // wgmma reads as the copy engine does.
    }
  }

  // Lane r tells block r.
  __device__ void release_if(bool condition, uint32_t empty) const {
    sm90::mbarrier_arrive_in_block_if(condition && lane() < args_.schedule.cluster, empty, lane());
  }

  // One stage's products stay in flight while the next one's are issued.
  __device__ void multiply(float (&sums)[Sums::kSize], int stages) {
    uint32_t previous = 0;
    for (int stage = 0; stage < stages; ++stage) {
      wait_for_stage();
      sm90::wgmma_fence();
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        sm90::wgmma<T>(sums, a(0, step), b(0, step), true);
      }
      sm90::wgmma_commit();
      sm90::wgmma_wait<1>();
      release_if(stage > 0, previous);
      previous = ring_.empty();
      ring_.advance();
    }
    sm90::wgmma_wait<0>();
    sm90::pin(sums);
    release_if(true, previous);
  }

  // Tensor cores truncate their sums, so the main product is summed there only in short runs. Each
  // is added to the total while the cross products, too small to care, keep the tensor cores busy.
  __device__ void multiply_pieces(float (&total)[Sums::kSize], int stages) {
    float part[Sums::kSize], cross[Sums::kSize] = {};
    sm90::pin(cross);

    uint32_t previous = 0;
    for (int stage = 0; stage < stages; ++stage) {
      wait_for_stage();
#pragma unroll
      for (int first = 0; first < kSteps; first += V::kRun) {
        sm90::wgmma_fence();
#pragma unroll
        for (int step = first; step < first + V::kRun; ++step) {
          sm90::wgmma<T>(part, a(0, step), b(0, step), step > first);
        }
        sm90::wgmma_commit();
#pragma unroll
        for (int step = first; step < first + V::kRun; ++step) {
          sm90::wgmma<T>(cross, a(0, step), b(1, step), true);
          sm90::wgmma<T>(cross, a(1, step), b(0, step), true);
        }
        sm90::wgmma_commit();
        sm90::wgmma_wait<1>();
        sm90::pin(part);
        if (first == 0) release_if(stage > 0, previous);
#pragma unroll
        for (int i = 0; i < Sums::kSize; ++i) total[i] += part[i];
        sm90::pin(total);
      }
      previous = ring_.empty();
      ring_.advance();
    }
    sm90::wgmma_wait<0>();
    sm90::pin(cross);
    release_if(true, previous);
#pragma unroll
    for (int i = 0; i < Sums::kSize; ++i) total[i] = join_sums(total[i], cross[i]);
  }

  // Each warp sends its own 16 rows, 128 bytes of them at a time, so warps never wait for each
  // other.
  template <class Out>
  __device__ void store_by_tma(const Sums& strip, Corner corner) {
    constexpr int kBoxColumns = kBlockBytes / sizeof(Out);
#pragma unroll
    for (int first = 0; first < V::kColumns; first += kBoxColumns) {
      if (lane() == 0) sm90::wait_for_stores<1>();
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kBoxColumns / 4; ++i) {
        const int j = i / 2, h = i % 2;
        sm90::store_shared_if(
            true, strip.template pair<Out>(first / 8 + j, h),
            buffer_ + sm90::swizzled(Sums::row(h), Sums::column(j) * sizeof(Out)));
      }
      sm90::fence_for_copy();
      __syncwarp();
      if (lane() == 0) {
        const int4 at = {corner.column + first, corner.row, corner.slab(args_.product), 0};
        sm90::store_box(args_.c, at, buffer_);
      }
      buffer_ += second_buffer_ ? -kOutputBufferBytes : kOutputBufferBytes;
      second_buffer_ = !second_buffer_;
    }
  }

  const WgmmaArgs& args_;
  Ring<V> ring_;
  int warp_;
  uint32_t buffer_;
  bool second_buffer_ = false;
};

template <class V>
__global__ void __launch_bounds__(V::kThreads, 1)
    wgmma_kernel(const __grid_constant__ WgmmaArgs args) {
  extern __shared__ __align__(1024) uint8_t swizzled_shared[];
  const uint32_t shared = sm90::shared_address(swizzled_shared);
  const Ring<V> ring(shared, args.schedule);
  const int warp = __shfl_sync(~0u, threadIdx.x / kWarpSize, 0);  // Tells ptxas that it is uniform.

  if (threadIdx.x == 0) ring.set_up(args.schedule.cluster);
  sm90::cluster_sync();
  if (warp < 4) {
    if constexpr (V::kGroups > 1) sm90::shrink_registers<V::kProducerRegisters>();
    produce(args, ring, warp);
  } else {
    if constexpr (V::kGroups > 1) sm90::grow_registers<V::kConsumerRegisters>();
    Consumer<V>(args, ring, shared, warp - 4).run();
  }
  sm90::cluster_sync();  // The other block may still be arriving on this one's barriers.
}

inline Status describe_operand(CUtensorMap* map, const Operand& operand, Mode mode,
                               int tile_lines) {
  const bool k_major = operand.k_major;
  const sm90::TensorShape shape = {
      {k_major ? operand.depth : operand.lines, k_major ? operand.lines : operand.depth,
       plane_count(mode), operand.batches},
      {operand.pitch, is_split(mode) ? operand.plane_stride : operand.batch_stride,
       operand.batch_stride},
      half_panel_rows(k_major, tile_lines)};
  return sm90::describe_tensor(map, operand.data, operand.type, mode == Mode::kTf32, shape);
}

template <class V>
Status launch_variant(const Product& p, const Schedule& schedule, const Device& device,
                      cudaStream_t stream) {
  const int64_t c_pitch = int64_t{p.n()} * size_of(p.c_type);
  const int64_t slabs = int64_t{p.batch} * p.splits.count;
  WgmmaArgs args = {{},
                    {},
                    {},
                    c_pitch % 16 == 0,
                    p,
                    schedule,
                    TileOrder(p, V::kRows * schedule.cluster, V::kColumns)};
  if (args.order.count > std::numeric_limits<int>::max()) {
    return invalid_argument("the product has ", args.order.count, " tiles; the limit is 2^31 - 1");
  }
  if (!V::kGathers) JAXGPU_TRY(describe_operand(&args.a, p.a, p.mode, V::kRows));
  JAXGPU_TRY(describe_operand(&args.b, p.b, p.mode, V::kColumns));
  if (args.has_c_map) {
    const sm90::TensorShape shape = {
        {p.n(), p.m(), slabs, 1}, {c_pitch, c_pitch * p.m(), c_pitch * p.m() * slabs}, 16};
    JAXGPU_TRY(sm90::describe_tensor(&args.c, p.c, p.c_type, false, shape));
  }

  const int64_t clusters = std::min<int64_t>(args.order.count, device.clusters[schedule.cluster]);
  const Grid grid = {
      clusters * schedule.cluster, V::kThreads,
      kTiles[schedule.tile].shared_bytes(V::F::kPlanes, schedule.stages, V::kGathers),
      schedule.cluster};
  JAXGPU_TRY(allow_shared_memory(wgmma_kernel<V>, device.shared_bytes));
  return launch(wgmma_kernel<V>, grid, stream, args);
}

// Launches the variant that has the schedule's tile.
template <class F, Source kA, bool kBKMajor, int kRun = kSteps, int kTile = 0>
Status launch_wgmma(const Product& p, const Schedule& schedule, const Device& device,
                    cudaStream_t stream) {
  if constexpr (kTile == kTileCount) {
    return invalid_argument("tile ", schedule.tile, " does not serve this mode");
  } else {
    if constexpr (kTiles[kTile].serves(F::kPlanes, kA == Source::kGathered)) {
      using V = Variant<F, kTile, kA, kBKMajor, kRun>;
      if (schedule.tile == kTile) return launch_variant<V>(p, schedule, device, stream);
    }
    return launch_wgmma<F, kA, kBKMajor, kRun, kTile + 1>(p, schedule, device, stream);
  }
}

}  // namespace jaxgpu::gemm
