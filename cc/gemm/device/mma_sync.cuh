// The portable product: mma.sync, fed by a ring of cp.async stages. A block's eight warps lie four
// by two over a 128 x 128 tile, and a stage holds 64 bytes of each line.
#pragma once

#include "gemm/device/copy_ring.cuh"
#include "gemm/device/gatherer.cuh"
#include "gemm/device/launches.h"
#include "gemm/device/results.cuh"

namespace jaxgpu::gemm {

constexpr int kSide = kMmaSide, kLineBytes = kMmaLineBytes, kPanelBytes = kSide * kLineBytes;
constexpr int kWarpRows = 32, kWarpColumns = 64;

// One operand's part of a stage. It keeps the operand's layout, in rows of 64 or 256 bytes whose
// 16-byte chunks are permuted so that any eight rows of a matrix fall in different banks.
//
// With `kTaps`, it is the transposed patches of a filter's gradient, in whole chunks of channels.
template <class F, bool kTaps = false>
class Panel {
  using T = typename F::T;
  static constexpr int kChunk = 16 / sizeof(T);

 public:
  __device__ Panel(const Operand& operand, const Patches& patches, int batch, int first_line)
      : operand_(operand),
        patches_(patches),
        matrix_(operand.matrix(batch)),
        first_line_(first_line) {}

  // Starts the copy of every plane. Every thread of the block must call this.
  __device__ void fetch(uint32_t panel, int first_k) const {
    const int row_chunks = k_major() ? kLineBytes / 16 : kSide / kChunk;
#pragma unroll
    for (int i = 0; i < kPanelBytes / 16 / kThreads; ++i) {
      const int row = (i * kThreads + threadIdx.x) / row_chunks, chunk = threadIdx.x % row_chunks;
      const int line = first_line_ + (k_major() ? row : chunk * kChunk);
      const int k = first_k + (k_major() ? chunk * kChunk : row);
      bool inside = line < operand_.lines && k < operand_.depth;
      int64_t offset =
          k_major() ? line * operand_.pitch + k * sizeof(T) : k * operand_.pitch + line * sizeof(T);
      if constexpr (kTaps) {
        const Patches::Place origin = patches_.origin(k), tap = patches_.tap(line);
        inside = inside && patches_.is_inside(origin, tap);
        offset =
            reinterpret_cast<const std::byte*>(patches_.address<T>(matrix_, origin, tap)) - matrix_;
      }
#pragma unroll
      for (int plane = 0; plane < F::kPlanes; ++plane) {
        copy_or_zero(inside, panel + plane * kPanelBytes + place(row, chunk),
                     matrix_ + (inside ? offset + plane * operand_.plane_stride : 0));
      }
    }
  }

  // Loads 16 lines by 32 bytes, in the order of mma's A. When they serve as mma's B, words 0 and 2
  // are the first 8 lines.
  __device__ Packed<T, kChunk> fragment(uint32_t panel, int plane, int first_line, int half) const {
    const int r = threadIdx.x % 8, line = first_line + threadIdx.x / 8 % 2 * 8;
    const int chunk = 2 * half + threadIdx.x / 16 % 2;
    panel += plane * kPanelBytes;
    Packed<T, kChunk> loaded;
    if (k_major()) {
      load_matrices<false>(loaded.words, panel + place(line + r, chunk));
    } else {
      load_matrices<true>(loaded.words, panel + place(8 * chunk + r, line / 8));
    }
    return F::kTwoPieces ? loaded : round_for_mma(loaded);
  }

  __device__ static int k_major_place(int row, int byte) {
    return row * kLineBytes + (byte ^ row / 2 % 4 * 16);
  }

 private:
  __device__ bool k_major() const {
    return !kTaps && (F::kTwoPieces || sizeof(T) == 4 || operand_.k_major);
  }

  __device__ int place(int row, int chunk) const {
    return k_major() ? k_major_place(row, chunk * 16)
                     : row * kSide * sizeof(T) + (chunk ^ row % 8) * 16;
  }

  const Operand& operand_;
  const Patches& patches_;
  const std::byte* matrix_;
  int first_line_;
};

template <class F>
class WarpProduct {
  using T = typename F::T;
  using Fragment = Packed<T, 16 / sizeof(T)>;
  using Sums = Strip<kWarpColumns>;
  static constexpr int kStrips = kWarpRows / 16;
  static constexpr int kChainedHalves = mma_run(kInstructions);

 public:
  __device__ static int first_row() { return threadIdx.x / kWarpSize / 2 * kWarpRows; }
  __device__ static int first_column() { return threadIdx.x / kWarpSize % 2 * kWarpColumns; }

  template <class APanel>
  __device__ void add_stage(const APanel& a, uint32_t a_panel, const Panel<F>& b,
                            uint32_t b_panel) {
    Fragment rows[kStrips][F::kPlanes][2];
#pragma unroll
    for (int s = 0; s < kStrips; ++s) load(rows[s], a, a_panel, first_row() + 16 * s);
#pragma unroll
    for (int j = 0; j < kWarpColumns / 8; j += 2) {
      Fragment columns[F::kPlanes][2];
      load(columns, b, b_panel, first_column() + 8 * j);
#pragma unroll
      for (int i = 0; i < 2 * kStrips; ++i) {
        const int s = i / 2, odd = i % 2, first = 4 * (j + odd);
        if constexpr (F::kTwoPieces) {
          // Tensor cores truncate their sums, so the main one is kept short and added outside.
#pragma unroll
          for (int half = 0; half < 2; half += kChainedHalves) {
            float part[4] = {};
#pragma unroll
            for (int h = half; h < half + kChainedHalves; ++h) {
              multiply(part, rows[s][0][h], columns[0][h], odd);
              multiply(cross_[s].sums + first, rows[s][0][h], columns[1][h], odd);
              multiply(cross_[s].sums + first, rows[s][1][h], columns[0][h], odd);
            }
#pragma unroll
            for (int e = 0; e < 4; ++e) main_[s].sums[first + e] += part[e];
          }
        } else {
#pragma unroll
          for (int h = 0; h < 2; ++h)
            multiply(main_[s].sums + first, rows[s][0][h], columns[0][h], odd);
        }
      }
    }
  }

  __device__ void store(const Product& p, Corner tile) {
#pragma unroll
    for (int s = 0; s < kStrips; ++s) {
      const Corner corner = {tile.batch, tile.split, tile.row + first_row() + 16 * s,
                             tile.column + first_column()};
      Sums& strip = main_[s];
      if constexpr (F::kTwoPieces) strip.join(cross_[s]);
      strip.template finish<F>(p, corner);
      with_result_type<F>(p, [&](auto out) { strip.template store<decltype(out)>(p, corner); });
    }
  }

 private:
  template <class AnyPanel>
  __device__ static void load(Fragment (&to)[F::kPlanes][2], const AnyPanel& from, uint32_t panel,
                              int first_line) {
#pragma unroll
    for (int i = 0; i < 2 * F::kPlanes; ++i) {
      to[i / 2][i % 2] = from.fragment(panel, i / 2, first_line, i % 2);
    }
  }

  __device__ static void multiply(float* sums, const Fragment& a, const Fragment& b, int odd) {
    mma<T>(*reinterpret_cast<float (*)[4]>(sums), a.words, b.words[odd], b.words[2 + odd]);
  }

  Sums main_[kStrips] = {}, cross_[kStrips] = {};
};

template <class F>
constexpr int kStageBytes = mma_stage_bytes(F::kPlanes);

template <class F, bool kGathers, bool kTaps>
__global__ void __launch_bounds__(kThreads, F::kTwoPieces ? 1 : 2)
    mma_kernel(const __grid_constant__ Product p, const TileOrder order, int stages) {
  constexpr int kStageDepth = kLineBytes / sizeof(typename F::T);
  extern __shared__ __align__(128) uint8_t shared[];
  const uint32_t start = __cvta_generic_to_shared(shared);

  const Corner tile = order[blockIdx.x];
  const Panel<F, kTaps> a(p.a, p.patches, tile.batch, tile.row);
  const Panel<F> b(p.b, p.patches, tile.batch, tile.column);
  const auto a_panel = [&](int stage) { return start + stage * kStageBytes<F>; };
  const auto b_panel = [&](int stage) { return a_panel(stage) + kStageBytes<F> / 2; };

  constexpr int kGatheredRows = kSide / (kThreads / kWarpSize);  // By each warp.
  using WarpGatherer = Gatherer<F, kGatheredRows, kLineBytes>;
  const int warp = threadIdx.x / kWarpSize;
  WarpGatherer gatherer(p, a_panel(stages) + warp * WarpGatherer::kTableBytes);
  if constexpr (kGathers) gatherer.start(tile.batch, tile.row + warp * kGatheredRows);

  const auto fetch = [&](int step, int stage) {
    const int k = tile.first_k(p) + step * kStageDepth;
    if constexpr (kGathers) {
      gatherer.fetch(k, [&](int plane, int row, int byte) {
        return a_panel(stage) + plane * kPanelBytes +
               Panel<F>::k_major_place(warp * kGatheredRows + row, byte);
      });
    } else {
      a.fetch(a_panel(stage), k);
    }
    b.fetch(b_panel(stage), k);
  };

  WarpProduct<F> product;
  const CopyRing ring(ceil_div(tile.depth(p), kStageDepth), stages, fetch);
  ring.run([&](int, int stage) { product.add_stage(a, a_panel(stage), b, b_panel(stage)); });
  product.store(p, tile);
}

}  // namespace jaxgpu::gemm
