// A tile of C by float32 FMA, from dense operands of either layout, or from images. Each result of
// a split is one chain of FMAs in the order of k.
#pragma once

#include "gemm/device/fma_panel.cuh"

namespace jaxgpu::gemm {

// Zeros that pad a chain would turn a sum of -0 into +0, so every chain ends by adding a zero.
__device__ __forceinline__ float end_chain(float sum) { return __fadd_rn(sum, 0.f); }

template <int kTiling, class Reading_, Source kA, Source kB>
class FmaTile {
  static constexpr FmaTiling tiling() { return kFmaTilings[kTiling]; }

 public:
  using Reading = Reading_;
  static constexpr int kRows = tiling().rows, kColumns = tiling().columns;
  static constexpr int kOwnRows = tiling().own_rows, kOwnColumns = tiling().own_columns;
  static constexpr int kThreads = tiling().threads, kBlocks = tiling().blocks();
  static constexpr int kStep = tiling().step, kWorkers = tiling().workers();
  static constexpr int kMatrices = tiling().matrices;
  static constexpr bool kGathers = kA == Source::kGathered;
  static constexpr int kRowRun = tiling().row_run(), kColumnRun = tiling().column_run();

  using Sums = float[kOwnRows][kOwnColumns];
  using APanel = FmaPanel<kTiling, kRows, kRowRun, Reading, kA>;
  using BPanel = FmaPanel<kTiling, kColumns, kColumnRun, Reading, kB>;
  struct Shared {
    typename APanel::Shared a;
    typename BPanel::Shared b;
  };

  __device__ FmaTile(const Product& product, const FmaOrder& order)
      : first(order[blockIdx.x]), own(order.moved(first, matrix())), p_(product), order_(order) {}

  // The thread's i-th row and j-th column, within the tile.
  __device__ static int own_row(int i) {
    return threadIdx.x / kAcross % kDown * kRowRun + i % kRowRun + i / kRowRun * kDown * kRowRun;
  }
  __device__ static int own_column(int j) {
    return threadIdx.x % kAcross * kColumnRun + j % kColumnRun +
           j / kColumnRun * kAcross * kColumnRun;
  }

  __device__ bool has_results() const {
    return works() && (kMatrices == 1 || matrix() < order_.matrices_from(p_, first));
  }
  __device__ bool has(int row, int column) const {
    return own.row + row < p_.m() && own.column + column < p_.n();
  }
  __device__ int64_t offset(int row, int column) const {
    return (int64_t{own.c_matrix(p_)} * p_.m() + own.row + row) * p_.n() + own.column + column;
  }

  // Every thread of the block must call this.
  __device__ void multiply(Shared& shared, Sums& sums) const {
    APanel a(p_, p_.a, first, first.row, order_, shared.a);
    BPanel b(p_, p_.b, first, first.column, order_, shared.b);
    a.fetch();
    b.fetch();
    // Two buffers are enough: nobody passes step s + 1's barrier before all have read step s.
    for (int left = first.depth(p_), buffer = 0; left > 0; left -= kStep, buffer ^= 1) {
      a.store(buffer);
      b.store(buffer);
      __syncthreads();
      if (left > kStep) {
        a.fetch();
        b.fetch();
      }
      if (works()) add_step(a, b, buffer, sums);
    }
#pragma unroll
    for (int e = 0; e < kOwnRows * kOwnColumns; ++e) {
      float& sum = sums[e / kOwnColumns][e % kOwnColumns];
      sum = end_chain(sum);
    }
  }

  // The tile's corner in the block's first matrix, and in this thread's matrix.
  const Corner first, own;

 private:
  static constexpr int kDown = kRows / kOwnRows, kAcross = kColumns / kOwnColumns;

  __device__ static bool works() { return kWorkers == kThreads || threadIdx.x < kWorkers; }
  __device__ static int matrix() { return kMatrices == 1 ? 0 : threadIdx.x / (kDown * kAcross); }

  __device__ static void add_step(const APanel& a, const BPanel& b, int buffer, Sums& sums) {
#pragma unroll(kOwnRows* kOwnColumns > 4 ? 16 : 64)
    for (int k = 0; k < kStep; ++k) {
      Packed<float, kRowRun> rows[kOwnRows / kRowRun];
      Packed<float, kColumnRun> columns[kOwnColumns / kColumnRun];
#pragma unroll
      for (int i = 0; i < kOwnRows; i += kRowRun)
        rows[i / kRowRun] = a.read(buffer, k, matrix(), own_row(i));
#pragma unroll
      for (int j = 0; j < kOwnColumns; j += kColumnRun)
        columns[j / kColumnRun] = b.read(buffer, k, matrix(), own_column(j));
#pragma unroll
      for (int e = 0; e < kOwnRows * kOwnColumns; ++e) {
        const int i = e / kOwnColumns, j = e % kOwnColumns;
        sums[i][j] = fmaf(rows[i / kRowRun][i % kRowRun], columns[j / kColumnRun][j % kColumnRun],
                          sums[i][j]);
      }
    }
  }

  const Product& p_;
  const FmaOrder& order_;
};

}  // namespace jaxgpu::gemm
