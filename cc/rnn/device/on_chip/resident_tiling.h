// How the resident kernel divides a layer among blocks and warps. The planner and the kernel both
// read their sizes from here.
//
// The recurrent product is sums[m][row] = weights[m][k] operand[k][row], cut into *panels* of 32
// values of m, *slabs* of 64 bytes of k, and *tiles* of up to 8 batch rows. For a block that owns
// U of a layer's H units:
//
//              m                k                 what crosses the cluster
//   forward    its G * U gates  all H units       its h, to every block
//   backward   all H units      its G * U gates   partial sums, each to the unit's owner
//
// Either way a block holds the same part of w_hh, and the traffic does not grow with G.
#pragma once

#include "common/device/instructions.h"
#include "common/device/integer.h"
#include "rnn/device/problem.h"

namespace jaxgpu::rnn {

inline constexpr int kPanelSize = 32;
inline constexpr int kSlabBytes = 64;
inline constexpr int kTileRows = 8;
inline constexpr int kFmaRows = 2;  // The most that a tile has if its product is by FMA.

inline constexpr int kMultiplierWarps = 8;
inline constexpr int kRegisterSlabs = 8;  // 128 registers a thread; the rest go to shared memory.

// A multiplier thread needs up to 168 registers. Where cell warps cannot give up registers, a block
// has few enough cell warps that every thread can have 168.
inline constexpr int kUnmovedRegisters = 168;
constexpr int cell_warps(Instructions instructions) {
  return instructions.can_move_registers() ? 8 : 4;
}
constexpr int on_chip_threads(Instructions instructions) {
  return (kMultiplierWarps + cell_warps(instructions)) * kWarpSize;
}

// Several tiles in flight need mbarriers, as handover.cuh explains.
constexpr int most_tiles(Instructions instructions) { return instructions.has_clusters() ? 4 : 1; }

struct Tiling {
  int width;         // The largest H that this tiling serves.
  int units;         // U. A cluster has width / U blocks.
  int thread_units;  // Adjacent units of one row that a cell thread owns.

  // The accurate kinds of arithmetic are bound by the product, so they gain nothing from tilings
  // with fewer, busier cell threads.
  constexpr bool serves(Arithmetic arithmetic) const {
    return arithmetic == Arithmetic::kTensorCore || thread_units == 2;
  }
};

inline constexpr Tiling kTilings[] = {
    {32, 32, 2},  {64, 64, 2},  {64, 64, 4},  {128, 128, 2}, {128, 128, 4},
    {128, 64, 2}, {128, 32, 2}, {256, 64, 2}, {256, 64, 4},  {256, 32, 2},
    {384, 32, 2}, {512, 32, 2}, {512, 32, 4},
};
inline constexpr int kTilingCount = std::size(kTilings);

struct Geometry {
  int blocks;                        // Blocks in a cluster.
  bool remote_operand, remote_sums;  // Which hand-over crosses the cluster, if either.

  int panels, slabs;  // The size of the block's weights, along m and along k.
  int splits;         // Warps that share a panel, each with its own slabs.
  int multipliers;    // Warps with any work.
  int warp_panels, warp_slabs;
  int held_slabs;  // How many slabs of each of a warp's panels stay in registers.

  int sum_parts;  // Partial sums that a cell thread adds up.
  int sum_pitch;  // Floats from one row of sums to the next.

  // Shared memory holds the weights that registers cannot, and then two stages for each tile.
  static constexpr int kBarrierBytes = 128;
  int spill_bytes, operand_bytes, sum_bytes;

  constexpr int shared_bytes(int tiles) const {
    return spill_bytes + 2 * tiles * (kBarrierBytes + operand_bytes + sum_bytes);
  }
};

constexpr Geometry geometry(Tiling tiling, Pass pass, int gates, int element_bytes) {
  const bool forward = pass == Pass::kForward;
  const int m = forward ? gates * tiling.units : tiling.width;
  const int k = forward ? tiling.width : gates * tiling.units;

  Geometry g = {};
  g.blocks = tiling.width / tiling.units;
  g.remote_operand = g.blocks > 1 && forward;
  g.remote_sums = g.blocks > 1 && !forward;
  g.panels = m / kPanelSize;
  g.slabs = k * element_bytes / kSlabBytes;

  // A split costs a second set of sums, so split only to reach idle tensor cores (there are four)
  // or idle registers, and never where the sums have to travel.
  g.splits = 1;
  for (int more = 2; !g.remote_sums && more * g.panels <= kMultiplierWarps; ++more) {
    const bool wanted = more * g.panels <= 4 || g.slabs / g.splits > kRegisterSlabs;
    if (wanted && g.slabs % more == 0) g.splits = more;
  }
  g.multipliers = std::min(kMultiplierWarps, g.panels * g.splits);
  g.warp_panels = ceil_div(g.panels, kMultiplierWarps);
  g.warp_slabs = g.slabs / g.splits;
  g.held_slabs = std::min(g.warp_slabs, kRegisterSlabs / g.warp_panels);

  g.sum_parts = g.remote_sums ? g.blocks : g.splits;
  // The 4 spreads a warp's stores over the banks. Stores from another block gain nothing by it.
  g.sum_pitch = g.remote_sums ? tiling.units : m + 4;

  g.spill_bytes = g.panels * g.splits * (g.warp_slabs - g.held_slabs) * kPanelSize * kSlabBytes;
  g.operand_bytes = g.slabs * kTileRows * kSlabBytes;
  g.sum_bytes = g.sum_parts * kTileRows * g.sum_pitch * 4;
  return g;
}

// What a launch chooses at run time.
struct Schedule {
  int tiling;      // Index into kTilings.
  int tiles;       // Tiles per cluster. One tile's product overlaps another's cells and exchange.
  int rows;        // Rows per tile. Fewer than 8 wastes tensor-core work but shortens the rest.
  int tile_warps;  // Cell warps that serve a tile.
  Arithmetic arithmetic;

  int64_t clusters_per_layer(const Problem& problem) const {
    return ceil_div(problem.batch, tiles * rows);
  }
};

}  // namespace jaxgpu::rnn
