// Times every schedule of the wgmma kernel beside the planner's estimate, with the mma and FMA
// kernels for scale, and checks each against the last.
//
// Reads lines of "mode M N K layouts" (say "highest 4096 4096 4096 nn"), and writes CSV. A "t" in
// the layouts transposes that operand. Mode "fp16" has float16 operands; the others have float32.
// A number in place of the layouts asks for a padded 3 x 3 convolution on images of that side.
#include <cstdio>
#include <iostream>
#include <map>
#include <string>

#include "common/packed.cuh"
#include "gemm/layout.h"
#include "gemm/pipeline.h"
#include "sweep.cuh"

namespace jaxgpu::gemm {
namespace {

template <class T>
Status sweep(const std::string& label, Mode mode, int m, int n, int k, const std::string& layouts,
             const Device& device) {
  const DType type = sizeof(T) == 4 ? DType::kFloat32 : DType::kFloat16;
  const int64_t size = int64_t{m} * n, scratch_floats = 4 * int64_t{m + n} * (k + 64);
  Bench bench;
  T *a, *b, *c, *want;
  float* scratch;
  JAXGPU_TRY(bench.allocate(int64_t{m} * k, 1, &a));
  JAXGPU_TRY(bench.allocate(int64_t{n} * k, 1, &b));
  JAXGPU_TRY(bench.allocate(size, 1, &c, &want));
  JAXGPU_TRY(bench.allocate(scratch_floats, 1, &scratch));

  Product product = {mode,
                     1,
                     Operand::dense(a, type, 1, m, k, layouts[0] == 'n'),
                     Operand::dense(b, type, 1, n, k, layouts[1] == 't'),
                     {},
                     {},
                     c,
                     type};
  int splits = wanted_splits(mode, n, k);
  if (const int side = std::atoi(layouts.c_str()); side > 0) {
    if (m % (side * side) || k % 9) return invalid_argument("cannot sweep ", label);
    const Sweep axis = {side, side, 3, 1, 1, 1};
    product.gathers = true;
    product.patches = Patches(m / (side * side), axis, axis, k / 9);
    product.a = Operand::images(a, type, 1, product.patches);
    product.b = Operand::dense(b, type, 1, n, k, false);
    splits = 1;
  }
  Workspace workspace(scratch, scratch_floats * sizeof(float));
  const Pipeline pipeline(product, nullptr, splits, workspace);
  JAXGPU_TRY(workspace.check());
  const Product& packed = pipeline.packed();

  const Plan chosen = plan(packed, {}, device);
  const double best = cycles(packed, chosen.schedule, device);
  std::vector<Plan> plans = {{Kernel::kFma, {}}, plan(packed, {true}, device)};
  for (const Schedule& schedule : wgmma_schedules(packed, {}, device)) {
    if (cycles(packed, schedule, device) < 1.4 * best) plans.push_back({Kernel::kWgmma, schedule});
  }

  for (const auto& [kernel, schedule] : plans) {
    const int repeats = kernel == Kernel::kWgmma ? std::max(3., 2e7 / best) : 1;
    const auto run = [&, plan = Plan{kernel, schedule}] {
      return pipeline.run(plan, device, nullptr);
    };
    float micros, kernel_micros, error;
    JAXGPU_TRY(checked(cudaMemset(c, 0xff, size * sizeof(T))));
    JAXGPU_TRY(Bench::time(run, repeats, &micros));
    if (kernel == Kernel::kFma) {
      JAXGPU_TRY(checked(cudaMemcpy(want, c, size * sizeof(T), cudaMemcpyDeviceToDevice)));
    }
    JAXGPU_TRY(bench.relative_error(c, want, size, &error));

    std::printf("%s,%.1f,%.0f,%.2e,", label.c_str(), micros, 2e-6 * size * k / micros, error);
    if (kernel != Kernel::kWgmma) {
      std::puts(kernel == Kernel::kFma ? "fma,,,," : "mma,,,,");
      continue;
    }
    const auto multiply = gathers_by_threads(packed) ? run_gathering_wgmma : run_wgmma;
    const auto alone = [&, s = schedule] { return multiply(packed, s, device, nullptr); };
    JAXGPU_TRY(Bench::time(alone, repeats, &kernel_micros));
    std::printf("%dx%d,%d,%d,%.1f,%.3f\n", kTiles[schedule.tile].rows,
                kTiles[schedule.tile].columns, schedule.cluster, schedule.stages, kernel_micros,
                cycles(packed, schedule, device) / best);
  }
  return {};
}

Status sweep_all() {
  const std::map<std::string, Mode> modes = {{"highest", Mode::kHighest},
                                             {"tf32x3", Mode::kTf32x3},
                                             {"tf32", Mode::kTf32},
                                             {"fp16", Mode::kFp16}};
  Device device;
  JAXGPU_TRY(query_current_device(&device));
  if (!device.is_hopper()) return invalid_argument("this sweep needs a Hopper GPU");

  std::puts("mode,M,N,K,layouts,us,tflops,error,tile,cluster,stages,kernel_us,estimate_over_best");
  std::string name, layouts;
  for (int m, n, k; std::cin >> name >> m >> n >> k >> layouts;) {
    const std::string label = concat(name, ',', m, ',', n, ',', k, ',', layouts);
    if (!modes.count(name) || std::min(m, n) < 1 || k < 128) {
      return invalid_argument("cannot sweep ", label);
    }
    const auto run = name == "fp16" ? sweep<float16> : sweep<float>;
    JAXGPU_TRY(run(label, modes.at(name), m, n, k, layouts, device));
    std::fflush(stdout);
  }
  return {};
}

}  // namespace
}  // namespace jaxgpu::gemm

int main() {
  const jaxgpu::Status status = jaxgpu::gemm::sweep_all();
  if (!status.ok()) std::cerr << status.message << '\n';
  return !status.ok();
}
