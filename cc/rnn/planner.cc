#include "rnn/planner.h"

#include <algorithm>

namespace jaxgpu::rnn {
namespace {

Geometry geometry_of(const Problem& problem, Pass pass, const Tiling& tiling) {
  return geometry(tiling, pass, gate_count(problem.cell), size_of(problem.dtype));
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

double cycles_per_step(const Problem& problem, Pass pass, const Schedule& schedule,
                       const Device& device) {
  const Geometry g = geometry_of(problem, pass, kTilings[schedule.tiling]);
  return ceil_div(problem.layers() * schedule.clusters_per_layer(problem), device.clusters[g.blocks]);
}

Plan plan(const Problem& problem, Pass pass, Limits limits, const Device& device) {
  if (!limits.tensor_cores || !device.has_mma()) return {std::nullopt, Arithmetic::kFma};
  Plan best = {std::nullopt, Arithmetic::kTensorCore};
  if (limits.portable || !device.is_hopper() || problem.steps == 0) return best;

  const auto cost = [&](const Schedule& schedule) {
    return cycles_per_step(problem, pass, schedule, device);
  };
  for (const Schedule& schedule : resident_schedules(problem, pass, device)) {
    if (!best.resident || cost(schedule) < cost(*best.resident)) best.resident = schedule;
  }
  return best;
}

int64_t workspace_bytes(const Problem& problem, Pass pass) {
  Workspace measure;
  if (pass == Pass::kForward) StepwiseScratch(problem, measure);
  return measure.used_bytes();
}

}  // namespace jaxgpu::rnn
