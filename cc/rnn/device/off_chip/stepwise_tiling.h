// How the stepwise kernel divides a step. The planner and the kernel both read their sizes here.
//
// The recurrent product is sums[row][m] = operand[row][k] weights[k][m], and a *tile* is a
// rectangle of rows and units:
//
//              m                 k
//   forward    its units' gates  all H units
//   backward   its units         all G * H gates
#pragma once

#include "common/device/divisor.h"
#include "common/device/instructions.h"
#include "rnn/device/problem.h"

namespace jaxgpu::rnn::stepwise {

inline constexpr int kWarps = 8;
inline constexpr int kThreads = kWarps * kWarpSize;

// Tensor cores have tiles of 16, 32, 64 and 128 rows. FMA has one, of 16.
inline constexpr int kLeastRows = 16, kMostRows = 128;

struct Schedule {
  Arithmetic arithmetic;
  int rows;
  bool cooperative = true;  // Otherwise each round is a launch, and no block waits for another.
};

struct Geometry {
  int rows, units;
  int panels;          // Runs of `units` values that make up m.
  int splits;          // Sets of warps that share out k. Each leaves its own sums.
  int blocks_at_once;  // Blocks on one multiprocessor: two where the registers allow.

  // On tensor cores: the warps of a set, and a ring of stages that each hold a stretch of k.
  int warps_across, warps_down;
  int depth_bytes, stages;

  constexpr int m() const { return panels * units; }
  constexpr int weight_bytes() const { return m() * depth_bytes; }
  constexpr int stage_bytes() const { return weight_bytes() + rows * depth_bytes; }

  // The sums, as [split][row][m], reuse the ring's memory. The 4 spreads stores over the banks.
  constexpr int sum_pitch() const { return m() + 4; }
  constexpr int shared_bytes() const {
    return std::max(stages * stage_bytes(), splits * rows * sum_pitch() * 4);
  }

  int64_t tiles(const Problem& problem) const {
    return problem.layers() * ceil_div(problem.batch, rows) * ceil_div(problem.pitch, units);
  }
};

constexpr Geometry geometry(Schedule schedule, Pass pass, int gates, Instructions instructions) {
  Geometry g = {};
  g.rows = schedule.rows;
  g.panels = sum_count(pass, gates);
  g.blocks_at_once = schedule.arithmetic == Arithmetic::kTensorCore && g.rows != 32 ? 2 : 1;
  if (schedule.arithmetic == Arithmetic::kFma) {
    g.units = 32;
    g.splits = kWarps / g.panels;
    return g;
  }

  g.units = g.panels > 1 ? std::min(g.rows, 32) : g.rows;
  g.warps_across = g.units > 16 ? 2 : 1;
  g.warps_down = std::max(g.rows / 32, 1);
  g.splits = kWarps / (g.warps_across * g.warps_down);
  // A stage gives every warp at least one mma's 32 bytes of k. A small tile gets deeper stages, so
  // that it passes fewer barriers.
  g.depth_bytes = std::max(32 * g.splits, 128) * (g.m() + g.rows <= 128 && g.panels == 1 ? 2 : 1);
  g.stages = instructions.has_async_copies() ? std::clamp(96 * 1024 / g.stage_bytes(), 3, 6) : 2;
  return g;
}

// How a step's tiles are numbered. Consecutive tiles have the same rows and different units.
struct Tiles {
  int count;
  Divisor across, down;
};

// The rounds that one launch runs, including `last`.
struct Rounds {
  int first, last;
};

// Round 0 only writes the first operand, so a call that is given that operand starts at round 1.
inline const void* first_operand(const ForwardArgs& args) { return args.first_h; }
template <class Args>
const void* first_operand(const Args&) {
  return nullptr;
}
template <class Args>
int first_round(const Args& args) {
  return first_operand(args) ? 1 : 0;
}

// A stock cell's backward pass multiplies the gradients that it has to write anyway.
constexpr bool has_operand_in_scratch(const Problem& problem, Pass pass) {
  return pass == Pass::kForward || problem.is_generated() || problem.stages > 1;
}

// A round reads one copy of the operand, [N, R, B, vectors, H], while it writes the other.
inline int64_t scratch_bytes(const Problem& problem, Pass pass) {
  if (!has_operand_in_scratch(problem, pass)) return 0;
  const int64_t states = problem.layers() * problem.batch * problem.pitch;
  return 2 * states * operand_count(pass, problem.gates()) * size_of(problem.dtype);
}

}  // namespace jaxgpu::rnn::stepwise
