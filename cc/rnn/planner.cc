#include "rnn/planner.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "rnn/cost_model.h"

namespace jaxgpu::rnn {
namespace {

// Each `add_` method lists those schedules of one kernel that the device has the instructions and
// the room for.
class Listing {
 public:
  Listing(const Problem& problem, Pass pass, const Device& device)
      : problem_(problem),
        pass_(pass),
        device_(device),
        instructions_(device.instructions),
        gates_(problem.gates()),
        size_(size_of(problem.dtype)) {}

  std::vector<Plan> plans;

  void add_tiny(Arithmetic arithmetic) {
    if (problem_.pitch > tiny::kMostPitch) return;
    const int64_t at_once = tiny::kBlocksAtOnce * device_.multiprocessors;
    if (!is_launchable(problem_.layers() * problem_.batch, at_once)) return;
    plans.push_back(tiny::Schedule{size_ == 4 && arithmetic != Arithmetic::kTensorCore});
  }

  void add_resident(Arithmetic arithmetic) {
    const bool by_fma = arithmetic == Arithmetic::kFma;
    if (by_fma ? size_ != sizeof(float) : !instructions_.has_mma(problem_.dtype)) return;
    for (int index = 0; index < kTilingCount; ++index) {
      const Tiling& tiling = kTilings[index];
      const Geometry g = geometry(tiling, pass_, gates_, size_);
      if (tiling.width < problem_.pitch || device_.at_once(g.blocks) == 0) continue;
      if (!tiling.serves(arithmetic)) continue;

      const int row_threads = tiling.units / tiling.thread_units;
      for (int rows = 1; rows <= (by_fma ? kFmaRows : kTileRows); ++rows) {
        if (rows * row_threads % kWarpSize != 0) continue;
        const int tile_warps = rows * row_threads / kWarpSize;
        const int most =
            std::min(most_tiles(instructions_), cell_warps(instructions_) / tile_warps);
        for (int tiles = 1; tiles <= most; ++tiles) {
          if (g.shared_bytes(tiles) > device_.shared_bytes) break;
          const Schedule schedule = {index, tiles, rows, tile_warps, arithmetic};
          const int64_t clusters = problem_.layers() * schedule.clusters_per_layer(problem_);
          if (is_launchable(clusters, device_.at_once(g.blocks))) plans.push_back(schedule);
        }
      }
    }
  }

  void add_wide() {
    if (!device_.can_cooperate) return;
    for (int rows = kTileRows; rows <= wide::kMaxRows; rows *= 2) {
      const wide::Geometry g = wide::geometry(problem_, pass_, rows, instructions_);
      if (g.shared_bytes() > device_.shared_bytes) continue;
      const int64_t most =
          std::min({int64_t{device_.multiprocessors / g.blocks}, wide::job_count(problem_, rows),
                    wide::ring_bytes(problem_, pass_) / wide::kShortRing / g.slot_bytes});
      for (int teams = 1; teams <= most; ++teams) {
        if (is_launchable(wide::job_count(problem_, rows), teams))
          plans.push_back(wide::Schedule{rows, teams});
      }
    }
  }

  void add_streaming() {
    using namespace streaming;
    if (!instructions_.has_wgmma() || !device_.can_cooperate || is_a_stack()) return;
    // Tensor maps and the list of tiles count in 32 bits.
    if (problem_.steps == 0 || problem_.layers() * problem_.steps > 1 << 30) return;
    for (int rows = kLeastRows; rows <= kMostRows; rows *= 2) {
      for (int units = kLeastUnits; units <= kMostM; units *= 2) {
        for (int splits = 1; splits <= kMostSplits; splits *= 2) {
          const auto g =
              geometry(problem_, pass_, {rows, units, splits, 1, false}, device_.shared_bytes);
          if (g.m < kLeastM || g.m > kMostM || rows * units < splits * kCellsAtOnce) continue;
          if (g.turns < splits || g.tiles() > 1 << 27 || device_.clusters[splits] == 0) continue;
          const int64_t most_band =
              weight_bytes(problem_) > kCachedBytes ? std::min<int64_t>(g.down, 8) : 1;
          for (int band = 1; band <= most_band; band *= 2) {
            plans.push_back(streaming::Schedule{rows, units, splits, band, false});
          }
          const streaming::Schedule keeping = {rows, units, splits, 1, true};
          const auto kept = geometry(problem_, pass_, keeping, device_.shared_bytes);
          if (kept.stages >= kLeastStages && kept.clusters(device_.clusters[splits]) > 0) {
            plans.push_back(keeping);
          }
        }
      }
    }
  }

  void add_stepwise(Arithmetic arithmetic) {
    const bool by_fma = arithmetic == Arithmetic::kFma;
    if (!by_fma && !instructions_.has_mma(problem_.dtype)) return;
    const int most_rows = by_fma ? stepwise::kLeastRows : stepwise::kMostRows;
    for (int rows = stepwise::kLeastRows; rows <= most_rows; rows *= 2) {
      const auto g = stepwise::geometry({arithmetic, rows}, pass_, gates_, instructions_);
      if (g.shared_bytes() > device_.shared_bytes) continue;
      if (device_.can_cooperate && !is_a_stack())
        plans.push_back(stepwise::Schedule{arithmetic, rows, true});
      plans.push_back(stepwise::Schedule{arithmetic, rows, false});
    }
  }

 private:
  // A stack's stages wait for each other, so all their blocks must run at once. Only the stepwise
  // kernel takes one stage after another, with a launch for each step.
  bool is_a_stack() const { return problem_.stages > 1; }
  bool is_launchable(int64_t jobs, int64_t at_once) const {
    return !is_a_stack() || (device_.can_cooperate && jobs <= at_once);
  }

  const Problem& problem_;
  Pass pass_;
  const Device& device_;
  Instructions instructions_;
  int gates_, size_;
};

}  // namespace

std::vector<Plan> candidates(const Problem& problem, Pass pass, Limits limits,
                             const Device& device) {
  const Arithmetic arithmetic = limits.arithmetic;
  Listing listing(problem, pass, device);
  const bool is_folded = problem.inputs > 0;  // Only the off-chip kernels can fold.
  if (!is_folded) listing.add_tiny(arithmetic);
  const size_t without_stepwise = listing.plans.size();
  if (arithmetic != Arithmetic::kFma) listing.add_stepwise(arithmetic);
  // FMA serves whatever the tensor cores cannot, and may beat three products where they are slow.
  if (listing.plans.size() == without_stepwise || arithmetic == Arithmetic::kTf32x3) {
    listing.add_stepwise(Arithmetic::kFma);
  }
  if (!is_folded) {
    listing.add_resident(arithmetic);
    if (arithmetic == Arithmetic::kTf32x3) listing.add_resident(Arithmetic::kFma);
    if (arithmetic == Arithmetic::kTensorCore && limits.has_ring) listing.add_wide();
  }
  if (arithmetic == Arithmetic::kTensorCore && limits.may_stream) listing.add_streaming();
  return std::move(listing.plans);
}

// Pricing every candidate takes as long as a single step runs, so answers are remembered.
Plan plan(const Problem& problem, Pass pass, Limits limits, const Device& device) {
  // The binding stops compiling if a field is added, so that the key cannot miss one.
  const auto [gates, carried, registers, instructions, bytes] = problem.generated;
  const auto cell = std::tuple(problem.cell, gates, carried, registers, instructions, bytes);
  const auto question =
      std::tuple(cell, problem.dtype, problem.stages, problem.layers(), problem.steps,
                 problem.batch, problem.pitch, problem.inputs, pass, limits.arithmetic,
                 limits.has_ring, limits.may_stream, device.key());
  thread_local std::map<std::remove_const_t<decltype(question)>, Plan> answers;
  if (const auto found = answers.find(question); found != answers.end()) return found->second;
  if (answers.size() >= 1024) answers.clear();

  const std::vector<Plan> plans = candidates(problem, pass, limits, device);
  std::vector<double> costs;
  for (const Plan& p : plans) costs.push_back(cycles_per_step(problem, pass, p, device));
  return answers[question] = plans[std::min_element(costs.begin(), costs.end()) - costs.begin()];
}

}  // namespace jaxgpu::rnn
