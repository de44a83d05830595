// The tiles of the FMA kernels. They all give the same bits, so the planner's choice may depend on
// any of the product's sizes.
#pragma once

#include "gemm/device/problem.h"

namespace jaxgpu::gemm {

// Every number is a power of two.
struct FmaTiling {
  int rows, columns;
  int own_rows, own_columns;  // The results of one thread.
  int step;                   // The values of k that are loaded at once.
  int threads;                // All of them load, even if fewer have results.
  // A block takes the same tile of this many products, or splits of one.
  int matrices = 1;
  // A thread's lines come in runs of up to this many. Long runs are quick to read from shared
  // memory, and short ones are quick to store where rows are unaligned.
  int run = 4;

  constexpr int row_run() const { return std::min(own_rows, run); }
  constexpr int column_run() const { return std::min(own_columns, run); }
  constexpr int workers() const { return matrices * rows / own_rows * columns / own_columns; }
  constexpr int loads(int lines) const { return ceil_div(matrices * lines * step, threads); }
  constexpr int shared_bytes() const { return 2 * step * (matrices * (rows + columns) + 8) * 4; }

  // The blocks that a multiprocessor has registers for.
  constexpr int blocks() const {
    const int values = own_rows * own_columns + own_rows + own_columns;
    const int registers = round_up(values + loads(rows) + loads(columns) + 32, 16);
    return std::min((1 << 16) / registers, 1024) / threads;
  }
};

inline constexpr FmaTiling kFmaTilings[] = {
    // For products that are bound by arithmetic.
    {128, 128, 8, 8, 8, 256},
    {64, 64, 8, 8, 16, 64},
    {64, 64, 8, 4, 16, 128},
    {64, 64, 4, 4, 32, 256},
    {128, 32, 8, 4, 16, 128},
    {32, 32, 4, 4, 16, 64},
    // For few columns, or few rows.
    {128, 16, 4, 4, 16, 128},
    {128, 4, 1, 4, 16, 128},
    {256, 4, 2, 4, 4, 128},
    {128, 1, 1, 1, 16, 128},
    {16, 128, 4, 4, 16, 128},
    {4, 128, 4, 1, 16, 128},
    // For short sums, whose time goes into storing the results.
    {256, 8, 8, 1, 4, 256, 1, 1},
    {32, 32, 8, 1, 4, 128, 1, 1},
    {4, 32, 4, 1, 4, 256, 8, 1},
    // With long steps, for sums that are too few to hide the latency of memory.
    {16, 32, 2, 2, 64, 128},
    {16, 16, 2, 2, 64, 128},
    {8, 32, 2, 1, 128, 256},
    {32, 4, 1, 1, 128, 256},
    {4, 32, 1, 1, 128, 256},
    {32, 1, 1, 1, 128, 256},
    {4, 4, 1, 1, 256, 128},
    // For many small products.
    {16, 16, 4, 2, 16, 128, 4},
    {8, 8, 2, 2, 16, 128, 8},
    {4, 4, 2, 2, 4, 128, 32},
    {16, 1, 1, 1, 16, 128, 8},
    {1, 16, 1, 1, 16, 128, 8},
    {1, 1, 1, 1, 32, 256, 64},
    {1, 1, 1, 1, 4, 256, 256},
};
inline constexpr int kFmaTilingCount = std::size(kFmaTilings);

}  // namespace jaxgpu::gemm
