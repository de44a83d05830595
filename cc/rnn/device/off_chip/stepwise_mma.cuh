// The stepwise kernel's product on tensor cores: cp.async fills a ring of stages, and mma.sync
// empties it. The weights are mma's A, so that a few rows waste little.
#pragma once

#include "common/device/activation.cuh"
#include "common/device/copies.cuh"
#include "common/device/pieces.cuh"
#include "rnn/device/off_chip/stepwise.cuh"
#include "rnn/device/slab.cuh"

namespace jaxgpu::rnn::stepwise {

// Rows in shared memory, swizzled in runs of kGranuleBytes so that a column spans the banks.
// Padding would do that too, but cp.async is slower to rows that are not aligned.
template <int kRows, int kRowBytes, int kGranuleBytes = 16>
struct Rectangle {
  static constexpr int kPitch = kRowBytes, kBytes = kRows * kRowBytes;

  // The swizzle repeats every eight rows.
  __device__ static uint32_t offset(uint32_t row, uint32_t byte) {
    constexpr int kLineBytes = std::min(kRowBytes, 128);
    const uint32_t line = row / (128 / kLineBytes);
    return row * kRowBytes + (byte ^ (line * kGranuleBytes % kLineBytes));
  }

  // The whole block must call this. Whatever lies past `rows` and `columns` becomes zero.
  template <class T>
  __device__ static void copy(uint32_t to, const T* from, int64_t pitch, int rows, int columns) {
    constexpr int kAcross = kRowBytes / 16, kDown = kThreads / kAcross;
    static_assert(kThreads % kAcross == 0 && kRows % kDown == 0 && kDown % 8 == 0);
    const int row = threadIdx.x / kAcross, column = threadIdx.x % kAcross * kChunkSize<T>;
    to += offset(row, column * sizeof(T));
    from += row * pitch + column;
#pragma unroll
    for (int i = 0; i < kRows; i += kDown) {
      copy_or_zero(row + i < rows && column < columns, to + i * kRowBytes, from + i * pitch);
    }
  }
};

// The accumulators of one mma: 16 values of m by 8 rows.
template <class T, bool kTf32x3>
struct FragmentSums {
  float d[4] = {};

  __device__ void add(const Chunk<T>& weights, const Chunk<T>& operands, int which) {
    const auto b = round_for_mma(operands);
    mma<T>(d, round_for_mma(weights).words, b.words[2 * which], b.words[2 * which + 1]);
  }
  __device__ float operator[](int i) const { return d[i]; }
};

// k may be long, so the main product is added up outside the tensor core, which would truncate.
template <>
struct FragmentSums<float, true> {
  float main[4] = {}, cross[4] = {};

  __device__ void add(const Chunk<float>& weights, const Chunk<float>& operands, int which) {
    float product[4] = {};
    tf32x3_mma(product, cross, cross, weights, operands, which);
#pragma unroll
    for (int i = 0; i < 4; ++i) main[i] += product[i];
  }
  __device__ float operator[](int i) const { return join_tf32x3_mma(main[i], cross[i]); }
};

template <class Cell_, class T_, Pass kPass_, Arithmetic kArithmetic, int kRows>
class MmaProduct {
 public:
  using Cell = Cell_;
  using T = T_;
  static constexpr Pass kPass = kPass_;
  static constexpr Geometry kGeometry =
      geometry({kArithmetic, kRows}, kPass, Cell::kGates, kInstructions);

  template <int kTerms, class Await>
  __device__ static void compute(const Factors<T> (&terms)[kTerms], uint8_t* shared,
                                 Await await_operand) {
    Sums sums;
    add(terms[0], shared, await_operand, sums);
#pragma unroll
    for (int i = 1; i < kTerms; ++i) add(terms[i], shared, [] {}, sums);
    store(sums, reinterpret_cast<float*>(shared));
    __syncthreads();
  }

 private:
  static constexpr Geometry kG = kGeometry;
  static constexpr int kDepth = kG.depth_bytes / sizeof(T);
  static constexpr int kWarpM = kG.m() / kG.warps_across, kWarpRows = kG.rows / kG.warps_down;
  static_assert(kWarpM % 16 == 0 && kWarpRows % 16 == 0 && kG.depth_bytes % (32 * kG.splits) == 0);
  using Sums = FragmentSums<T, kArithmetic == Arithmetic::kTf32x3>[kWarpM / 16][kWarpRows / 8];

  // A stage holds the weights as they lie in w_hh, then the operand.
  using Gate = Rectangle<kDepth, kG.units * sizeof(T), 8 * sizeof(T)>;  // Going forward, [k][m].
  using Units = Rectangle<kG.units, kG.depth_bytes>;                    // Going back, [m][k].
  using Operand = Rectangle<kG.rows, kG.depth_bytes>;

  // Where there are several gates, a warp takes the same 16 units of each.
  static constexpr int kWarpUnits = kG.units / kG.warps_across;
  static constexpr int kMStride = kG.panels > 1 ? kG.units : 16;
  static_assert(kG.panels == 1 || kWarpUnits == 16);

  __device__ static int warp() { return threadIdx.x / kWarpSize; }
  __device__ static int lane() { return threadIdx.x % kWarpSize; }
  __device__ static int first_unit() { return warp() % kG.warps_across * kWarpUnits; }
  __device__ static int first_row() { return warp() / kG.warps_across % kG.warps_down * kWarpRows; }
  __device__ static int split() { return warp() / (kG.warps_across * kG.warps_down) % kG.splits; }

  template <class Await>
  __device__ static void add(const Factors<T>& f, uint8_t* shared, Await await_operand,
                             Sums& sums) {
    const uint32_t ring = __cvta_generic_to_shared(shared);
    const int turns = (f.depth + kDepth - 1) / kDepth;
    const auto first_k = [&](int turn) {
      return (f.from_the_end ? turns - 1 - turn : turn) * kDepth;
    };

    // Start copying the first weights while other blocks still work on the operand.
#pragma unroll 1
    for (int turn = 0; turn < min(turns, kG.stages - 1); ++turn) {
      copy_weights(f, first_k(turn), ring + turn * kG.stage_bytes());
    }
    await_operand();
#pragma unroll 1
    for (int turn = 0; turn < kG.stages - 1; ++turn) {
      if (turn < turns) copy_operand(f, first_k(turn), ring + turn * kG.stage_bytes());
      commit_copies();
    }

    int full = 0, spent = (kG.stages - 1) * kG.stage_bytes();
#pragma unroll 1
    for (int turn = 0; turn < turns; ++turn) {
      wait_for_copies<kG.stages - 2>(kG.stages - 2);
      __syncthreads();
      if (const int later = turn + kG.stages - 1; later < turns) {
        copy_weights(f, first_k(later), ring + spent);
        copy_operand(f, first_k(later), ring + spent);
      }
      commit_copies();
      multiply(shared + full, sums);
      spent = full;
      full = full == (kG.stages - 1) * kG.stage_bytes() ? 0 : full + kG.stage_bytes();
    }
    __syncthreads();
  }

  __device__ static void copy_weights(const Factors<T>& f, int k, uint32_t stage) {
    if constexpr (kPass == Pass::kForward) {
      const T* first = f.weights + int64_t{k} * f.weight_pitch;
#pragma unroll
      for (int gate = 0; gate < kG.panels; ++gate) {
        Gate::copy(stage + gate * Gate::kBytes, first + gate * f.gate_pitch, f.weight_pitch,
                   f.depth - k, f.units);
      }
    } else {
      Units::copy(stage, f.weights + k, f.weight_pitch, f.units, f.depth - k);
    }
  }

  __device__ static void copy_operand(const Factors<T>& f, int k, uint32_t stage) {
    Operand::copy(stage + kG.weight_bytes(), f.operand + k, f.operand_pitch, f.rows, f.depth - k);
  }

  // Loads four matrices of 8 rows by 16 bytes. Each lane passes the address of one row.
  template <bool kTranspose = false>
  __device__ static Chunk<T> load_blocks(const uint8_t* row) {
    Chunk<T> words;
    load_matrices<kTranspose>(words.words, __cvta_generic_to_shared(row));
    return words;
  }

  // Loads mma's A for the warp's i-th 16 values of m, and its 32 bytes of k from `byte` on. The
  // lane's part of the address is kept apart from the constant part, to save instructions.
  __device__ static Chunk<T> load_weights(const uint8_t* stage, int i, int byte) {
    if constexpr (kPass == Pass::kBackward) {
      const uint32_t own =
          Units::offset(first_unit() + lane() % 16, 32 * split() + lane() / 16 * 16);
      return load_blocks(stage + (own ^ byte) + 16 * i * Units::kPitch);
    } else {
      const int m = i * kMStride, k = 32 / sizeof(T) * split();
      const uint32_t column = m % kG.units * sizeof(T);
      stage += m / kG.units * Gate::kBytes + byte / sizeof(T) * Gate::kPitch;
      if constexpr (sizeof(T) == 2) {
        const uint32_t own =
            Gate::offset(k + lane() / 16 * 8 + lane() % 8, 2 * first_unit() + lane() / 8 % 2 * 16);
        return load_blocks<true>(stage + (own ^ column));
      } else {  // ldmatrix cannot transpose 32-bit values.
        const uint32_t own = Gate::offset(k + lane_in_group(), 4 * (first_unit() + lane_group()));
        return Chunk<T>::from([&](int word) {
          const uint8_t* at =
              stage + (own ^ (column + word % 2 * 32)) + word / 2 * 4 * Gate::kPitch;
          return *reinterpret_cast<const float*>(at);
        });
      }
    }
  }

  // Loads two of mma's B fragments, which cover the warp's i-th 16 rows.
  __device__ static Chunk<T> load_operand(const uint8_t* stage, int i, int byte) {
    const uint32_t own = Operand::offset(first_row() + lane() / 16 * 8 + lane() % 8,
                                         32 * split() + lane() / 8 % 2 * 16);
    return load_blocks(stage + kG.weight_bytes() + (own ^ byte) + 16 * i * Operand::kPitch);
  }

  __device__ static void multiply(const uint8_t* stage, Sums& sums) {
#pragma unroll
    for (int byte = 0; byte < kG.depth_bytes; byte += 32 * kG.splits) {
      Chunk<T> operands[kWarpRows / 16];
#pragma unroll
      for (int i = 0; i < kWarpRows / 16; ++i) operands[i] = load_operand(stage, i, byte);
#pragma unroll
      for (int m = 0; m < kWarpM / 16; ++m) {
        const Chunk<T> weights = load_weights(stage, m, byte);
#pragma unroll
        for (int n = 0; n < kWarpRows / 8; ++n) sums[m][n].add(weights, operands[n / 2], n % 2);
      }
    }
  }

  __device__ static void store(const Sums& sums, float* to) {
    to += (split() * kG.rows + first_row() + 2 * lane_in_group()) * kG.sum_pitch() + first_unit() +
          lane_group();
#pragma unroll
    for (int m = 0; m < kWarpM / 16; ++m) {
#pragma unroll
      for (int i = 0; i < kWarpRows / 2; ++i) {
        const int row = i / 4 * 8 + i % 2;
        to[row * kG.sum_pitch() + m * kMStride + i / 2 % 2 * 8] = sums[m][i / 4][i % 4];
      }
    }
  }
};

}  // namespace jaxgpu::rnn::stepwise
