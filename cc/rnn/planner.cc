#include "rnn/planner.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>

namespace jaxgpu::rnn {
namespace {

Geometry geometry_of(const Problem& problem, Pass pass, const Tiling& tiling) {
  return geometry(tiling, pass, gate_count(problem.cell), size_of(problem.dtype));
}

// Parts that are nearly as busy as the busiest still get in its way.
double soft_maximum(std::initializer_list<double> loads) {
  double sum = 0;
  for (const double load : loads) sum += load * load * load * load;
  return std::sqrt(std::sqrt(sum));
}

template <class S>
std::optional<S> cheapest(const std::vector<S>& schedules, const Problem& problem, Pass pass,
                          const Device& device) {
  if (schedules.empty()) return std::nullopt;
  return *std::min_element(schedules.begin(), schedules.end(), [&](const S& a, const S& b) {
    return cycles_per_step(problem, pass, a, device) < cycles_per_step(problem, pass, b, device);
  });
}

}  // namespace

std::vector<Schedule> resident_schedules(const Problem& problem, Pass pass, const Device& device) {
  std::vector<Schedule> schedules;
  for (int index = 0; index < kTilingCount; ++index) {
    const Tiling& tiling = kTilings[index];
    const Geometry g = geometry_of(problem, pass, tiling);
    if (tiling.width < problem.pitch || device.clusters[g.blocks] == 0) continue;

    const int row_threads = tiling.units / tiling.thread_units;
    for (int rows = 1; rows <= kTileRows; ++rows) {
      if (rows * row_threads % kWarpSize != 0) continue;
      const int tile_warps = rows * row_threads / kWarpSize;
      for (int tiles = 1; tiles <= std::min(kMaxTiles, kCellWarps / tile_warps); ++tiles) {
        if (g.shared_bytes(tiles) > device.shared_bytes) break;
        schedules.push_back({index, tiles, rows, tile_warps});
      }
    }
  }
  return schedules;
}

// The constants are fitted to the output of benchmarks/sweep_schedules.cu.
double cycles_per_step(const Problem& problem, Pass pass, const Schedule& schedule,
                       const Device& device) {
  const Tiling& tiling = kTilings[schedule.tiling];
  const Geometry g = geometry_of(problem, pass, tiling);
  const int gates = gate_count(problem.cell), size = size_of(problem.dtype), tiles = schedule.tiles;

  // One tile's turn in each part of a multiprocessor, whose four schedulers work side by side.
  const double slabs = ceil_div(g.panels * g.splits, 4) * g.warp_slabs;
  const double multiply = 280 + 33 * slabs + g.spill_bytes / 160.;
  const double cell_warp = 25 * tiling.thread_units * gates;
  const int bytes_sent = tiling.width * schedule.rows * (g.remote_sums ? 4 : size);
  const double exchange = g.blocks > 1 ? bytes_sent / 18. : 0;

  // A step lasts as long as one tile's round trip, or as the busiest part needs for all the tiles.
  const double round_trip = multiply + cell_warp * ceil_div(schedule.tile_warps, 4) + exchange +
                            (g.blocks > 1 ? 130 : 40);
  const double step = soft_maximum({
      round_trip,
      tiles * multiply,
      tiles * exchange * 1.5,
      ceil_div(tiles * schedule.tile_warps, 4) * cell_warp * 1.7,
      tiles * schedule.rows * std::min(tiling.units, problem.pitch) * gates * size / 5.,  // Memory.
  });

  const double load_weights = tiling.width * tiling.units * gates * size / 12.5;
  const int64_t clusters = problem.layers() * schedule.clusters_per_layer(problem);
  return ceil_div(clusters, device.clusters[g.blocks]) * (step + load_weights / problem.steps);
}

std::vector<wide::Schedule> wide_schedules(const Problem& problem, Pass pass,
                                           const Device& device) {
  std::vector<wide::Schedule> schedules;
  for (int rows = kTileRows; rows <= wide::kMaxRows; rows *= 2) {
    const wide::Geometry g = wide::geometry(problem, pass, rows);
    if (g.shared_bytes() > device.shared_bytes) continue;
    const int64_t most =
        std::min({int64_t{device.clusters[1] / g.blocks}, wide::job_count(problem, rows),
                  wide::ring_bytes(problem, pass) / wide::kRingSlots / g.slot_bytes});
    for (int teams = 1; teams <= most; ++teams) schedules.push_back({rows, teams});
  }
  return schedules;
}

double cycles_per_step(const Problem& problem, Pass pass, const wide::Schedule& schedule,
                       const Device&) {
  const wide::Geometry g = wide::geometry(problem, pass, schedule.rows);
  // A fixed time for the trip through L2 and the cells, then the operand's bytes. Going back, these
  // are so many that the product hides behind them.
  const int instructions = 2 * g.slabs * g.budget.panels * schedule.rows / kTileRows;
  const double step = 1500 + g.slot_bytes / 36. + (pass == Pass::kForward ? 2 * instructions : 0);
  return ceil_div(wide::job_count(problem, schedule.rows), schedule.teams) * step;
}

Plan plan(const Problem& problem, Pass pass, Limits limits, const Device& device) {
  if (!limits.tensor_cores || !device.has_mma()) return {{}, {}, Arithmetic::kFma};
  Plan best = {{}, {}, Arithmetic::kTensorCore};
  if (limits.portable || !device.is_hopper() || problem.steps == 0) return best;

  // A single step reads each weight once, so nothing is gained by first bringing them on chip.
  if (problem.steps == 1 && pass == Pass::kForward) return best;
  best.resident = cheapest(resident_schedules(problem, pass, device), problem, pass, device);
  // Loading the wide kernel's weights costs about as much as a few launches of the stepwise one.
  if (!best.resident && limits.has_ring && problem.steps >= 4) {
    best.wide = cheapest(wide_schedules(problem, pass, device), problem, pass, device);
  }
  return best;
}

}  // namespace jaxgpu::rnn
