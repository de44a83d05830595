// What the host and the product's kernels must agree on: each kernel's sizes and its arguments.
#pragma once

#include "common/device/instructions.h"
#include "common/device/tensor_map.h"
#include "gemm/device/fma_tiling.h"
#include "gemm/device/problem.h"
#include "gemm/device/tiling.h"

namespace jaxgpu::gemm {

// Threads per block, for every kernel that does not say otherwise.
inline constexpr int kThreads = 256;
inline constexpr int kGroupThreads = 4 * kWarpSize;

// The passes before a product.

inline constexpr int kSquareSide = 64;

struct Packing {
  Operand from, to;
  void* survey;
  bool sealed = false;
  // Optional: a flag for each matrix, set if it is to be left alone.
  const uint8_t* done = nullptr;
};

struct Jobs {
  Packing packings[2];
  int64_t first_blocks;  // The blocks that serve the first packing.
  int parts;
  bool ends_at_the_start;  // Whether a survey runs backwards, to leave the first values of k in L2.
};

// An image is cut into runs of values, which its `parts` blocks take in turn.
struct Images {
  Packing packing;
  int count, parts;  // Images in each matrix, and blocks for each image.
  int64_t values;
};

// The products.

// Which part of C some work belongs to, and which part of K.
struct Corner {
  int batch, split, row, column;

  int c_matrix(const Product& p) const { return batch * p.splits.count + split; }
  int first_k(const Product& p) const { return split * p.splits.depth; }
  int depth(const Product& p) const { return std::min(p.splits.depth, p.k() - first_k(p)); }
};

// Numbers the tiles so that those in flight together form a squarish patch, and share lines in L2.
struct TileOrder {
  static constexpr uint32_t kBand = 8;  // Tiles from the top of a patch to its bottom.
  uint32_t rows, columns, down, across, splits;
  int64_t count;

  TileOrder(const Product& p, int tile_rows, int tile_columns)
      : rows(tile_rows),
        columns(tile_columns),
        down(ceil_div(p.m(), rows)),
        across(ceil_div(p.n(), columns)),
        splits(p.splits.count),
        count(int64_t{p.batch} * splits * down * across) {}

  Corner operator[](uint32_t index) const {
    const uint32_t c_matrix = index / (down * across), tile = index % (down * across);
    const uint32_t top = tile / (kBand * across) * kBand, in_band = tile - top * across;
    const uint32_t height = std::min(kBand, down - top);
    return {int(c_matrix / splits), int(c_matrix % splits), int((top + in_band % height) * rows),
            int(in_band / height * columns)};
  }
};

// Numbers the blocks of an FMA kernel. If a block has several matrices, they follow each other in
// the batch or are splits of one product, whichever there are more of.
struct FmaOrder {
  int rows, columns, batch_step, split_step;
  int k_stride;  // The distance in k between a block's matrices. Zero unless they are splits.
  int down, across, splits;
  int64_t count;

  FmaOrder(const Product& p, const FmaTiling& tiling)
      : rows(tiling.rows),
        columns(tiling.columns),
        batch_step(p.splits.count > p.batch ? 1 : tiling.matrices),
        split_step(tiling.matrices / batch_step),
        k_stride(split_step > 1 ? p.splits.depth : 0),
        down(ceil_div(p.m(), rows)),
        across(ceil_div(p.n(), columns)),
        splits(ceil_div(p.splits.count, split_step)),
        count(ceil_div(p.batch, batch_step) * splits * down * across) {}

  Corner operator[](uint32_t index) const {
    const uint32_t band = index / across, matrix = band / down;
    return {int(matrix / splits * batch_step), int(matrix % splits * split_step),
            int(band % down * rows), int(index % across * columns)};
  }
  Corner moved(Corner corner, int matrices) const {
    corner.split += k_stride ? matrices : 0;
    corner.batch += k_stride ? 0 : matrices;
    return corner;
  }
  int matrices_from(const Product& p, Corner corner) const {
    return k_stride ? p.splits.count - corner.split : p.batch - corner.batch;
  }
};

// For the stencil kernel: a block's rows, and the most that K and N may be.
inline constexpr int kStencilRows = 4 * kThreads, kStencilDepth = 64, kStencilColumns = 4;

// The kernel for few rows. Each row in its shared memory has 16 bytes of padding.
struct FewRows {
  static constexpr int kConverters = 256, kThreads = kGroupThreads + kConverters;
  static constexpr int kColumns = 32, kDepth = 64;
  static constexpr int kBBytes = kDepth * (4 * kColumns + 16);

  int planes, strips, piece_bytes;

  constexpr int steps() const { return kDepth * piece_bytes / 32; }
  constexpr int a_pitch() const { return kDepth * piece_bytes + 16; }
  constexpr int ring_start() const { return 2 * planes * kColumns * kDepth * piece_bytes; }
  constexpr int stage_bytes() const { return kBBytes + planes * 16 * strips * a_pitch(); }
};

inline constexpr int kVastDepth = kBlockBytes / 4, kVastStages = 3;

inline constexpr int kMmaSide = 128, kMmaLineBytes = 64;
inline constexpr int kMmaOriginBytes = kMmaSide * sizeof(Patches::Place);
constexpr int mma_stage_bytes(int planes) { return 2 * planes * kMmaSide * kMmaLineBytes; }
// How many halves of a stage the mma kernel adds up before the main sum leaves the tensor core.
// Either way that takes two instructions.
constexpr int mma_run(Instructions instructions) { return instructions.has_long_mma() ? 2 : 1; }

inline constexpr int kSteps = kBlockBytes / 32;  // Instructions along k in a stage.

// A panel is loaded in halves, so that two blocks can share the work: half of the lines if it is
// k-major, and otherwise half of k.
constexpr int half_panel_rows(bool k_major, int lines) { return k_major ? lines / 2 : 32; }

struct WgmmaArgs {
  TensorMap a, b, c;
  bool has_c_map;  // False if C's rows are unaligned.
  Product product;
  Schedule schedule;
  TileOrder order;  // Its tiles are those of whole clusters.
};

}  // namespace jaxgpu::gemm
