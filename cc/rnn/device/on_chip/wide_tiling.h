// How the wide kernel divides a layer that no block or cluster can hold. jaxgpu/ffi/rnn.py repeats
// the size of its ring.
//
// A *team* of blocks serves up to 32 rows of one layer at a time, and each block 16 of its units:
//
//              m                  k
//   forward    its G * 16 gates   all H units
//   backward   its 16 units       all G * H gates
//
// So sums never leave a block, and the whole operand goes to every block of the team, through L2.
// Weights are cut into *panels* of 16 values of m, and *slabs* of 32 values of k.
#pragma once

#include "rnn/device/on_chip/resident_tiling.h"

namespace jaxgpu::rnn::wide {

inline constexpr int kUnits = 16;
inline constexpr int kSlabDepth = 32;
inline constexpr int kMaxRows = 32;
// A ring is long if the workspace has room for that. It then needs fewer fences.
inline constexpr int kShortRing = 4, kLongRing = 8;  // Slots.
inline constexpr uint32_t kEmpty = ~0u;  // A word of the ring that nothing has been posted to.

// Only layers with a pitch in this range get a ring. The planner decides which of them fit.
inline constexpr int kLeastPitch = kWarpSize + 1, kMostPitch = 2560;

struct Schedule {
  int rows;  // 8, 16 or 32.
  int teams;
};

// Adjacent units of one row that a cell thread owns.
constexpr int thread_units(int rows, Instructions instructions) {
  return std::max(rows * kUnits / (cell_warps(instructions) * kWarpSize), 2);
}

// The wide kernel multiplies in 16 bits. float32, or a type that the tensor cores lack, becomes
// float16 with scales.
constexpr bool is_scaled(DType type, Instructions instructions) {
  return type == DType::kFloat32 || !instructions.has_mma(type);
}

// What is compiled in: how a multiplier warp spends its registers.
struct Budget {
  int panels;
  int tiles;        // Tiles of 8 rows that a warp multiplies.
  int batch_slabs;  // Slabs of the operand that a warp has in flight at once.
  int held_slabs;   // Slabs whose weights stay in registers. The rest are in shared memory.
  int registers;

  // Floats from one row of sums to the next. The 4 spreads a warp's stores over the banks.
  constexpr int sum_pitch() const { return panels * kUnits + 4; }
};

constexpr Budget budget(Pass pass, int gates, DType type, int tiles, Instructions instructions) {
  const bool forward = pass == Pass::kForward, scaled = is_scaled(type, instructions);
  const int panels = sum_count(pass, gates), registers = forward ? 168 : 160;
  const int batch_slabs = forward ? (scaled ? 4 : 4 + 2 * tiles)
                                  : (tiles == 1 ? 12
                                     : scaled   ? 6
                                                : 8);

  // Weights get the registers that the operand, the sums and everything else leave over.
  const int for_operand = batch_slabs * tiles * (scaled ? 5 : 4);
  const int for_sums = 4 * std::max(panels, 2) * tiles;
  const int for_the_rest = (panels > 1 ? 32 : 44) + (scaled ? 16 : 0);
  const int for_weights = registers - for_operand - for_sums - for_the_rest;

  // The sizes above are tuned for speed on Hopper, where a few time loops spill a word or two.
  // Other GPUs keep fewer slabs in flight wherever their loops would spill.
  const bool is_tight =
      (scaled && batch_slabs > 8) || (!instructions.has_long_mma() && batch_slabs * tiles > 12);
  const int in_flight = is_tight && !instructions.has_wgmma() ? batch_slabs * 3 / 4 : batch_slabs;
  return {panels, tiles, in_flight, std::min(for_weights / (8 * panels), in_flight), registers};
}

// The operand travels in 16 bits. If it is scaled, each block's units of a row have 4 bytes more.
constexpr int slab_row_bytes(bool scaled) { return kSlabBytes + (scaled ? 8 : 0); }

struct Geometry {
  int blocks;  // Blocks in a team. The number is even, so that slabs are whole.
  int slabs;
  int splits;  // Warps that share the slabs. With 32 rows, two sets of them take 16 rows each.
  Budget budget;

  int sum_bytes, weight_bytes;
  int slot_bytes;  // The size of one slot, which holds one team's operand.

  static constexpr int kScaleBytes = 4 * kUnits * 8;  // Two words for each m.
  static constexpr int kHeadBytes = kScaleBytes + 128;
  constexpr int shared_bytes() const { return kHeadBytes + sum_bytes + weight_bytes; }
};

inline Geometry geometry(const Problem& problem, Pass pass, int rows, Instructions instructions) {
  const int gates = problem.gates();
  const bool scaled = is_scaled(problem.dtype, instructions);
  Geometry g = {};
  g.blocks = 2 * ceil_div(problem.pitch, 2 * kUnits);
  g.slabs = g.blocks * kUnits * operand_count(pass, gates) / kSlabDepth;
  g.budget = budget(pass, gates, problem.dtype, std::min(rows / kTileRows, 2), instructions);
  g.splits = kMultiplierWarps * g.budget.tiles * kTileRows / rows;

  const int m = g.budget.panels * kUnits;
  g.sum_bytes = g.splits * rows * g.budget.sum_pitch() * 4;
  g.weight_bytes = std::max(g.slabs - g.splits * g.budget.held_slabs, 0) * m * kSlabDepth * 2;
  g.slot_bytes = g.slabs * rows * slab_row_bytes(scaled);
  return g;
}

// The kernel's second argument.
struct Assignment {
  Schedule schedule;
  Geometry geometry;
  void* rings;
  int ring_slots;
  int layer_jobs;
  int64_t jobs;
};

// Room for short rings for four teams of kMaxRows rows, or for as many teams as fill 160
// multiprocessors. This follows from the shapes alone, and the planner takes only the schedules
// that fit in it.
inline int64_t ring_bytes(const Problem& problem, Pass pass) {
  if (problem.pitch < kLeastPitch || problem.pitch > kMostPitch) return 0;
  const Geometry g = geometry(problem, pass, kMaxRows, {Instructions::kAmpere});
  const int64_t teams = problem.layers() * ceil_div(problem.batch, kMaxRows);
  return std::min<int64_t>(teams, std::max(160 / g.blocks, 4)) * kShortRing * g.slot_bytes;
}

inline int64_t job_count(const Problem& problem, int rows) {
  return problem.layers() * ceil_div(problem.batch, rows);
}

}  // namespace jaxgpu::rnn::wide
