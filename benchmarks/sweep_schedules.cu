// Times every schedule of the resident kernel beside the planner's estimate, and checks each
// against the FMA kernel. The constants in the planner's cost model are fitted to this output.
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

namespace jaxgpu::rnn {
namespace {

Status checked(cudaError_t error) { return cuda_status(error, "sweeping"); }

template <class T>
__global__ void fill_uniform(T* data, int64_t size, float bound) {
  for (int64_t i = blockIdx.x * 256 + threadIdx.x; i < size; i += gridDim.x * 256) {
    uint64_t bits = (i + size) * 0x9e3779b97f4a7c15u;
    bits = (bits ^ bits >> 31) * 0xbf58476d1ce4e5b9u;
    data[i] = bound * ((bits >> 40) * 0x1p-23f - 1);
  }
}

// sums += (|got - want|^2, |want|^2)
template <class T>
__global__ void compare(const T* got, const T* want, int64_t size, float* sums) {
  float error = 0, norm = 0;
  for (int64_t i = blockIdx.x * 256 + threadIdx.x; i < size; i += gridDim.x * 256) {
    const float a = got[i], b = want[i];
    error += (a - b) * (a - b);
    norm += b * b;
  }
  atomicAdd(sums, error);
  atomicAdd(sums + 1, norm);
}

template <class T>
class Sweep {
 public:
  Sweep(const Problem& problem, const Device& device, std::string label)
      : problem_(problem), device_(device), label_(std::move(label)) {}

  ~Sweep() {
    for (void* block : blocks_) cudaFree(block);
  }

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
    JAXGPU_TRY(allocate(states, 1, &h, &c, &sums_));
    JAXGPU_TRY(allocate(2 * states, 1, &scratch));

    ForwardArgs forward = {problem_, projection, w_hh};
    forward.y = y;
    forward.final = {h, c};
    Workspace workspace(scratch, 2 * states * sizeof(T));
    JAXGPU_TRY(run_stepwise(forward, {problem_, workspace}, Arithmetic::kFma, nullptr));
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
  template <class... Elements>
  Status allocate(int64_t size, float bound, Elements**... arrays) {
    for (auto* array : {arrays...}) {
      JAXGPU_TRY(checked(cudaMalloc(array, size * sizeof(**array))));
      blocks_.push_back(*array);
      fill_uniform<<<1024, 256>>>(*array, size, bound);
    }
    return checked(cudaGetLastError());
  }

  // `result` holds the right answer on entry.
  template <class Args>
  Status sweep(const char* name, const Args& args, Pass pass, T* result, int64_t size) {
    JAXGPU_TRY(checked(cudaMemcpy(want_, result, size * sizeof(T), cudaMemcpyDeviceToDevice)));
    const double best = cost(pass, *plan(problem_, pass, {}, device_).resident);
    for (const Schedule& schedule : resident_schedules(problem_, pass, device_)) {
      if (cost(pass, schedule) > 2.5 * best) continue;
      float micros, sums[2];
      JAXGPU_TRY(checked(cudaMemset(result, 0xff, size * sizeof(T))));
      JAXGPU_TRY(time([&] { return run_resident(args, schedule, device_, nullptr); }, &micros));
      JAXGPU_TRY(checked(cudaMemset(sums_, 0, sizeof(sums))));
      compare<<<128, 256>>>(result, want_, size, sums_);
      JAXGPU_TRY(checked(cudaMemcpy(sums, sums_, sizeof(sums), cudaMemcpyDeviceToHost)));

      const Tiling& tiling = kTilings[schedule.tiling];
      std::printf("%s,%s,%d,%d,%d,%d,%d,%.0f,%.4f,%.1e\n", label_.c_str(), name, tiling.width,
                  tiling.units, tiling.thread_units, schedule.tiles, schedule.rows,
                  cost(pass, schedule), micros / problem_.steps, std::sqrt(sums[0] / sums[1]));
    }
    return {};
  }

  double cost(Pass pass, const Schedule& schedule) const {
    return cycles_per_step(problem_, pass, schedule, device_);
  }

  // The second of two launches, which is enqueued while the first still runs.
  template <class Launch>
  Status time(Launch launch, float* micros) const {
    cudaEvent_t events[2];
    for (cudaEvent_t& event : events) {
      JAXGPU_TRY(checked(cudaEventCreate(&event)));
      JAXGPU_TRY(launch());
      JAXGPU_TRY(checked(cudaEventRecord(event)));
    }
    JAXGPU_TRY(checked(cudaEventSynchronize(events[1])));
    JAXGPU_TRY(checked(cudaEventElapsedTime(micros, events[0], events[1])));
    *micros *= 1000;
    for (cudaEvent_t event : events) JAXGPU_TRY(checked(cudaEventDestroy(event)));
    return {};
  }

  Problem problem_;
  Device device_;
  std::string label_;
  std::vector<void*> blocks_;
  T* want_;
  float* sums_;
};

Status sweep_all() {
  const std::map<std::string, CellKind> cells = {
      {"lstm", CellKind::kLstm}, {"gru", CellKind::kGru}, {"tanh", CellKind::kTanh}};
  Device device;
  JAXGPU_TRY(query_current_device(&device));
  for (int blocks = 1; blocks <= kMaxClusterBlocks; ++blocks) {
    std::cerr << device.clusters[blocks] << (blocks < kMaxClusterBlocks ? " " : " clusters\n");
  }

  std::puts("cell,dtype,T,B,H,R,pass,width,units,thread_units,tiles,rows,estimate,us_a_step,error");
  std::string cell, dtype;
  for (int t, b, h, r; std::cin >> cell >> dtype >> t >> b >> h >> r;) {
    const std::string label = concat(cell, ',', dtype, ',', t, ',', b, ',', h, ',', r);
    if (!cells.count(cell) || (dtype != "f16" && dtype != "f32") || h % kUnitAlignment != 0 ||
        std::min({t, b, h, r}) < 1 || r > 2) {
      return invalid_argument("cannot sweep ", label);
    }
    const DType type = dtype == "f16" ? DType::kFloat16 : DType::kFloat32;
    const Problem problem = {cells.at(cell), type, 1, r, t, b, h, h, true, false, INFINITY};
    if (!plan(problem, Pass::kForward, {}, device).resident) {
      return invalid_argument("no resident kernel for ", label);
    }
    JAXGPU_TRY(type == DType::kFloat16 ? Sweep<float16>(problem, device, label).run()
                                       : Sweep<float>(problem, device, label).run());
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
