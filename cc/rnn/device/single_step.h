// How the single-step kernel divides its work. A block has 32 units of up to 32 rows.
#pragma once

#include "rnn/device/on_chip/resident_tiling.h"

namespace jaxgpu::rnn::single {

inline constexpr int kWarps = 16, kThreads = kWarps * kWarpSize;
inline constexpr int kThreadUnits = 2;
inline constexpr int kMostTiles = kThreads * kThreadUnits / (kPanelSize * kTileRows);

// The input of a step that has no projection yet.
struct Input {
  const void* x;     // [N, B, D]
  const void* w_ih;  // [N, D, G, H]
  int features;      // D, a multiple of kUnitAlignment.
};

// A warp takes one gate of one of the two products, and shares its k with so many warps.
constexpr int splits(int gates) { return kWarps / (2 * gates); }

// The sums lie as [product][split][row][gate][unit]. The 4 spreads a warp's stores over the banks.
constexpr int sum_pitch(int gates) { return gates * kPanelSize + 4; }
constexpr int shared_bytes(int gates, int tiles) {
  return 2 * splits(gates) * tiles * kTileRows * sum_pitch(gates) * sizeof(float);
}

}  // namespace jaxgpu::rnn::single
