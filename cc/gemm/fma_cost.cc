#include "gemm/fma_cost.h"

#include <cmath>

#include "gemm/device/launches.h"

namespace jaxgpu::gemm {

double fma_cycles(const Product& p, const FmaTiling& t, const Device& device, const Costs& costs) {
  const FmaOrder order(p, t);
  const int64_t blocks = ceil_div(order.count, device.multiprocessors);
  const int at_once = std::max(std::min(t.blocks(), device.shared_bytes / t.shared_bytes()), 1);
  const double steps = ceil_div(std::min(p.splits.depth, p.k()), t.step);
  const int warps = t.threads / kWarpSize, workers = ceil_div(t.workers(), kWarpSize);
  const int own = t.own_rows * t.own_columns;
  const int instructions = own + t.own_rows / t.row_run() + t.own_columns / t.column_run();
  const int loads = t.loads(t.rows) * (p.gathers ? 3 : 1) + t.loads(t.columns);

  // The cycles of work that one block gives its multiprocessor.
  const double each_k = std::max(double(instructions) * kWarpSize / device.rates.fma,
                                 (t.own_rows + t.own_columns) * costs.fma_read);
  const double step = t.step * workers * each_k + loads * warps * costs.fma_load;
  const int scattered = p.n() % t.column_run() ? t.column_run() : 0;
  const double ends =
      warps * costs.fma_start + own * workers * (costs.fma_store + scattered * costs.fma_scatter);
  const double work = steps * step + ends;

  // A lone block would wait for its loads and then for its own instructions. Other blocks hide some
  // of that.
  const double serial = (t.step * (instructions + 2) + 4 * loads) * costs.fma_serial;
  const double alone = (steps + 1) * (costs.fma_latency + serial);
  const auto wave = [&](int count) { return count ? std::hypot(count * work, alone) : 0; };
  const double by_waves = blocks / at_once * wave(at_once) + wave(blocks % at_once);

  // The time if memory sets the pace.
  const double m = p.m(), n = p.n(), k = p.k();
  const double bytes = double(p.batch) * size_of(p.a.type) / device.multiprocessors;
  const double slowness = steps > 8 ? 1 + costs.short_step_factor / t.step : 1;
  const double by_memory =
      bytes * std::max(k * (m * order.across + n * order.down) / costs.fma_l2_rate,
                       (k * (m + n) + m * n * p.splits.count) * slowness / costs.memory_rate);

  const auto cube = [](double x) { return x * x * x; };
  return costs.fma_launch + std::cbrt(cube(by_waves) + cube(by_memory));
}

}  // namespace jaxgpu::gemm
