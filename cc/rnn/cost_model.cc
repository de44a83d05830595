#include "rnn/cost_model.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>

namespace jaxgpu::rnn {
namespace {

constexpr int kSchedulers = 4;               // Warp schedulers in a multiprocessor.
constexpr Rates kFittedRates = {128, 1024};  // The rates of the GPU that `Costs` were fitted on.
constexpr double kLaunchCycles = 4000;       // From one launch to the next. It is not fitted.

// A generated cell is priced as an equivalent number of a stock cell's gates.
// One gate takes about this many instructions, and reads and writes about this many values.
constexpr double kGateInstructions = 14, kGateValues = 2.5;
// A cell thread of the resident kernel has registers for kCellValues of its units' values. Each
// further value spills, and costs kSpillCycles.
constexpr int kCellValues = 80;
constexpr double kSpillCycles = 20;

// A smooth maximum, since parts of the GPU that are nearly as busy as the busiest still slow it.
double soft_maximum(std::initializer_list<double> loads) {
  double sum = 0;
  for (const double load : loads) sum += load * load * load * load;
  return std::sqrt(std::sqrt(sum));
}

// One call operator for each kernel.
class CostModel {
 public:
  CostModel(const Problem& problem, Pass pass, const Device& device, const Costs& costs)
      : p_(problem),
        pass_(pass),
        device_(device),
        c_(costs),
        gates_(problem.gates()),
        size_(size_of(problem.dtype)),
        steps_(std::max(problem.steps, 1)),
        work_(problem.is_generated() ? problem.generated.instructions / kGateInstructions : gates_),
        traffic_(problem.is_generated() ? problem.generated.bytes / (kGateValues * size_) : gates_),
        fma_slowdown_(1. * kFittedRates.fma / device.rates.fma),
        mma_slowdown_(1. * kFittedRates.mma / device.rates.mma) {}

  // A scheduler's warps take turns to issue. A lone warp also waits for its own results.
  double operator()(const tiny::Schedule&) const {
    const int weights = gates_ * p_.pitch;
    const double issue = c_.tiny_issue + c_.tiny_issue_weight * fma_slowdown_ * weights;
    const int64_t warps = ceil_div(p_.layers() * p_.batch, kSchedulers * device_.multiprocessors);
    // Going back, each lane reads its weights from a cache line of its own.
    const double load = c_.tiny_load + (is_forward() ? 0 : c_.tiny_load_byte * weights * size_);
    return soft_maximum({issue + c_.tiny_latency, warps * issue}) +
           (c_.tiny_start + warps * load) / steps_;
  }

  double operator()(const Schedule& schedule) const {
    const Tiling& tiling = kTilings[schedule.tiling];
    const Geometry g = geometry(tiling, pass_, gates_, size_);
    const int tiles = schedule.tiles;

    // The cycles that one tile needs from each part of a multiprocessor.
    const double slabs = ceil_div(g.panels * g.splits, kSchedulers) * g.warp_slabs;
    const double slab =
        schedule.arithmetic == Arithmetic::kFma      ? c_.resident_fma_slab * fma_slowdown_
        : schedule.arithmetic == Arithmetic::kTf32x3 ? c_.resident_tf32x3_slab * mma_slowdown_
                                                     : c_.resident_slab * mma_slowdown_;
    const double multiply =
        c_.resident_multiply + slab * slabs + g.spill_bytes / c_.resident_spill_rate;
    const bool is_exact = schedule.arithmetic != Arithmetic::kTensorCore && !p_.is_generated();
    const double gate = is_exact ? c_.resident_exact_gate : c_.resident_gate;
    const int spilled = std::max(tiling.thread_units * p_.generated.registers - kCellValues, 0);
    const double cell_warp = gate * tiling.thread_units * work_ + kSpillCycles * spilled;
    const int bytes_sent = tiling.width * schedule.rows * (g.remote_sums ? 4 : size_);
    const double exchange = g.blocks > 1 ? bytes_sent / c_.resident_cluster_rate : 0;
    const double bytes_stored = schedule.rows * std::min(tiling.units, p_.pitch) * traffic_ * size_;
    const double store_rate =
        is_forward() ? c_.resident_forward_store_rate : c_.resident_backward_store_rate;

    // A step lasts as long as one tile's round trip, or as the busiest part needs for all tiles.
    const double link = g.blocks > 1 ? c_.resident_cluster_link : c_.resident_block_link;
    const double step = soft_maximum({
        multiply + cell_warp * ceil_div(schedule.tile_warps, kSchedulers) + exchange + link,
        tiles * multiply,
        tiles * exchange * c_.resident_exchange_factor,
        ceil_div(tiles * schedule.tile_warps, kSchedulers) * cell_warp * c_.resident_cell_factor,
        tiles * bytes_stored / store_rate,
    });

    const double load =
        c_.resident_start + tiling.width * tiling.units * gates_ * size_ / c_.resident_load_rate;
    const int64_t clusters = p_.layers() * schedule.clusters_per_layer(p_);
    return ceil_div(clusters, device_.at_once(g.blocks)) * (step + load / steps_);
  }

  double operator()(const wide::Schedule& schedule) const {
    const wide::Geometry g = wide::geometry(p_, pass_, schedule.rows, device_.instructions);
    const int instructions = 2 * g.slabs * g.budget.panels * schedule.rows / kTileRows;
    const double multiply = c_.wide_mma * mma_slowdown_ * instructions;
    const double receive = g.slot_bytes / c_.wide_operand_rate;
    // Going back, the operand comes in so many parts that the product overlaps it.
    const double both = is_forward() ? receive + multiply : std::max(receive, multiply);
    const bool scaled = wide::is_scaled(p_.dtype, device_.instructions);
    const double step = (scaled ? c_.wide_scaled_factor : 1) * (c_.wide_link + both);
    const double load =
        c_.wide_start + wide::kUnits * gates_ * p_.pitch * size_ / c_.wide_load_rate;
    return ceil_div(wide::job_count(p_, schedule.rows), schedule.teams) * step +
           ceil_div(p_.layers(), schedule.teams) * load / steps_;
  }

  double operator()(const streaming::Schedule& schedule) const {
    const auto g = streaming::geometry(p_, pass_, schedule, device_.shared_bytes);
    const double lines = (g.keeps_weights ? 0 : g.m) + 1. * p_.batch / g.down;
    const double depth_byte = soft_maximum({
        lines / c_.streaming_load_rate,
        c_.streaming_depth_byte,
        g.m * g.rows / c_.streaming_product_rate,
    });
    const double depth_bytes = ceil_div(g.turns, g.splits) * streaming::kDepthBytes;
    const double input_bytes = ceil_div(g.input_turns, g.splits) * streaming::kDepthBytes;
    const double loaded = lines * (depth_bytes + input_bytes);
    const double product =
        depth_bytes * depth_byte + g.rows * g.m * sizeof(float) / c_.streaming_sum_rate;
    const double cell = c_.streaming_cell + (g.splits > 1 ? g.splits * c_.streaming_cell_part : 0);
    const double cells = c_.streaming_cells + cell * g.rows * g.units / g.splits;

    // A block's product overlaps its cells only from one task to the next. A folded input product
    // waits for no earlier round, so it is no part of the first task's latency.
    const double products = product + input_bytes * depth_byte;
    const double task = soft_maximum({products, cells});
    const double clusters =
        g.keeps_weights ? g.clusters(device_.clusters[g.splits]) : device_.clusters[g.splits];
    const double band =
        c_.streaming_link + product + cells + (std::ceil(g.band * g.across / clusters) - 1) * task;

    // Each band fetches the weights that L2 cannot keep.
    const double weights = p_.layers() * weight_bytes(p_);
    const double missed =
        g.keeps_weights ? 0 : ceil_div(g.down, g.band) * std::max(weights - kCachedBytes, 0.);
    const double carried = 2. * p_.generated.carried * sizeof(uint32_t) / (kGateValues * size_);
    const double factor =
        p_.inputs ? c_.streaming_folded_traffic_factor : c_.streaming_cell_traffic_factor;
    const double cell_values = factor * p_.layers() * p_.batch * p_.pitch * (traffic_ + carried);
    const double step = soft_maximum({
        band,
        std::max(g.tiles() / clusters * task, products),
        missed / c_.streaming_memory_rate,
        (g.tiles() * g.splits * loaded + cell_values * size_) / c_.streaming_l2_rate,
    });
    const double transpose = is_forward() ? weights / c_.streaming_transpose_rate : 0;
    return step + (c_.streaming_start + transpose) / steps_;
  }

  double operator()(const stepwise::Schedule& schedule) const {
    const stepwise::Geometry g = stepwise::geometry(schedule, pass_, gates_, device_.instructions);
    const double depth_bytes = 1. * (p_.pitch + p_.inputs) * gates_ / g.panels * size_;
    const double slowdown =
        schedule.arithmetic == Arithmetic::kFma ? c_.stepwise_fma_factor * fma_slowdown_ * 4 / size_
        : schedule.arithmetic == Arithmetic::kTf32x3 ? c_.stepwise_tf32x3_factor * mma_slowdown_
                                                     : mma_slowdown_;
    // A run of weights that is shorter than half a cache line costs as much as half a line.
    const int waste = is_forward() ? ceil_div(64, g.units * size_) : 1;
    const double load =
        (waste * g.m() + std::min(g.rows, p_.batch)) * depth_bytes / c_.stepwise_load_rate;
    const double multiply = slowdown * g.m() * g.rows * depth_bytes / c_.stepwise_product_rate;
    const double cells =
        c_.stepwise_cells + g.rows * g.units * (c_.stepwise_cell + c_.stepwise_gate * work_);

    // A multiprocessor's tiles run in turn, except that two blocks at once overlap a little.
    const int64_t tiles = ceil_div(g.tiles(p_), device_.multiprocessors);
    const int64_t pairs = g.blocks_at_once == 2 ? tiles / 2 : 0;
    const double launches =
        schedule.cooperative ? 0 : kLaunchCycles * p_.stages * (steps_ - 1) / steps_;
    return c_.stepwise_barrier + launches +
           (tiles - c_.stepwise_overlap_factor * pairs) * (load + multiply + cells);
  }

 private:
  bool is_forward() const { return pass_ == Pass::kForward; }

  const Problem& p_;
  Pass pass_;
  const Device& device_;
  const Costs& c_;
  int gates_, size_, steps_;
  double work_, traffic_;  // A cell's instructions and memory traffic, counted in stock gates.
  double fma_slowdown_, mma_slowdown_;
};

}  // namespace

double cycles_per_step(const Problem& problem, Pass pass, const Plan& plan, const Device& device,
                       const Costs& costs) {
  return std::visit(CostModel(problem, pass, device, costs), plan);
}

}  // namespace jaxgpu::rnn
