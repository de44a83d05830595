// A warp's results as tensor cores leave them, and what remains to be done with them.
#pragma once

#include "common/device/memory.cuh"
#include "common/device/pieces.cuh"
#include "gemm/device/formats.cuh"
#include "gemm/device/launches.h"

namespace jaxgpu::gemm {

// 16 rows of results. Lane 4g + q has, in `sums[4j + 2h + e]`, row g + 8h and column 8j + 2q + e.
template <int kColumns>
struct Strip {
  static constexpr int kSize = kColumns / 2;
  float sums[kSize];

  __device__ static int row(int h) { return threadIdx.x % kWarpSize / 4 + 8 * h; }
  __device__ static int column(int j) { return 8 * j + threadIdx.x % 4 * 2; }

  template <class Out>
  __device__ Packed<Out, 2> pair(int j, int h) const {
    return Packed<Out, 2>::from([&](int e) { return sums[4 * j + 2 * h + e]; });
  }

  __device__ void join(const Strip& cross) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) sums[i] = join_sums(sums[i], cross.sums[i]);
  }

  // Undoes the scaling of the lines. If B is not ready, the results become NaN.
  template <class F>
  __device__ void finish(const Product& p, Corner corner) {
    const float validity = p.ready.holds(p.b.index(corner.batch)) ? 1.f : NAN;
    const LineScale *rows = p.a.scales(corner.batch), *columns = p.b.scales(corner.batch);
    const auto row_root = [&](int h) {
      return F::kScaled ? rows[p.scale_of(min(corner.row + row(h), p.m() - 1))].root() : 1;
    };
    const float row_roots[] = {row_root(0) * validity, row_root(1) * validity};
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if constexpr (F::kScaled) {
        const float root = row_roots[i / 2 % 2] *
                           columns[min(corner.column + column(i / 4) + i % 2, p.n() - 1)].root();
        sums[i] = sums[i] * root * root;
      } else {
        sums[i] *= validity;
      }
    }
  }

  // Stores straight to global memory, for any N.
  template <class Out>
  __device__ void store(const Product& p, Corner corner) const {
    const int columns_left = p.n() - corner.column - column(0);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int my_row = corner.row + row(h);
      if (my_row >= p.m()) continue;
      Out* to = static_cast<Out*>(p.c) + (int64_t{corner.c_matrix(p)} * p.m() + my_row) * p.n() +
                corner.column + column(0);
      if (p.n() % 2 == 0) {
#pragma unroll
        for (int j = 0; j < kColumns / 8; ++j) {
          store_if(8 * j < columns_left, pair<Out>(j, h), to + 8 * j);
        }
      } else {
#pragma unroll
        for (int i = 0; i < kColumns / 4; ++i) {
          const int j = i / 2, e = i % 2;
          if (8 * j + e < columns_left) to[8 * j + e] = Out(sums[4 * j + 2 * h + e]);
        }
      }
    }
  }
};

// Calls visit(Out{}). A result is float32, or of its operands' own 16-bit type.
template <class F, class Visit>
__device__ void with_result_type(const Product& p, Visit visit) {
  if constexpr (!F::kTwoPieces && sizeof(typename F::T) == 2) {
    if (p.c_type != DType::kFloat32) return visit(typename F::T{});
  }
  visit(float{});
}

}  // namespace jaxgpu::gemm
