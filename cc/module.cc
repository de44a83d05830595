// The Python extension: the table of custom calls, and a view of the device and the planner.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>

#include <cmath>
#include <stdexcept>

#include "common/device.h"
#include "conv/handler.h"
#include "gemm/arguments.h"
#include "gemm/handler.h"
#include "gemm/pipeline.h"
#include "rnn/handler.h"
#include "rnn/planner.h"
#include "tokens/handler.h"

namespace jaxgpu {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

nb::dict handlers(XLA_FFI_Handler* Target::* which) {
  nb::dict table;
  for (const auto& family : {conv::targets(), gemm::targets(), rnn::targets(), tokens::targets()}) {
    for (const Target& target : family) {
      table[target.name] = nb::capsule(reinterpret_cast<void*>(target.*which));
    }
  }
  return table;
}

void bind_device(nb::module_& module) {
  nb::class_<Device>(module, "Device")
      .def(nb::init<int, int, int, decltype(Device::clusters)>(), "compute_capability"_a,
           "multiprocessors"_a, "shared_bytes"_a, "clusters"_a)
      .def_ro("compute_capability", &Device::compute_capability)
      .def_ro("multiprocessors", &Device::multiprocessors)
      .def_ro("shared_bytes", &Device::shared_bytes)
      .def_ro("clusters", &Device::clusters);

  module.def("query_device", [](int ordinal) {
    Device device;
    const Status status = query_device(ordinal, &device);
    if (!status.ok()) throw std::runtime_error(status.message);
    return device;
  });
}

template <class Schedule>
nb::class_<Schedule> bind_schedule(nb::module_& module, const char* name, const char* kernel) {
  nb::class_<Schedule> type(module, name);
  type.attr("kernel") = kernel;
  return type;
}

void bind_rnn_planner(nb::module_& module) {
  using namespace rnn;
  bind_schedule<Schedule>(module, "ResidentSchedule", "resident")
      .def_ro("tiling", &Schedule::tiling)
      .def_ro("tiles", &Schedule::tiles)
      .def_ro("rows", &Schedule::rows)
      .def_prop_ro("width", [](const Schedule& s) { return kTilings[s.tiling].width; })
      .def_prop_ro("block_units", [](const Schedule& s) { return kTilings[s.tiling].units; });
  bind_schedule<wide::Schedule>(module, "WideSchedule", "wide")
      .def_ro("rows", &wide::Schedule::rows)
      .def_ro("teams", &wide::Schedule::teams);
  bind_schedule<streaming::Schedule>(module, "StreamingSchedule", "streaming")
      .def_ro("rows", &streaming::Schedule::rows)
      .def_ro("units", &streaming::Schedule::units)
      .def_ro("splits", &streaming::Schedule::splits)
      .def_ro("band", &streaming::Schedule::band);
  bind_schedule<tiny::Schedule>(module, "TinySchedule", "tiny");
  bind_schedule<stepwise::Schedule>(module, "StepwiseSchedule", "stepwise")
      .def_ro("rows", &stepwise::Schedule::rows)
      .def_prop_ro("tensor_cores",
                   [](const stepwise::Schedule& s) { return s.arithmetic != Arithmetic::kFma; });
  module.attr("RNN_TILINGS") = kTilingCount;

  module.def(
      "plan_rnn",
      [](const Device& device, std::string_view cell, int itemsize, int layers, int steps,
         int batch, int hidden, bool backward, bool portable, bool tensor_cores, bool split,
         bool has_ring, bool may_stream) {
        const auto kind = parse_cell(cell);
        if (!kind) throw std::invalid_argument(concat("unknown cell ", cell));
        const DType type = itemsize == 4 ? DType::kFloat32 : DType::kFloat16;
        const int pitch = round_up(hidden, kUnitAlignment);
        const Problem problem = {*kind,  type,  layers, 1,     steps,   batch,
                                 hidden, pitch, true,   false, INFINITY};
        return plan(problem, backward ? Pass::kBackward : Pass::kForward,
                    {portable, arithmetic(tensor_cores, split), has_ring, may_stream}, device);
      },
      "device"_a, nb::kw_only(), "cell"_a, "itemsize"_a, "layers"_a, "steps"_a, "batch"_a,
      "hidden"_a, "backward"_a, "portable"_a, "tensor_cores"_a, "split"_a, "has_ring"_a,
      "may_stream"_a);
}

void bind_gemm_planner(nb::module_& module) {
  using namespace gemm;
  constexpr const char* kKernels[] = {"fma", "mma", "wgmma"};
  nb::class_<Plan>(module, "GemmPlan")
      .def_prop_ro("kernel", [=](const Plan& p) { return kKernels[static_cast<int>(p.kernel)]; })
      .def_prop_ro("rows", [](const Plan& p) { return kTiles[p.schedule.tile].rows; })
      .def_prop_ro("columns", [](const Plan& p) { return kTiles[p.schedule.tile].columns; })
      .def_prop_ro("stages", [](const Plan& p) { return p.schedule.stages; })
      .def_prop_ro("cluster", [](const Plan& p) { return p.schedule.cluster; });

  module.def(
      "plan_gemm",
      [](const Device& device, std::string_view mode, int batch, int m, int n, int k, int splits,
         int result_itemsize, int stages, bool portable, bool gathers) {
        const auto known = parse_mode(mode);
        if (!known) throw std::invalid_argument(concat("unknown mode ", mode));
        Product p = {};
        p.mode = *known;
        p.batch = batch;
        p.a = Operand::dense(nullptr, DType::kFloat32, batch, m, k, true);
        p.b = Operand::dense(nullptr, DType::kFloat32, batch, n, k, true);
        p.c_type = result_itemsize == 4 ? DType::kFloat32 : DType::kFloat16;
        p.gathers = gathers;  // With no images to describe, the copy engine cannot do it.
        Workspace none;
        return plan(Pipeline(p, nullptr, splits, none).packed(), {portable, stages}, device);
      },
      "device"_a, nb::kw_only(), "mode"_a, "batch"_a, "m"_a, "n"_a, "k"_a, "splits"_a,
      "result_itemsize"_a, "stages"_a, "portable"_a, "gathers"_a);
}

}  // namespace
}  // namespace jaxgpu

NB_MODULE(_jaxgpu_cuda, module) {
  using namespace jaxgpu;
  module.attr("JAXLIB_VERSION") = JAXGPU_JAXLIB_VERSION;
  module.attr("CUDA_VERSION") = CUDART_VERSION;
  module.def("handlers", [] { return handlers(&Target::run); });
  module.def("checkers", [] { return handlers(&Target::check); });
  bind_device(module);
  bind_gemm_planner(module);
  bind_rnn_planner(module);
}
