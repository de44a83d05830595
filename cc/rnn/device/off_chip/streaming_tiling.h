// How the streaming kernel divides a step. jaxgpu/ffi/rnn.py repeats the size of its scratch.
//
// Tiles are as in stepwise_tiling.h. A *stripe* is the tiles that have the same rows of one layer.
// A tile reads nothing but what its own stripe wrote in the round before, so stripes never wait for
// each other.
#pragma once

#include "common/device/tensor_map.h"
#include "rnn/device/off_chip/stepwise_tiling.h"

namespace jaxgpu::rnn::streaming {

inline constexpr int kGroupThreads = 4 * kWarpSize;
inline constexpr int kCellThreads = 2 * kGroupThreads;
inline constexpr int kThreadUnits = 4;
inline constexpr int kCellsAtOnce = kCellThreads * kThreadUnits;

inline constexpr int kLeastRows = 64, kMostRows = 128;
inline constexpr int kLeastM = 32, kMostM = 128, kLeastUnits = 16;
inline constexpr int kMostSplits = 8;
inline constexpr int kDepthBytes = 128;  // Bytes of k in one stage.
inline constexpr int kMostStages = 12;
inline constexpr int kBarrierBytes = 16 * kMostStages + 32;
inline constexpr int kCounterBytes = 32;  // Each counter has a cache sector to itself.
inline constexpr int kTransposeSide = 64, kTransposeThreads = 256;

struct Schedule {
  int rows, units;
  int splits;  // Blocks in a cluster. They share out a tile's k, and then its rows.
  int band;    // Stripes that run side by side, so that they share each fetch of the weights.
};

struct Geometry : Schedule {
  int m;
  int turns;  // Stages that make up k.
  int stages;
  int64_t down, stripes, across;  // Stripes in a layer, stripes in all, and tiles in a stripe.

  constexpr int weight_bytes() const { return m * kDepthBytes; }
  constexpr int stage_bytes() const { return (m + rows) * kDepthBytes; }
  constexpr int sum_row_bytes() const { return (m + 31) / 32 * 128; }
  constexpr int sum_bytes() const { return rows * sum_row_bytes(); }
  constexpr int shared_bytes() const {
    return sum_bytes() + stages * stage_bytes() + kBarrierBytes;
  }
  constexpr int64_t tiles() const { return stripes * across; }
};

inline Geometry geometry(const Problem& p, Pass pass, Schedule schedule, int shared_bytes) {
  const int gates = p.gates(), panels = sum_count(pass, gates);
  Geometry g = {schedule, panels * schedule.units, 0, 0, 0, 0, 0};
  g.turns = ceil_div(int64_t{p.pitch} * gates / panels * size_of(p.dtype), kDepthBytes);
  g.stages = std::min((shared_bytes - g.shared_bytes()) / g.stage_bytes(), kMostStages);
  g.down = ceil_div(p.batch, g.rows);
  g.stripes = p.layers() * g.down;
  g.across = ceil_div(p.pitch, g.units);
  return g;
}

// The kernel's second argument.
struct Launch {
  TensorMap weights, operand;
  // The operand's map for a last stripe that is not full, since TMA is slower to zero-fill a row
  // than to load one. The stale rows in the rest of a stage give sums that nobody uses.
  TensorMap short_operand;
  Geometry geometry;
  void* h;             // The operand's two copies, if it is in the scratch.
  uint32_t* counters;  // For each stripe, how many tasks its blocks have ended. They may wrap.
  float* d_bias;       // Moved here from the arguments, since a thread first adds up its own rows.
};

// The parts of the scratch, in order. Each size is a multiple of 32 bytes.
struct ScratchBytes {
  int64_t transposed_weights, h, counters;

  ScratchBytes(const Problem& p, Pass pass)
      : transposed_weights(pass == Pass::kForward
                               ? p.layers() * p.gates() * p.pitch * p.pitch * size_of(p.dtype)
                               : 0),
        h(stepwise::scratch_bytes(p, pass)),
        counters(p.layers() * ceil_div(p.batch, kLeastRows) * kCounterBytes) {}

  int64_t total() const { return transposed_weights + h + counters; }

  std::byte* h_in(void* scratch) const {
    return static_cast<std::byte*>(scratch) + transposed_weights;
  }
  uint32_t* counters_in(void* scratch) const {
    return reinterpret_cast<uint32_t*>(h_in(scratch) + h);
  }
};

}  // namespace jaxgpu::rnn::streaming
