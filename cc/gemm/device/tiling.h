// The tiles of the wgmma kernel. The planner and the kernel both read their sizes from here.
#pragma once

#include "gemm/device/problem.h"

namespace jaxgpu::gemm {

inline constexpr int kGroupRows = 64;    // A warpgroup's share of a tile.
inline constexpr int kBlockBytes = 128;  // Bytes of each line in one stage.

// A caller may ask for a ring of any of these depths. By default it is as deep as fits.
inline constexpr int kMinStages = 2, kMaxStages = 6;
inline constexpr int kBarrierBytes = 2 * kMaxStages * 8;

// Results leave through two buffers a warp, each of 16 rows.
inline constexpr int kOutputBufferBytes = 16 * kBlockBytes;

struct Tile {
  int rows, columns;

  constexpr int groups() const { return rows / kGroupRows; }
  constexpr int stage_bytes(int planes) const { return planes * (rows + columns) * kBlockBytes; }
  constexpr int output_bytes() const { return groups() * 4 * 2 * kOutputBufferBytes; }
  constexpr int shared_bytes(int planes, int stages, bool gathers) const {
    const int origins = gathers ? rows * sizeof(Patches::Place) : 0;
    return output_bytes() + stages * stage_bytes(planes) + kBarrierBytes + origins;
  }

  // A product in two pieces keeps three sums for each result, and a thread has registers for 192.
  // Three consumers leave the producer too few registers to gather.
  constexpr bool serves(int planes, bool gathers) const {
    return (planes == 1 || columns <= 128) && !(gathers && groups() > 2);
  }
};

// There are several large tiles to choose from, since a last wave of tiles costs as much as a full
// one, however few it has.
inline constexpr Tile kTiles[] = {{128, 256}, {192, 192}, {128, 192},
                                  {128, 128}, {128, 64},  {64, 64}};
inline constexpr int kTileCount = std::size(kTiles);

// What a launch chooses at run time. None of it changes a result's bits.
struct Schedule {
  int tile;  // Index into kTiles.
  int stages;
  int cluster;  // 1, or 2 blocks that lie one above the other and share the loading of B.
};

}  // namespace jaxgpu::gemm
