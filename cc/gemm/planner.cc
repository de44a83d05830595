#include "gemm/planner.h"

#include <algorithm>
#include <cmath>

#include "gemm/device/launches.h"
#include "gemm/device/layout.h"
#include "gemm/fma_cost.h"

namespace jaxgpu::gemm {
namespace {

// The share of a multiprocessor's nominal rate that each kernel reaches. FMA's is measured on an
// H100. mma's is a guess, for GPUs whose tensor cores are so slow that nothing else holds the
// kernel back.
constexpr double kFmaShare = 0.62, kMmaShare = 0.85;

constexpr int product_count(Mode mode) { return has_two_pieces(mode) ? 3 : 1; }

// A row's bits must not depend on M, so this choice must not either.
bool takes_fma(const Product& product, const Device& device) {
  const DType piece = piece_type(product.mode);
  if (product.is_thin || product.mode == Mode::kIeee || !device.instructions.has_mma(piece)) {
    return true;
  }
  if (!has_two_pieces(product.mode)) return false;
  const double by_mma =
      kMmaShare * device.rates.mma * 2 / size_of(piece) / product_count(product.mode);
  return kFmaShare * device.rates.fma > by_mma;
}

// 16-bit operands are exact in float32, so they too may leave the tensor cores.
bool is_stencil(const Product& p) {
  const bool is_exact = p.mode == Mode::kIeee || p.a.type != DType::kFloat32;
  return p.gathers && p.a.k_major && is_exact && p.k() <= kStencilDepth && p.n() <= kStencilColumns;
}

std::vector<Schedule> wgmma_schedules(const Product& product, Limits limits, const Device& device) {
  const int planes = plane_count(product.mode);
  const bool gathers = gathers_by_threads(product);
  std::vector<Schedule> schedules;
  for (int index = 0; index < kTileCount; ++index) {
    const Tile& tile = kTiles[index];
    const auto fits = [&](int stages) {
      return tile.shared_bytes(planes, stages, gathers) <= device.shared_bytes;
    };
    int stages = limits.stages ? limits.stages : kMaxStages;
    while (!limits.stages && stages > kMinStages && !fits(stages)) --stages;
    if (!tile.serves(planes, gathers) || !fits(stages)) continue;
    schedules.push_back({index, stages, 1});
    if (device.clusters[2] > 0 && product.m() > tile.rows) schedules.push_back({index, stages, 2});
  }
  return schedules;
}

double cycles(const Product& product, const Schedule& schedule, const Device& device,
              const Costs& costs) {
  const Tile& tile = kTiles[schedule.tile];
  const int planes = plane_count(product.mode);

  // A stage takes as long as the busiest of three parts of a multiprocessor, and a little longer
  // for all that it draws from L2, which also draws power.
  const int instructions = product_count(product.mode) * tile.groups() * kBlockBytes / 32;
  const double tensor_cores = instructions * tile.columns * costs.wgmma_column;
  const double shared_memory =
      (instructions * (kGroupRows + tile.columns) * 32 + tile.stage_bytes(planes)) /
      costs.shared_memory_rate;
  const double l2 =
      planes * (tile.rows + tile.columns / schedule.cluster) * kBlockBytes / costs.l2_rate;
  const double stage = std::max({tensor_cores, shared_memory, l2}) + l2 * costs.l2_power_factor;

  const int64_t line_bytes = int64_t{product.splits.depth} * size_of(piece_type(product.mode));
  const double results =
      costs.results + tile.rows * tile.columns * size_of(product.c_type) / costs.result_rate;
  const int64_t tiles = int64_t{product.batch} * product.splits.count *
                        ceil_div(product.m(), tile.rows * schedule.cluster) *
                        ceil_div(product.n(), tile.columns);
  return ceil_div(tiles, device.clusters[schedule.cluster]) *
         (ceil_div(line_bytes, kBlockBytes) * stage + results);
}

// The repair kernel takes only tilings with one matrix in each block.
Priced fma_plans(const Product& dense, bool is_a_repair, const Device& device, const Costs& costs) {
  Priced priced;
  for (int tiling = 0; tiling < kFmaTilingCount; ++tiling) {
    if (kFmaTilings[tiling].matrices > 1 && (dense.gathers || is_a_repair)) continue;
    priced.emplace_back(Plan{Method::kFma, {}, tiling},
                        fma_cycles(dense, kFmaTilings[tiling], device, costs));
  }
  return priced;
}

}  // namespace

Priced plans(const Product& dense, const Product& packed, Limits limits, const Device& device,
             const Costs& costs) {
  if (is_stencil(dense)) return {{Plan{Method::kStencil, {}, 0}, NAN}};
  if (takes_fma(dense, device)) return fma_plans(dense, false, device, costs);
  const int tiling =
      has_two_pieces(dense.mode) ? cheapest(fma_plans(dense, true, device, costs)).tiling : 0;

  Priced priced;
  if (device.instructions.has_wgmma()) {
    for (const Schedule& schedule : wgmma_schedules(packed, limits, device)) {
      priced.emplace_back(Plan{Method::kWgmma, schedule, tiling},
                          cycles(packed, schedule, device, costs));
    }
  }
  if (!priced.empty()) return priced;
  const int stages = !device.instructions.has_async_copies() ? 1
                     : limits.stages                         ? limits.stages
                                                             : 3;
  return {{Plan{Method::kMma, {0, stages, 1}, tiling}, NAN}};
}

Plan cheapest(const Priced& plans) {
  const auto is_cheaper = [](const auto& a, const auto& b) { return a.second < b.second; };
  return std::min_element(plans.begin(), plans.end(), is_cheaper)->first;
}

}  // namespace jaxgpu::gemm
