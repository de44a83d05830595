// A few rows times a float32 B that was not packed. Its values are scaled and cut into pieces, or
// rounded, in shared memory, so no copy of it is made.
//
// Each result takes the same instructions' sums in the same order as in the kernels for many rows,
// and so has the same bits. That means one warp must sum a column for the whole of a split. So four
// *multiplier* warps do nothing else, and eight *converter* warps load and convert a stage ahead of
// them.
#pragma once

#include "gemm/device/copy_ring.cuh"
#include "gemm/device/results.cuh"
#include "gemm/device/squares.cuh"

namespace jaxgpu::gemm {

// Shared memory has two stages of mma's B, as [step][lane of a multiplier], and then the ring. A
// stage of the ring has B as it is stored, and the planes of the A that multiplies the previous
// stage's B.
template <class F, int kStrips, bool kBKMajor>
struct FewRowsLayout {
  using T = typename F::T;
  static constexpr FewRows kSizes = {F::kPlanes, kStrips, sizeof(T)};
  static constexpr int kSteps = kSizes.steps(), kStepDepth = FewRows::kDepth / kSteps;
  static constexpr int kAPitch = kSizes.a_pitch(), kAPlaneBytes = 16 * kStrips * kAPitch;
  static constexpr int kStageBytes = kSizes.stage_bytes(), kRingStart = kSizes.ring_start();
  static constexpr int kBRows = kBKMajor ? FewRows::kColumns : FewRows::kDepth;
  static constexpr int kBRowValues = kBKMajor ? FewRows::kDepth : FewRows::kColumns;
  static constexpr int kBPitch = 4 * kBRowValues + 16;
  static_assert(kBRows * kBPitch <= FewRows::kBBytes);

  using Fragment = Packed<float, 2 * F::kPlanes>;  // Two words of each plane.

  // The column of a multiplier's lane, and of the converters' lanes that serve it.
  __device__ static int column() { return threadIdx.x % kGroupThreads / 4; }
  __device__ static uint32_t fragment(uint32_t shared, int stage, int step) {
    const int index = ((stage & 1) * kSteps + step) * kGroupThreads + threadIdx.x % kGroupThreads;
    return shared + index * sizeof(Fragment);
  }
};

// A thread's part in copying `kRows` rows of `kRowBytes` to each stage. Each stage is further along
// the rows if they are k-major, and otherwise further down.
template <int kRows, int kRowBytes, int kPitch, int kCopyBytes, bool kKMajor>
class RowCopier {
  static constexpr int kAcross = kRowBytes / kCopyBytes, kDown = FewRows::kConverters / kAcross;

 public:
  __device__ RowCopier(const Operand& operand, int batch, int first_line, int first_k)
      : pitch_(operand.pitch) {
    const int size = size_of(operand.type), row = thread() / kAcross;
    const int value = thread() % kAcross * kCopyBytes / size;
    const int line = first_line + (kKMajor ? row : value), k = first_k + (kKMajor ? value : row);
    lines_left_ = operand.lines - line;
    depth_left_ = operand.depth - k;
    from_ = operand.matrix(batch) + (kKMajor ? line : k) * pitch_ +
            int64_t{size} * (kKMajor ? k : line);
  }

  // What lies past an edge is zero.
  __device__ void copy(uint32_t to, int64_t further = 0) const {
    if (kRows < kDown && thread() >= kRows * kAcross) return;
    to += thread() / kAcross * kPitch + thread() % kAcross * kCopyBytes;
#pragma unroll
    for (int i = 0; i < kRows; i += kDown) {
      const bool inside = (kKMajor ? i : 0) < lines_left_ && (kKMajor ? 0 : i) < depth_left_;
      copy_or_zero<kCopyBytes>(inside, to + i * kPitch, from_ + further + i * pitch_);
    }
  }

  __device__ void advance() {
    from_ += kKMajor ? kRowBytes : kRows * pitch_;
    depth_left_ -= FewRows::kDepth;
  }

 private:
  __device__ static uint32_t thread() {
    return (threadIdx.x - kGroupThreads) % FewRows::kConverters;
  }

  const int64_t pitch_;
  const std::byte* from_;
  int lines_left_, depth_left_;
};

template <class F, int kStrips, bool kBKMajor, int kCopyBytes>
class Converter {
  using T = typename F::T;
  using L = FewRowsLayout<F, kStrips, kBKMajor>;

 public:
  __device__ Converter(const Product& p, const Packing& b, Corner tile)
      : p_(p),
        packing_(b),
        tile_(tile),
        a_(p.a, tile.batch, tile.row, tile.first_k(p)),
        b_(b.from, tile.batch, tile.column, tile.first_k(p)) {}

  __device__ void fetch_a(uint32_t slot) {
#pragma unroll
    for (int plane = 0; plane < F::kPlanes; ++plane) {
      a_.copy(slot + FewRows::kBBytes + plane * L::kAPlaneBytes, plane * p_.a.plane_stride);
    }
    a_.advance();
  }

  __device__ void fetch_b(uint32_t slot) {
    b_.copy(slot);
    b_.advance();
  }

  // Finds the scale of this lane's column, and leaves it for the multipliers and the later passes.
  // Several threads and blocks write the same one.
  __device__ void find_scale() {
    const int column = min(tile_.column + L::column(), p_.n() - 1);
    const int matrix = p_.b.index(tile_.batch);
    const LineScale scale = scale_of_line<F>(packing_, matrix, column);
    factor_ = scale.inverse_root();
    if (lane_in_group() == 0) const_cast<LineScale*>(p_.b.scales(matrix))[column] = scale;
  }

  __device__ void convert(uint32_t shared, uint32_t slot, int stage) const {
    constexpr int kValues = 8 / sizeof(T),
                  kOwnSteps = L::kSteps * kGroupThreads / FewRows::kConverters;
    const int first = (threadIdx.x / kGroupThreads - 1) * kOwnSteps;
    float values[kOwnSteps][kValues];
#pragma unroll
    for (int i = 0; i < kOwnSteps * kValues; ++i) {
      values[i / kValues][i % kValues] = value(slot, first + i / kValues, i % kValues);
    }
#pragma unroll
    for (int i = 0; i < kOwnSteps; ++i) {
      const uint32_t to = L::fragment(shared, stage, first + i);
      if constexpr (F::kTwoPieces) {
        const Pieces<T, kValues> b([&](int j) { return values[i][j] * factor_ * factor_; });
        store_shared_if(true, bit_cast<typename L::Fragment>(b), to);
      } else {
        const auto b = Packed<T, kValues>::from([&](int j) { return values[i][j]; });
        store_shared_if(true, round_for_mma(b), to);
      }
    }
  }

 private:
  // The lane's i-th value of mma's B.
  __device__ static float value(uint32_t slot, int step, int i) {
    constexpr int kInWord = 4 / sizeof(T);
    const int k =
        step * L::kStepDepth + (i / kInWord * 4 + lane_in_group()) * kInWord + i % kInWord;
    const int row = kBKMajor ? L::column() : k, place = kBKMajor ? k : L::column();
    return load_shared<float, 1>(slot + row * L::kBPitch + 4 * place)[0];
  }

  const Product& p_;
  const Packing& packing_;
  const Corner tile_;
  RowCopier<16 * kStrips, FewRows::kDepth * sizeof(T), L::kAPitch, 16, true> a_;
  RowCopier<L::kBRows, 4 * L::kBRowValues, L::kBPitch, kCopyBytes, kBKMajor> b_;
  float factor_;
};

// `kRun` is the number of steps after which the main sum leaves the tensor core.
template <class F, int kStrips, bool kBKMajor, int kRun>
class Multiplier {
  using T = typename F::T;
  using L = FewRowsLayout<F, kStrips, kBKMajor>;

 public:
  __device__ void add(uint32_t shared, uint32_t slot, int stage) {
    float parts[kStrips][4];
#pragma unroll
    for (int step = 0; step < L::kSteps; ++step) {
      const auto b = load_shared<float, 2 * F::kPlanes>(L::fragment(shared, stage, step));
#pragma unroll
      for (int s = 0; s < kStrips; ++s) {
        const auto high = a_fragment(slot, 0, s, step);
        if constexpr (F::kTwoPieces) {
#pragma unroll
          for (int e = 0; e < 4; ++e) parts[s][e] = step % kRun == 0 ? 0 : parts[s][e];
          mma<T>(parts[s], high.words, b.words[0], b.words[1]);
          mma<T>(cross_[s].sums, high.words, b.words[2], b.words[3]);
          mma<T>(cross_[s].sums, a_fragment(slot, 1, s, step).words, b.words[0], b.words[1]);
          if ((step + 1) % kRun != 0) continue;
#pragma unroll
          for (int e = 0; e < 4; ++e) main_[s].sums[e] += parts[s][e];
        } else {
          mma<T>(main_[s].sums, round_for_mma(high).words, b.words[0], b.words[1]);
        }
      }
    }
  }

  __device__ void store(const Product& p, Corner tile) {
#pragma unroll
    for (int s = 0; s < kStrips; ++s) {
      const Corner corner = {tile.batch, tile.split, tile.row + 16 * s,
                             tile.column + L::column() / 8 * 8};
      if constexpr (F::kTwoPieces) main_[s].join(cross_[s]);
      main_[s].template finish<F>(p, corner);
      main_[s].template store<float>(p, corner);
    }
  }

 private:
  __device__ static auto a_fragment(uint32_t slot, int plane, int strip, int step) {
    const int row = 16 * strip + threadIdx.x % 16, byte = 32 * step + threadIdx.x / 16 % 2 * 16;
    Packed<T, 16 / sizeof(T)> loaded;
    load_matrices<false>(
        loaded.words, slot + FewRows::kBBytes + plane * L::kAPlaneBytes + row * L::kAPitch + byte);
    return loaded;
  }

  Strip<8> main_[kStrips] = {}, cross_[kStrips] = {};
};

// In `p`, A is packed, and B has only room for its scales. The rows of the unpacked B, in `b`, are
// aligned to `kCopyBytes`.
template <class F, int kStrips, bool kBKMajor, int kCopyBytes, int kRun>
__global__ void __launch_bounds__(FewRows::kThreads, 2)
    few_rows_kernel(const __grid_constant__ Product p, const __grid_constant__ Packing b,
                    const TileOrder order, int slots) {
  using L = FewRowsLayout<F, kStrips, kBKMajor>;
  extern __shared__ __align__(128) uint8_t memory[];
  const uint32_t shared = shared_address(memory);
  const auto address = [&](int slot) { return shared + L::kRingStart + slot * L::kStageBytes; };

  const Corner tile = order[blockIdx.x];
  const int stages = ceil_div(tile.depth(p), FewRows::kDepth);

  if (__shfl_sync(~0u, threadIdx.x, 0) < kGroupThreads) {  // Tells ptxas that a warp is uniform.
    Multiplier<F, kStrips, kBKMajor, kRun> multiplier;
    follow_ring(stages + 1, slots, [&](int stage, int slot) {
      if (stage > 0) multiplier.add(shared, address(slot), stage - 1);
    });
    return multiplier.store(p, tile);
  }

  // The converter also converts a stage after the last, from stale data. Nobody reads the result.
  Converter<F, kStrips, kBKMajor, kCopyBytes> converter(p, b, tile);
  const CopyRing ring(stages + 1, slots, [&](int stage, int slot) {
    if (stage > 0) converter.fetch_a(address(slot));
    if (stage < stages) converter.fetch_b(address(slot));
  });
  if constexpr (F::kTwoPieces) converter.find_scale();
  ring.run([&](int stage, int slot) { converter.convert(shared, address(slot), stage); });
}

}  // namespace jaxgpu::gemm
