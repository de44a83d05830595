// After a product in float16 pieces: replaces the results whose row and column are both vast.
//
// Most of those results are too small to trust, as in the square of a Gaussian kernel. They lack
// range and not precision, so three TF32 products serve, in a third of the time of FMA. Whether a
// result is replaced depends only on its own two lines. The pieces are cut on the way to shared
// memory, and need no workspace.
#pragma once

#include "common/device/shared.cuh"
#include "common/device/tma.cuh"
#include "common/device/wgmma.cuh"
#include "gemm/device/results.cuh"

namespace jaxgpu::gemm {

// Values are multiplied by this, which lifts the last bit of the least subnormal into the normal
// range. A vast line has room for that.
inline constexpr float kLift = 1 << 24;

// One operand's part of a stage: a high and a low plane, with 32 values of k for each line.
// `kByChunks` says that it is k-major, and that its lines are aligned to 16 bytes.
template <int kLines, int kThreads, bool kKMajor, bool kByChunks>
class VastPanel {
  static constexpr int kChunks = kBlockBytes / 16, kOwn = kLines * kChunks / kThreads;

 public:
  static constexpr int kPlaneBytes = kLines * kBlockBytes;

  __device__ VastPanel(const Operand& operand, int batch, int first_line, int first_k)
      : operand_(operand),
        lines_left_(operand.lines - first_line - line(0)),
        depth_left_(operand.depth - first_k - k(0)),
        source_(operand.matrix(batch) + offset(first_line + line(0), first_k + k(0))) {}

  __device__ void fetch() {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const int further_line = kKMajor ? i * kThreads / kChunks : 0;
      const int further_k = kKMajor ? 0 : 4 * i * kThreads / kLines;
      const int left = further_line < lines_left_ ? depth_left_ - further_k : 0;
      const std::byte* from = source_ + offset(further_line, further_k);
      chunks_[i] = {};
      if constexpr (kByChunks) {
        load_if(left > 0, chunks_[i], from);
      } else {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          auto& word = reinterpret_cast<Packed<float, 1>&>(chunks_[i].words[j]);
          load_if(j < left, word, from + offset(0, j));
        }
      }
    }
    source_ += offset(0, kVastDepth);
    depth_left_ -= kVastDepth;
  }

  __device__ void store(uint32_t panel) const {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const auto whole = Packed<float, 4>::from([&](int j) { return chunks_[i][j] * kLift; });
      const auto high = round_as_mma(whole);
      const auto low = Packed<float, 4>::from([&](int j) { return whole[j] - high[j]; });
      const uint32_t to = panel + sm90::swizzled(line(i), 4 * k(i));
      store_shared_if(true, high, to);
      store_shared_if(true, round_for_mma(low), to + kPlaneBytes);
    }
  }

 private:
  // The line and the k of a thread's i-th chunk of four values.
  __device__ static int line(int i) {
    return kKMajor ? (i * kThreads + threadIdx.x) / kChunks : threadIdx.x % kLines;
  }
  __device__ static int k(int i) {
    return 4 * (kKMajor ? threadIdx.x % kChunks : (i * kThreads + threadIdx.x) / kLines);
  }

  __device__ int64_t offset(int64_t line, int64_t k) const {
    return kKMajor ? line * operand_.pitch + 4 * k : k * operand_.pitch + 4 * line;
  }

  const Operand& operand_;
  int lines_left_, depth_left_;
  const std::byte* source_;
  Packed<float, 4> chunks_[kOwn];
};

// The whole warp must call this.
__device__ bool has_vast_line(const Operand& packed, int batch, int first, int count) {
  bool found = false;
#pragma unroll 4
  for (int i = threadIdx.x % kWarpSize; i < count; i += kWarpSize) {
    found |= packed.scales(batch)[min(first + i, packed.lines - 1)].vast();
  }
  return __any_sync(~0u, found);
}

// Two warpgroups take turns, so that one cuts pieces while the other has the tensor cores. They
// meet once a stage: the first at the end of its turn, and the second when it has started its
// products. The second fills its share a stage further ahead, so the ring needs three stages.
template <int kGroups, int kColumns, bool kAKMajor, bool kBKMajor, bool kAligned>
__device__ void multiply_vast(const Product& p, Corner tile, uint32_t shared, int warp,
                              Strip<kColumns>& total) {
  VastPanel<kGroups * kGroupRows, kGroups * kGroupThreads, kAKMajor, kAKMajor && kAligned> a(
      p.a, tile.batch, tile.row, tile.first_k(p));
  VastPanel<kColumns, kGroups * kGroupThreads, kBKMajor, kBKMajor && kAligned> b(
      p.b, tile.batch, tile.column, tile.first_k(p));
  constexpr int kBStart = 2 * a.kPlaneBytes, kStageBytes = kBStart + 2 * b.kPlaneBytes;
  const int stages = ceil_div(tile.depth(p), kVastDepth), group = warp / 4;
  const auto address = [&](int stage) { return shared + stage % kVastStages * kStageBytes; };
  const auto wait_for_all = [] { meet<1>(kGroups * kGroupThreads); };

  // The branches also keep the compiler from making the products or the fence wait for any load.
  const auto fill = [&](int stage) {
    if (stage < stages) {
      a.store(address(stage));
      b.store(address(stage) + kBStart);
      sm90::fence_for_copy();
    }
    if (stage + 1 < stages) a.fetch(), b.fetch();
  };

  a.fetch(), b.fetch();
  wait_for_all();  // Everyone has finished the previous tile.
#pragma unroll 1
  for (int stage = 0; stage <= group; ++stage) fill(stage);
  wait_for_all();

  float part[kColumns / 2] = {};
#pragma unroll 1
  for (int stage = 0; stage < stages; ++stage) {
    const uint32_t start = address(stage);
    const sm90::Descriptor<true> rows(start + group * kGroupRows * kBlockBytes);
    const sm90::Descriptor<true> columns(start + kBStart);

    // Tensor cores truncate their sums, so the small products come first.
    sm90::pin(part);
    sm90::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      sm90::wgmma<float>(part, rows.at(0, step), columns.at(b.kPlaneBytes, step), step > 0);
      sm90::wgmma<float>(part, rows.at(a.kPlaneBytes, step), columns.at(0, step), true);
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      sm90::wgmma<float>(part, rows.at(0, step), columns.at(0, step), true);
    }
    sm90::wgmma_commit();

    if (group == 1) wait_for_all();
    fill(stage + 1 + group);
    sm90::wgmma_wait<0>();
    sm90::pin(part);
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) total.sums[i] += part[i];
    sm90::pin(total.sums);
    if (group == 0) wait_for_all();
  }
}

// `p` has the dense operands. `kAligned` says that K is a multiple of four.
template <int kGroups, int kColumns, bool kAKMajor, bool kBKMajor, bool kAligned>
__global__ void __launch_bounds__(kGroups* kGroupThreads, 1)
    vast_kernel(const __grid_constant__ Product p, const __grid_constant__ Operand packed_a,
                const __grid_constant__ Operand packed_b, const TileOrder order) {
  extern __shared__ __align__(1024) uint8_t swizzled_shared[];
  const int warp = __shfl_sync(~0u, threadIdx.x / kWarpSize, 0);  // Tells ptxas that it is uniform.
  const auto has_work = [&](Corner tile) {
    return has_vast_line(packed_a, tile.batch, tile.row, kGroups * kGroupRows) &&
           has_vast_line(packed_b, tile.batch, tile.column, kColumns);
  };

  // Most products have nothing to do here, so the warps first look at the block's tiles together.
  bool found = false;
  for (int64_t i = blockIdx.x + warp * gridDim.x; i < order.count; i += 4 * kGroups * gridDim.x) {
    found |= has_work(order[i]);
  }
  if (!__syncthreads_or(found)) return;

  for (int64_t index = blockIdx.x; index < order.count; index += gridDim.x) {
    Corner tile = order[index];
    if (!has_work(tile)) continue;
    Strip<kColumns> strip = {};
    multiply_vast<kGroups, kColumns, kAKMajor, kBKMajor, kAligned>(
        p, tile, shared_address(swizzled_shared), warp, strip);

    const float factor = p.ready.holds(p.b.index(tile.batch)) ? 1 / kLift / kLift : NAN;
    float* c = static_cast<float*>(p.c) + int64_t{tile.c_matrix(p)} * p.m() * p.n();
    const auto is_vast = [&](const Operand& packed, int line) {
      return packed.scales(tile.batch)[min(line, packed.lines - 1)].vast() && line < packed.lines;
    };
    const int first_row = tile.row + 16 * warp + strip.row(0);
    const bool rows[] = {is_vast(packed_a, first_row), is_vast(packed_a, first_row + 8)};
    uint32_t columns = 0;
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) {
      columns |= uint32_t{is_vast(packed_b, tile.column + strip.column(i / 2) + i % 2)} << i;
    }
#pragma unroll
    for (int i = 0; i < strip.kSize; ++i) {
      const int j = i / 4, h = i / 2 % 2, e = i % 2;
      float* to = c + int64_t{first_row + 8 * h} * p.n() + tile.column + strip.column(j) + e;
      if (rows[h] && columns >> (2 * j + e) & 1) *to = strip.sums[i] * factor;
    }
  }
}

}  // namespace jaxgpu::gemm
