// Times every promising way to run a recurrence beside the planner's estimate, and checks each
// against the FMA kernel. The constants in the planner's cost model are fitted to this output.
//
// Reads lines of "cell type T B H directions" (say "lstm f16 256 32 256 1"), and writes CSV. The
// type is f16, f32, or x3 for float32 in split arithmetic.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <iostream>
#include <map>
#include <string>

#include "common/packed.cuh"
#include "rnn/planner.h"
#include "sweep.cuh"

namespace jaxgpu::rnn {
namespace {

template <class T>
class Sweep : Bench {
 public:
  Sweep(const Problem& problem, Limits limits, const Device& device, std::string label)
      : problem_(problem), limits_(limits), device_(device), label_(std::move(label)) {}

  Status run() {
    const int64_t gates = gate_count(problem_.cell), hidden = problem_.pitch;
    const int64_t states = problem_.layers() * problem_.batch * hidden;
    const int64_t cells = states * problem_.steps;

    T *projection, *w_hh, *y, *pre, *h_before, *d_projection, *d_recurrent;
    float *c_before, *h, *c, *bias, *d_bias;
    JAXGPU_TRY(allocate(gates * cells, 1, &projection, &d_projection, &d_recurrent, &want_));
    JAXGPU_TRY(allocate(problem_.layers() * gates * hidden * hidden, 1 / std::sqrt(hidden), &w_hh));
    JAXGPU_TRY(allocate(cells, 1, &y, &h_before));
    JAXGPU_TRY(allocate(4 * cells, 1, &pre));
    JAXGPU_TRY(allocate(cells, 1, &c_before));
    JAXGPU_TRY(allocate(states, 1, &h, &c));
    JAXGPU_TRY(allocate(4 * states, 1, &bias, &d_bias));
    const int64_t scratch_bytes =
        std::max(wide::ring_bytes(problem_, Pass::kBackward),
                 streaming::ScratchBytes(problem_, Pass::kForward).total());
    JAXGPU_TRY(allocate(scratch_bytes / sizeof(T), 1, &scratch_));

    ForwardArgs forward = {problem_, projection, w_hh, bias};
    forward.y = y;
    forward.final = {h, c};
    JAXGPU_TRY(stepwise::run_by_fma(forward, scratch_, device_, nullptr));
    JAXGPU_TRY(sweep("inference", forward, y, cells));
    forward.residuals = {pre, h_before, c_before};
    JAXGPU_TRY(sweep("forward", forward, y, cells));

    BackwardArgs backward = {problem_, w_hh, {}, {pre, h_before, c_before}, y};
    backward.d_projection = d_projection;
    backward.d_recurrent = d_recurrent;
    backward.d_bias = d_bias;
    backward.d_initial = {h, c};
    JAXGPU_TRY(stepwise::run_by_fma(backward, scratch_, device_, nullptr));
    return sweep("backward", backward, d_projection, gates * cells);
  }

 private:
  // `result` holds the right answer on entry.
  template <class Args>
  Status sweep(const char* name, const Args& args, T* result, int64_t size) {
    JAXGPU_TRY(checked(cudaMemcpy(want_, result, size * sizeof(T), cudaMemcpyDeviceToDevice)));
    const auto cost = [&](const Plan& p) {
      return cycles_per_step(problem_, Args::kPass, p, device_);
    };
    const std::vector<Plan> plans = candidates(problem_, Args::kPass, limits_, device_);
    for (const Plan& plan : plans) {
      const auto is_far_better = [&](const Plan& other) {
        return other.index() == plan.index() && 2.5 * cost(other) < cost(plan);
      };
      if (std::any_of(plans.begin(), plans.end(), is_far_better)) continue;
      float micros, error;
      JAXGPU_TRY(checked(cudaMemset(result, 0xff, size * sizeof(T))));
      JAXGPU_TRY(
          time([&] { return rnn::run(args, plan, scratch_, device_, nullptr); }, 1, &micros));
      JAXGPU_TRY(relative_error(result, want_, size, &error));
      const std::string how = std::visit([](const auto& s) { return describe(s); }, plan);
      std::printf("%s,%s,%s,%.0f,%.4f,%.1e\n", label_.c_str(), name, how.c_str(), cost(plan),
                  micros / problem_.steps, error);
    }
    return {};
  }

  static std::string describe(const tiny::Schedule&) { return "tiny,,,,,,,,"; }
  static std::string describe(const Schedule& s) {
    const Tiling& t = kTilings[s.tiling];
    return concat("resident,", t.width, ',', t.units, ',', t.thread_units, ',', s.tiles, ',',
                  s.rows, ",,,");
  }
  static std::string describe(const wide::Schedule& s) {
    return concat("wide,,,,,", s.rows, ',', s.teams, ",,");
  }
  static std::string describe(const streaming::Schedule& s) {
    return concat("streaming,,", s.units, ",,,", s.rows, ",,", s.splits, ',', s.band);
  }
  static std::string describe(const stepwise::Schedule& s) {
    return concat("stepwise,,,,,", s.rows, ",,,");
  }

  Problem problem_;
  Limits limits_;
  Device device_;
  std::string label_;
  T *want_, *scratch_;
};

Status sweep_all() {
  const std::map<std::string, CellKind> cells = {
      {"lstm", CellKind::kLstm}, {"gru", CellKind::kGru}, {"tanh", CellKind::kTanh}};
  Device device;
  JAXGPU_TRY(query_current_device(&device));
  for (int blocks = 1; blocks <= kMaxClusterBlocks; ++blocks) {
    std::cerr << device.clusters[blocks] << (blocks < kMaxClusterBlocks ? " " : " clusters\n");
  }

  std::puts(
      "cell,type,T,B,H,R,pass,kernel,width,units,thread_units,tiles,rows,teams,splits,band,"
      "estimate,us_a_step,error");
  std::string cell, dtype;
  for (int t, b, h, r; std::cin >> cell >> dtype >> t >> b >> h >> r;) {
    const std::string label = concat(cell, ',', dtype, ',', t, ',', b, ',', h, ',', r);
    if (!cells.count(cell) || (dtype != "f16" && dtype != "f32" && dtype != "x3") ||
        h % kUnitAlignment != 0 || std::min({t, b, h, r}) < 1 || r > 2) {
      return invalid_argument("cannot sweep ", label);
    }
    const DType type = dtype == "f16" ? DType::kFloat16 : DType::kFloat32;
    const Problem problem = {cells.at(cell), type, 1, r, t, b, h, h, true, false, INFINITY};
    const Limits limits = {false, dtype == "x3" ? Arithmetic::kSplit : Arithmetic::kTensorCore};
    JAXGPU_TRY(type == DType::kFloat16 ? Sweep<float16>(problem, limits, device, label).run()
                                       : Sweep<float>(problem, limits, device, label).run());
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
