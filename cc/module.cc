// The Python extension: the table of custom calls, and a view of the planners.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>

#include "conv/handler.h"
#include "gemm/arguments.h"
#include "gemm/handler.h"
#include "gemm/pipeline.h"
#include "rnn/cost_model.h"
#include "rnn/handler.h"
#include "rnn/planner.h"
#include "runtime/bindings.h"
#include "scan/handler.h"
#include "tokens/handler.h"

namespace jaxgpu {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

std::vector<Target> all_targets() {
  std::vector<Target> all;
  for (const auto& family :
       {conv::targets(), gemm::targets(), rnn::targets(), scan::targets(), tokens::targets()}) {
    all.insert(all.end(), family.begin(), family.end());
  }
  return all;
}

void bind_handlers(nb::module_& module) {
  const auto capsule = [](XLA_FFI_Handler* handler) {
    return nb::capsule(reinterpret_cast<void*>(handler));
  };
  module.def("handlers", [=] {
    nb::dict table;
    for (const Target& target : all_targets()) {
      nb::dict stages;
      stages["prepare"] = capsule(target.prepare);
      stages["initialize"] = capsule(target.initialize);
      stages["execute"] = capsule(target.execute);
      table[target.name] = stages;
    }
    return table;
  });
  module.def("checkers", [=] {
    nb::dict table;
    for (const Target& target : all_targets()) table[target.name] = capsule(target.check);
    return table;
  });
}

// Each buffer is given as the number of its DataType, and its shape.
using Buffers = std::vector<std::pair<int, Shape>>;

std::vector<Launch> list_launches(const Device& device, std::string_view name,
                                  const Buffers& operands, const Buffers& results,
                                  const decltype(Frame::attributes)& attributes) {
  Frame frame = {{}, {}, attributes};
  for (const auto& [type, shape] : operands)
    frame.operands.push_back({ffi::DataType(type), shape, {}});
  for (const auto& [type, shape] : results)
    frame.results.push_back({ffi::DataType(type), shape, {}});
  frame.forget_addresses();
  for (const Target& target : all_targets()) {
    if (target.name != name) continue;
    ListingQueue queue(device);
    raise_unless_ok(target.enqueue(frame, &queue));
    return queue.launches();
  }
  throw std::invalid_argument(concat("unknown target ", name));
}

// A cost model's constants, which Python sees as a list in the order of their header.
template <class Costs>
using CostList = std::array<double, sizeof(Costs) / sizeof(double)>;

template <class To, class From>
To same_bytes(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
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
      .def_prop_ro("tensor_cores",
                   [](const Schedule& s) { return s.arithmetic != Arithmetic::kFma; })
      .def_prop_ro("width", [](const Schedule& s) { return kTilings[s.tiling].width; })
      .def_prop_ro("block_units", [](const Schedule& s) { return kTilings[s.tiling].units; });
  bind_schedule<wide::Schedule>(module, "WideSchedule", "wide")
      .def_ro("rows", &wide::Schedule::rows)
      .def_ro("teams", &wide::Schedule::teams);
  bind_schedule<streaming::Schedule>(module, "StreamingSchedule", "streaming")
      .def_ro("rows", &streaming::Schedule::rows)
      .def_ro("units", &streaming::Schedule::units)
      .def_ro("splits", &streaming::Schedule::splits)
      .def_ro("band", &streaming::Schedule::band)
      .def_ro("keeps_weights", &streaming::Schedule::keeps_weights);
  bind_schedule<tiny::Schedule>(module, "TinySchedule", "tiny");
  bind_schedule<stepwise::Schedule>(module, "StepwiseSchedule", "stepwise")
      .def_ro("rows", &stepwise::Schedule::rows)
      .def_ro("cooperative", &stepwise::Schedule::cooperative)
      .def_prop_ro("tensor_cores",
                   [](const stepwise::Schedule& s) { return s.arithmetic != Arithmetic::kFma; });
  module.attr("RNN_TILINGS") = kTilingCount;
  const auto fitted = same_bytes<CostList<Costs>>(Costs{});
  module.attr("RNN_COSTS") = fitted;

  using Counts = std::array<int, sizeof(GeneratedCell) / sizeof(int)>;
  module.def(
      "rnn_plans",
      [](const Device& whole_device, std::string_view cell, std::string_view dtype, int layers,
         int steps, int batch, int hidden, bool backward, bool portable, bool tensor_cores,
         bool tf32x3, bool has_ring, bool may_stream, const Counts& generated, int stages,
         int inputs, const CostList<Costs>& costs) {
        const Device device = portable ? whole_device.portable() : whole_device;
        const auto kind = cell == "generated" ? CellKind::kGenerated : parse_cell(cell);
        if (!kind) throw std::invalid_argument(concat("unknown cell ", cell));
        const DType type = dtype == "float32"   ? DType::kFloat32
                           : dtype == "float16" ? DType::kFloat16
                                                : DType::kBFloat16;
        const int pitch = round_up(hidden, kUnitAlignment);
        const Problem problem = {*kind,  type,  layers,   1,
                                 steps,  batch, hidden,   pitch,
                                 true,   false, INFINITY, same_bytes<GeneratedCell>(generated),
                                 stages, inputs};
        const Pass pass = backward ? Pass::kBackward : Pass::kForward;
        const Limits limits = {arithmetic(tensor_cores, tf32x3), has_ring, may_stream};
        std::vector<std::pair<Plan, double>> priced;
        for (const Plan& p : candidates(problem, pass, limits, device)) {
          priced.emplace_back(p,
                              cycles_per_step(problem, pass, p, device, same_bytes<Costs>(costs)));
        }
        return priced;
      },
      "device"_a, nb::kw_only(), "cell"_a, "dtype"_a, "layers"_a, "steps"_a, "batch"_a, "hidden"_a,
      "backward"_a, "portable"_a, "tensor_cores"_a, "tf32x3"_a, "has_ring"_a, "may_stream"_a,
      "generated"_a = Counts{}, "stages"_a = 1, "inputs"_a = 0, "costs"_a = fitted);
}

void bind_gemm_planner(nb::module_& module) {
  using namespace gemm;
  constexpr const char* kKernels[] = {"fma", "mma", "wgmma", "stencil"};
  nb::class_<Plan>(module, "GemmPlan")
      .def_prop_ro("kernel", [=](const Plan& p) { return kKernels[static_cast<int>(p.kernel)]; })
      .def_prop_ro("rows", [](const Plan& p) { return p.tile().rows; })
      .def_prop_ro("columns", [](const Plan& p) { return p.tile().columns; })
      .def_ro("tiling", &Plan::tiling)
      .def_prop_ro("stages", [](const Plan& p) { return p.schedule.stages; })
      .def_prop_ro("cluster", [](const Plan& p) { return p.schedule.cluster; });
  const auto fitted = same_bytes<CostList<Costs>>(Costs{});
  module.attr("GEMM_COSTS") = fitted;

  module.def(
      "gemm_plans",
      [](const Device& whole_device, std::string_view mode, int batch, int m, int n, int k,
         int splits, int result_itemsize, int stages, bool portable, bool gathers, bool thin,
         int itemsize, bool a_k_major, const CostList<Costs>& costs) {
        const Device device = portable ? whole_device.portable() : whole_device;
        const auto known = parse_mode(mode);
        if (!known) throw std::invalid_argument(concat("unknown mode ", mode));
        Product p = {};
        p.mode = *known;
        p.batch = batch;
        const DType type = itemsize == 4 ? DType::kFloat32 : piece_type(p.mode);
        p.a = Operand::dense(nullptr, type, batch, m, k, a_k_major);
        p.b = Operand::dense(nullptr, type, batch, n, k, true);
        p.c_type = result_itemsize == 4 ? DType::kFloat32 : DType::kFloat16;
        p.gathers = gathers;  // With no images to describe, the copy engine cannot do it.
        p.is_thin = thin;
        Workspace none;
        return Pipeline(p, nullptr, splits, false, none)
            .plans({portable, stages}, device, same_bytes<Costs>(costs));
      },
      "device"_a, nb::kw_only(), "mode"_a, "batch"_a, "m"_a, "n"_a, "k"_a, "splits"_a,
      "result_itemsize"_a, "stages"_a, "portable"_a, "gathers"_a, "thin"_a = false,
      "itemsize"_a = 4, "a_k_major"_a = true, "costs"_a = fitted);
}

}  // namespace
}  // namespace jaxgpu

NB_MODULE(_jaxgpu_cuda, module) {
  using namespace jaxgpu;
  module.attr("JAXLIB_VERSION") = JAXGPU_JAXLIB_VERSION;
  bind_runtime(module);
  bind_handlers(module);
  module.def("launches", list_launches);
  bind_gemm_planner(module);
  bind_rnn_planner(module);
}
