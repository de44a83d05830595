// Times every schedule of the resident or the wide kernel beside the planner's estimate, and checks
// each against the FMA kernel. The constants in the planner's cost model are fitted to this output.
//
// Reads lines of "cell dtype T B H directions" (say "lstm f16 256 32 256 1"), and writes CSV.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <iostream>
#include <map>
#include <string>

#include "common/packed.cuh"
#include "rnn/planner.h"
#include "rnn/sm90_wide.h"
#include "sweep.cuh"

namespace jaxgpu::rnn {
namespace {

template <class T>
class Sweep : Bench {
 public:
  Sweep(const Problem& problem, const Device& device, std::string label)
      : problem_(problem), device_(device), label_(std::move(label)) {}

  Status run() {
    const int64_t gates = gate_count(problem_.cell), hidden = problem_.pitch;
    const int64_t states = problem_.layers() * problem_.batch * hidden;
    const int64_t cells = states * problem_.steps;

    T *projection, *w_hh, *y, *pre, *h_before, *d_projection, *d_recurrent, *scratch;
    float *c_before, *h, *c;
    JAXGPU_TRY(allocate(gates * cells, 1, &projection, &d_projection, &d_recurrent, &want_));
    JAXGPU_TRY(allocate(problem_.layers() * gates * hidden * hidden, 1 / std::sqrt(hidden), &w_hh));
    JAXGPU_TRY(allocate(cells, 1, &y, &h_before));
    JAXGPU_TRY(allocate(4 * cells, 1, &pre));
    JAXGPU_TRY(allocate(cells, 1, &c_before));
    JAXGPU_TRY(allocate(states, 1, &h, &c));
    JAXGPU_TRY(allocate(2 * states, 1, &scratch));
    JAXGPU_TRY(allocate(wide::ring_bytes(problem_, Pass::kBackward) / sizeof(T) + 1, 1, &rings_));

    ForwardArgs forward = {problem_, projection, w_hh};
    forward.y = y;
    forward.final = {h, c};
    JAXGPU_TRY(run_stepwise(forward, {problem_, scratch}, Arithmetic::kFma, nullptr));
    JAXGPU_TRY(sweep("inference", forward, Pass::kForward, y, cells));
    forward.residuals = {pre, h_before, c_before};
    JAXGPU_TRY(sweep("forward", forward, Pass::kForward, y, cells));

    BackwardArgs backward = {problem_, w_hh, {}, {pre, h_before, c_before}, y};
    backward.d_projection = d_projection;
    backward.d_recurrent = d_recurrent;
    backward.d_initial = {h, c};
    JAXGPU_TRY(run_stepwise(backward, Arithmetic::kFma, nullptr));
    return sweep("backward", backward, Pass::kBackward, d_projection, gates * cells);
  }

 private:
  // `result` holds the right answer on entry.
  template <class Args>
  Status sweep(const char* name, const Args& args, Pass pass, T* result, int64_t size) {
    JAXGPU_TRY(checked(cudaMemcpy(want_, result, size * sizeof(T), cudaMemcpyDeviceToDevice)));
    const auto each = [&](const auto& schedules, const auto& chosen, auto run) {
      for (const auto& schedule : schedules) {
        const double cost = cycles_per_step(problem_, pass, schedule, device_);
        if (cost > 2.5 * cycles_per_step(problem_, pass, chosen, device_)) continue;
        float micros, error;
        JAXGPU_TRY(checked(cudaMemset(result, 0xff, size * sizeof(T))));
        JAXGPU_TRY(time([&] { return run(schedule); }, 1, &micros));
        JAXGPU_TRY(relative_error(result, want_, size, &error));
        std::printf("%s,%s,%s,%.0f,%.4f,%.1e\n", label_.c_str(), name, describe(schedule).c_str(), cost,
                    micros / problem_.steps, error);
      }
      return Status{};
    };
    const Plan chosen = plan(problem_, pass, {}, device_);
    if (chosen.resident) {
      return each(resident_schedules(problem_, pass, device_), *chosen.resident,
                  [&](const Schedule& s) { return run_resident(args, s, device_, nullptr); });
    }
    if (!chosen.wide) return invalid_argument("only the stepwise kernel serves ", label_);
    return each(wide_schedules(problem_, pass, device_), *chosen.wide,
                [&](const wide::Schedule& s) { return wide::run(args, s, rings_, device_, nullptr); });
  }

  static std::string describe(const Schedule& s) {
    const Tiling& t = kTilings[s.tiling];
    return concat(t.width, ',', t.units, ',', t.thread_units, ',', s.tiles, ',', s.rows, ',');
  }
  static std::string describe(const wide::Schedule& s) { return concat(",,,,", s.rows, ',', s.teams); }

  Problem problem_;
  Device device_;
  std::string label_;
  T *want_, *rings_;
};

Status sweep_all() {
  const std::map<std::string, CellKind> cells = {
      {"lstm", CellKind::kLstm}, {"gru", CellKind::kGru}, {"tanh", CellKind::kTanh}};
  Device device;
  JAXGPU_TRY(query_current_device(&device));
  for (int blocks = 1; blocks <= kMaxClusterBlocks; ++blocks) {
    std::cerr << device.clusters[blocks] << (blocks < kMaxClusterBlocks ? " " : " clusters\n");
  }

  std::puts("cell,dtype,T,B,H,R,pass,width,units,thread_units,tiles,rows,teams,estimate,us_a_step,error");
  std::string cell, dtype;
  for (int t, b, h, r; std::cin >> cell >> dtype >> t >> b >> h >> r;) {
    const std::string label = concat(cell, ',', dtype, ',', t, ',', b, ',', h, ',', r);
    if (!cells.count(cell) || (dtype != "f16" && dtype != "f32") || h % kUnitAlignment != 0 ||
        std::min({t, b, h, r}) < 1 || r > 2) {
      return invalid_argument("cannot sweep ", label);
    }
    const DType type = dtype == "f16" ? DType::kFloat16 : DType::kFloat32;
    const Problem problem = {cells.at(cell), type, 1, r, t, b, h, h, true, false, INFINITY};
    JAXGPU_TRY(type == DType::kFloat16 ? Sweep<float16>(problem, device, label).run()
                                       : Sweep<float>(problem, device, label).run());
    std::fflush(stdout);
  }
  return {};
}

}  // namespace
}  // namespace jaxgpu::rnn

int main() {
  const jaxgpu::Status status = jaxgpu::rnn::sweep_all();
  if (!status.ok()) std::cerr << status.message << '\n';
  return !status.ok();
}
