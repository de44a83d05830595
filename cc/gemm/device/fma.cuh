// Products without tensor cores: "ieee" and thin products on any GPU, and any mode that the tensor
// cores lack, or would be slower in.
#pragma once

#include "common/device/memory.cuh"
#include "gemm/device/fma_tile.cuh"

namespace jaxgpu::gemm {

template <class Out, class Tile>
__device__ void store_sums(const Product& p, const Tile& tile, const typename Tile::Sums& sums) {
  constexpr int kRun = Tile::kColumnRun;
  const bool ready = p.ready.holds(p.b.index(tile.own.batch));
#pragma unroll
  for (int e = 0; e < Tile::kOwnRows * Tile::kOwnColumns; e += kRun) {
    const int i = e / Tile::kOwnColumns, j = e % Tile::kOwnColumns;
    const int row = Tile::own_row(i), column = Tile::own_column(j);
    const auto value = [&](int n) { return ready ? sums[i][j + n] : NAN; };
    Out* to = static_cast<Out*>(p.c) + tile.offset(row, column);
    if (p.n() % kRun == 0) {
      store_if(tile.has(row, column), Packed<Out, kRun>::from(value), to);
    } else {
#pragma unroll
      for (int n = 0; n < kRun; ++n) {
        if (tile.has(row, column + n)) to[n] = Out(value(n));
      }
    }
  }
}

template <class Tile>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kBlocks)
    fma_kernel(const __grid_constant__ Product p, const __grid_constant__ FmaOrder order) {
  using T = typename Tile::Reading::Stored;
  __shared__ typename Tile::Shared shared;
  const Tile tile(p, order);
  typename Tile::Sums sums = {};
  tile.multiply(shared, sums);

  if (!tile.has_results()) return;
  if (std::is_same_v<T, float> || p.c_type == DType::kFloat32) {
    store_sums<float>(p, tile, sums);
  } else {
    store_sums<T>(p, tile, sums);
  }
}

}  // namespace jaxgpu::gemm
