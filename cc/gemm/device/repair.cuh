// After a product in two pieces: finds the results that cannot be trusted, and redoes them by FMA.
//
// Two kinds of result are suspect. An inf or NaN may come from the pieces themselves, so none is
// believed. And in a wide line, each scaled value may be off by 2^-36, which with the neglected low
// product costs a term under 2^-20. For two wide lines that is K 2^-19 in all: at most K 2^-26 of
// any scaled result from 2^7 up, or a quarter of what "highest" promises. Smaller results are
// redone.
//
// If K is split, all this holds for each split's sum alone, and so only the suspect splits are
// redone. Where a line has an inf or a NaN, the split that holds it settles the total, and the
// other splits do not matter.
//
// In a convolution, a row has the scale and the flags of its whole image or channel. An inf or NaN
// there spoils the scale even of rows that never read it, so those rows are checked in every mode.
//
// Whether a result is redone depends only on its own two lines, and both ways of redoing it give
// the same bits, so rows stay independent. Most blocks find no suspect line, and leave without
// reading C.
#pragma once

#include "common/device/pieces.cuh"
#include "gemm/device/fma_tile.cuh"
#include "gemm/device/launches.h"

namespace jaxgpu::gemm {

constexpr float kLeastTrusted = 128.f;

constexpr int kSingleLoads = 8, kSingleStep = kSingleLoads * kWarpSize;

template <bool kGathers>
__device__ bool is_spoiled(const Product& p, float c, LineScale row, LineScale column) {
  if (p.has_vast_pass && row.vast() && column.vast()) return false;
  if (!isfinite(c)) return row.huge() || column.huge();
  if (column.infinite() || (row.infinite() && !kGathers)) return false;
  const bool bounded = p.mode == Mode::kHighest || (kGathers && row.huge());
  if (!bounded || !(row.wide() || column.wide()) || row.zero() || column.zero()) return false;
  const double root = double{row.root()} * column.root();
  return fabsf(c) < kLeastTrusted * root * root;
}

__device__ float element(const Operand& operand, int batch, int64_t line, int64_t k) {
  const std::byte* row = operand.matrix(batch) + (operand.k_major ? line : k) * operand.pitch;
  return __ldg(reinterpret_cast<const float*>(row) + (operand.k_major ? k : line));
}

// One result, by a whole warp: the lanes share the loading, and each runs the same chain of FMAs.
template <bool kGathers>
__device__ float redo_single(const Product& p, Corner at, float (&staged)[2][kSingleStep]) {
  const int lane = threadIdx.x % kWarpSize, end = at.first_k(p) + at.depth(p);
  float a[kSingleLoads], b[kSingleLoads], sum = 0;
  const auto fetch = [&](int first_k) {
#pragma unroll
    for (int i = 0; i < kSingleLoads; ++i) {
      const int k = first_k + i * kWarpSize + lane;
      if constexpr (kGathers) {
        a[i] = p.patches.value<float>(k < end, p.a.matrix(at.batch), p.line_place(at.row),
                                      p.k_place(k));
      } else {
        a[i] = k < end ? element(p.a, at.batch, at.row, k) : 0;
      }
      b[i] = k < end ? element(p.b, at.batch, at.column, k) : 0;
    }
  };

  fetch(at.first_k(p));
  for (int first_k = at.first_k(p); first_k < end; first_k += kSingleStep) {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kSingleLoads; ++i) {
      staged[0][i * kWarpSize + lane] = a[i];
      staged[1][i * kWarpSize + lane] = b[i];
    }
    __syncwarp();
    fetch(first_k + kSingleStep);
    for (int k = 0; k < min(kSingleStep, end - first_k); k += 16) {
      const auto x = Packed<float, 16>::load(&staged[0][k]);
      const auto y = Packed<float, 16>::load(&staged[1][k]);
#pragma unroll
      for (int i = 0; i < 16; ++i) sum = fmaf(x[i], y[i], sum);
    }
  }
  return end_chain(sum);
}

// `p` has the dense operands.
template <class Tile>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kBlocks)
    repair_kernel(const __grid_constant__ Product p, const __grid_constant__ Operand packed_a,
                  const __grid_constant__ Operand packed_b,
                  const __grid_constant__ FmaOrder order) {
  constexpr int kOwn = Tile::kOwnRows * Tile::kOwnColumns, kWarps = Tile::kThreads / kWarpSize;
  // With more results than this to redo, it is cheaper to redo the whole tile.
  constexpr int kMostSingles = std::max(Tile::kRows * Tile::kColumns / 256, kWarps);
  static_assert(Tile::kMatrices == 1);
  union Scratch {
    typename Tile::Shared tile;
    float singles[kWarps][2][kSingleStep];
  };
  __shared__ Scratch scratch;
  __shared__ int count;
  __shared__ uint16_t singles[kMostSingles];

  const Tile tile(p, order);
  const Corner corner = tile.own;
  float* c = static_cast<float*>(p.c);

  // A line past an edge is replaced by the last line, so that no load needs a branch.
  const auto inside_row = [&](int row) { return min(row, p.m() - 1 - corner.row); };
  const auto inside_column = [&](int column) { return min(column, p.n() - 1 - corner.column); };
  const auto row_scale = [&](int row) {
    row = corner.row + inside_row(row);
    return packed_a.scales(corner.batch)[Tile::kGathers ? p.scale_of(row) : row];
  };
  const auto column_scale = [&](int column) {
    return packed_b.scales(corner.batch)[corner.column + inside_column(column)];
  };

  // Look at the tile's lines.
  bool suspect = false, done = p.has_vast_pass;
#pragma unroll
  for (int first = 0; first < Tile::kRows + Tile::kColumns; first += Tile::kThreads) {
    const int i = min(first + threadIdx.x, Tile::kRows + Tile::kColumns - 1);
    const LineScale scale = i < Tile::kRows ? row_scale(i) : column_scale(i - Tile::kRows);
    suspect |= scale.huge() || (p.mode == Mode::kHighest && scale.wide());
    done &= scale.vast();
  }
  if (threadIdx.x == 0) count = 0;
  if (!__syncthreads_or(suspect) || __syncthreads_and(done)) return;
  if (!p.ready.holds(p.b.index(corner.batch))) return;

  // Look at its results.
  const auto own_row = [](int e) { return Tile::own_row(e / Tile::kOwnColumns); };
  const auto own_column = [](int e) { return Tile::own_column(e % Tile::kOwnColumns); };
  uint64_t spoiled = 0;
#pragma unroll 16
  for (int e = 0; e < kOwn; ++e) {
    const int row = own_row(e), column = own_column(e);
    const float result = c[tile.offset(inside_row(row), inside_column(column))];
    const bool bad = is_spoiled<Tile::kGathers>(p, result, row_scale(row), column_scale(column));
    spoiled |= uint64_t{bad && tile.has_results() && tile.has(row, column)} << e;
  }
  int slot = spoiled ? atomicAdd(&count, __popcll(spoiled)) : 0;
  for (uint64_t rest = spoiled; rest && slot < kMostSingles; rest &= rest - 1) {
    const int e = __ffsll(rest) - 1;
    singles[slot++] = own_row(e) * Tile::kColumns + own_column(e);
  }
  __syncthreads();

  // Redo them.
  if (count <= kMostSingles) {
    const int warp = threadIdx.x / kWarpSize;
    for (int i = warp; i < count; i += kWarps) {
      const int row = singles[i] / Tile::kColumns, column = singles[i] % Tile::kColumns;
      const Corner at = {corner.batch, corner.split, corner.row + row, corner.column + column};
      const float sum = redo_single<Tile::kGathers>(p, at, scratch.singles[warp]);
      if (threadIdx.x % kWarpSize == 0) c[tile.offset(row, column)] = sum;
    }
  } else {
    typename Tile::Sums sums = {};
    tile.multiply(scratch.tile, sums);
#pragma unroll
    for (int e = 0; e < kOwn; ++e) {
      const float sum = sums[e / Tile::kOwnColumns][e % Tile::kOwnColumns];
      if (spoiled >> e & 1) c[tile.offset(own_row(e), own_column(e))] = sum;
    }
  }
}

}  // namespace jaxgpu::gemm
