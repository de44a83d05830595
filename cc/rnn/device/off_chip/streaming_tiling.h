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
inline constexpr int kLeastStages = 3, kMostStages = 12;
inline constexpr int kBarrierBytes = 16 * kMostStages + 40;
inline constexpr int kCounterBytes = 32;  // Each counter has a cache sector to itself.
inline constexpr int kTransposeSide = 64, kTransposeThreads = 256;

struct Schedule {
  int rows, units;
  int splits;  // Blocks in a cluster, a power of two. They share out a tile's k, and then its rows.
  int band;    // Stripes that run side by side, so that they share each fetch of the weights.
  // Whether a block loads its weights only once. All its tiles must then have the same units.
  bool keeps_weights;
};

struct Geometry : Schedule {
  int m;
  int turns, input_turns;  // Stages that make up k, in the recurrent product and a folded one.
  int stages;
  int64_t kept_bytes;             // Of the weights that a block keeps.
  int64_t down, stripes, across;  // Stripes in a layer, stripes in all, and tiles in a stripe.

  constexpr int weight_bytes() const { return m * kDepthBytes; }
  constexpr int operand_offset() const { return keeps_weights ? 0 : weight_bytes(); }
  constexpr int stage_bytes() const { return operand_offset() + rows * kDepthBytes; }
  constexpr int sum_row_bytes() const { return (m + 31) / 32 * 128; }
  constexpr int sum_bytes() const { return rows * sum_row_bytes(); }
  constexpr int64_t shared_bytes() const {
    return sum_bytes() + kept_bytes + stages * stage_bytes() + kBarrierBytes;
  }
  constexpr int64_t tiles() const { return stripes * across; }

  // How many clusters to launch, of those that can run at once. Tiles are dealt to them in turn, so
  // this is zero if no number of them would keep to the same weights.
  constexpr int64_t clusters(int at_once) const {
    if (tiles() <= at_once) return tiles();
    return !keeps_weights ? at_once : stripes == down ? at_once / across * across : 0;
  }
};

inline Geometry geometry(const Problem& p, Pass pass, Schedule schedule, int shared_bytes) {
  const int gates = p.gates(), panels = sum_count(pass, gates);
  Geometry g = {schedule, panels * schedule.units, 0, 0, 0, 0, 0, 0, 0};
  g.turns = ceil_div(int64_t{p.pitch} * gates / panels * size_of(p.dtype), kDepthBytes);
  g.input_turns = ceil_div(int64_t{p.inputs} * size_of(p.dtype), kDepthBytes);
  const int64_t block_turns = ceil_div(g.turns, g.splits) + ceil_div(g.input_turns, g.splits);
  g.kept_bytes = g.keeps_weights ? block_turns * g.weight_bytes() : 0;
  g.stages =
      std::clamp<int64_t>((shared_bytes - g.shared_bytes()) / g.stage_bytes(), 0, kMostStages);
  g.down = ceil_div(p.batch, g.rows);
  g.stripes = p.layers() * g.down;
  g.across = ceil_div(p.pitch, g.units);
  return g;
}

// The two matrices of one product.
struct Maps {
  TensorMap weights, operand;
  // The operand's map for a last stripe that is not full, since TMA is slower to zero-fill a row
  // than to load one. The stale rows in the rest of a stage give sums that nobody uses.
  TensorMap short_operand;
};

// The kernel's second argument.
struct Launch {
  Maps recurrent, input;
  Geometry geometry;
  Divisor band_tiles, down;  // A division instruction would take as long as several stages.
  void* h;                   // The operand's two copies, if it is in the scratch.
  uint32_t* counters;  // For each stripe, how many tasks its blocks have ended. They may wrap.
  float* d_bias;       // Moved here from the arguments, since a thread first adds up its own rows.
};

// The parts of the scratch, in order. Each size is a multiple of 32 bytes.
struct ScratchBytes {
  int64_t w_hh, w_ih, h, counters;  // The weights are transposed copies.

  ScratchBytes(const Problem& p, Pass pass)
      : w_hh(pass == Pass::kForward ? p.layers() * p.gates() * p.pitch * p.pitch * size_of(p.dtype)
                                    : 0),
        w_ih(p.layers() * p.gates() * p.pitch * p.inputs * size_of(p.dtype)),
        h(stepwise::scratch_bytes(p, pass)),
        counters(p.layers() * ceil_div(p.batch, kLeastRows) * kCounterBytes) {}

  int64_t total() const { return w_hh + w_ih + h + counters; }

  std::byte* w_ih_in(void* scratch) const { return static_cast<std::byte*>(scratch) + w_hh; }
  std::byte* h_in(void* scratch) const { return w_ih_in(scratch) + w_ih; }
  uint32_t* counters_in(void* scratch) const {
    return reinterpret_cast<uint32_t*>(h_in(scratch) + h);
  }
};

}  // namespace jaxgpu::rnn::streaming
