// Carries an operand of the FMA kernels to shared memory, a step at a time, by way of registers.
#pragma once

#include "common/device/mma.cuh"
#include "gemm/device/launches.h"

namespace jaxgpu::gemm {

// The two ways to read a stored value: exactly, or rounded to T. In Rounded, float stands for TF32.
template <class T>
struct Exact {
  using Stored = T;
  __device__ static float read(T value) { return value; }
};

template <class T>
struct Rounded {
  using Stored = float;
  __device__ static float read(float value) {
    return round_as_mma(Packed<T, 2>::from([&](int) { return value; }))[0];
  }
};

// `kLines` lines of each of a block's matrices. A thread reads `kRun` adjacent ones at once.
template <int kTiling, int kLines, int kRun, class Reading, Source kSource>
class FmaPanel {
  using T = typename Reading::Stored;
  static constexpr int kStep = kFmaTilings[kTiling].step, kThreads = kFmaTilings[kTiling].threads;
  static constexpr int kMatrices = kFmaTilings[kTiling].matrices, kAllLines = kMatrices * kLines;
  static constexpr int kLoads = kFmaTilings[kTiling].loads(kLines);
  static constexpr bool kGathers = kSource == Source::kGathered;
  static constexpr bool kKMajor = kSource != Source::kLineMajor;
  static_assert(kMatrices == 1 || (kStep <= kSplitUnit && !kGathers));

 public:
  struct Shared {
    alignas(16) float values[2][kStep][kAllLines + kRun];  // The padding spreads k over the banks.
    Patches::Place lines[kGathers ? kLines : 1];
  };

  // Every thread of the block must call this.
  __device__ FmaPanel(const Product& p, const Operand& operand, Corner corner, int first_line,
                      const FmaOrder& order, Shared& shared)
      : p_(p), operand_(operand), order_(order), shared_(shared), own_(spot(threadIdx.x)) {
    k_ = corner.first_k(p) + own_.k + own_.matrix * order.k_stride;
    k_end_ = kMatrices == 1 ? corner.first_k(p) + corner.depth(p) : p.k();
    lines_left_ = takes_part() ? operand.lines - first_line - own_.line : 0;
    matrices_left_ = order.matrices_from(p, corner) - own_.matrix;
    source_ = operand.matrix(corner.batch);
    if constexpr (kGathers) {
      for (int i = threadIdx.x; i < kLines; i += kThreads)
        shared.lines[i] = p.line_place(first_line + i);
      __syncthreads();
    } else {
      source_ += offset({own_.matrix, first_line + own_.line, corner.first_k(p) + own_.k});
    }
  }

  // Starts to load the next step. What lies past an edge is zero.
  __device__ void fetch() {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const Spot s = spot(i * kThreads);
      const bool inside = s.line < lines_left_ && (kMatrices == 1 || s.matrix < matrices_left_) &&
                          s.k + s.matrix * order_.k_stride < k_end_ - k_;
      if constexpr (kGathers) {
        const Patches::Place line = shared_.lines[own_.line + s.line];
        values_[i] = p_.patches.value<T>(inside, source_, line, p_.k_place(k_ + s.k));
      } else {
        values_[i] = inside ? load_constant(reinterpret_cast<const T*>(source_ + offset(s))) : T{};
      }
    }
    k_ += kStep;
    if constexpr (!kGathers) source_ += offset({0, 0, kStep});
  }

  __device__ void store(int buffer) const {
    if (!takes_part()) return;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const Spot s = spot(i * kThreads);
      const int line = (own_.matrix + s.matrix) * kLines + own_.line + s.line;
      shared_.values[buffer][own_.k + s.k][line] = Reading::read(values_[i]);
    }
  }

  __device__ Packed<float, kRun> read(int buffer, int k, int matrix, int line) const {
    return Packed<float, kRun>::load(&shared_.values[buffer][k][matrix * kLines + line]);
  }

 private:
  struct Spot {
    int matrix, line, k;
  };

  // The position of a step's n-th value, counting in memory order. Each field is some of the bits
  // of n, so a thread's spots are its first one plus constants.
  __device__ static constexpr Spot spot(uint32_t n) {
    constexpr uint32_t kNear = std::min(kStep, kRun == 1 ? kWarpSize : 16);
    if constexpr (kKMajor) {
      const int line = n / kNear % kAllLines, k = n % kNear + n / (kNear * kAllLines) * kNear;
      return {kMatrices == 1 ? 0 : line / kLines, line % kLines, k};
    } else {
      return {kMatrices == 1 ? 0 : int(n / (kLines * kStep)), int(n % kLines),
              int(n / kLines % kStep)};
    }
  }

  __device__ static bool takes_part() {
    return kAllLines * kStep >= kThreads || threadIdx.x < kAllLines * kStep;
  }

  __device__ int64_t offset(Spot s) const {
    const int64_t line_bytes = kKMajor ? operand_.pitch : sizeof(T);
    const int64_t k_bytes = kKMajor ? sizeof(T) : operand_.pitch;
    const int64_t batch_bytes = operand_.batches == 1 ? 0 : operand_.batch_stride;
    const int64_t matrix_bytes = order_.k_stride ? order_.k_stride * k_bytes : batch_bytes;
    return s.matrix * matrix_bytes + s.line * line_bytes + s.k * k_bytes;
  }

  const Product& p_;
  const Operand& operand_;
  const FmaOrder& order_;
  Shared& shared_;
  const Spot own_;
  int k_, k_end_, lines_left_, matrices_left_;
  const std::byte* source_;
  T values_[kLoads];
};

}  // namespace jaxgpu::gemm
