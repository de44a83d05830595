#include "runtime/bindings.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "runtime/compiler.h"
#include "runtime/context.h"
#include "runtime/disk_cache.h"
#include "runtime/queue.h"
#include "runtime/sources.h"

namespace jaxgpu {

void bind_runtime(nanobind::module_& module) {
  namespace nb = nanobind;
  using namespace nb::literals;
  const nb::call_guard<nb::gil_scoped_release> without_the_gil;

  nb::class_<Device>(module, "Device")
      .def(
          "__init__",
          [](Device* self, int compute_capability, int multiprocessors, int shared_bytes,
             const decltype(Device::clusters)& clusters, bool is_geforce, bool can_cooperate) {
            new (self) Device(compute_capability, is_geforce);
            self->multiprocessors = multiprocessors;
            self->shared_bytes = shared_bytes;
            if (self->instructions.has_clusters()) self->clusters = clusters;
            self->can_cooperate = can_cooperate;
          },
          "compute_capability"_a, "multiprocessors"_a, "shared_bytes"_a, "clusters"_a,
          nb::kw_only(), "is_geforce"_a = false, "can_cooperate"_a = true)
      .def_ro("compute_capability", &Device::compute_capability)
      .def_ro("multiprocessors", &Device::multiprocessors)
      .def_ro("shared_bytes", &Device::shared_bytes)
      .def_ro("clusters", &Device::clusters)
      .def_ro("can_cooperate", &Device::can_cooperate)
      .def_prop_ro("instructions",
                   [](const Device& device) {
                     constexpr const char* kNames[] = {"turing", "ampere", "blackwell", "hopper"};
                     return kNames[device.instructions.set];
                   })
      .def_prop_ro("fma_rate", [](const Device& device) { return device.rates.fma; })
      .def_prop_ro("mma_rate", [](const Device& device) { return device.rates.mma; })
      .def("portable", &Device::portable)
      .def("pretending", &Device::pretending);
  module.def(
      "configure", [](std::optional<Device> pretended) { settings() = {pretended}; }, nb::kw_only(),
      "pretended"_a.none());
  module.def(
      "query_device",
      [](int ordinal) {
        Device device;
        raise_unless_ok(query_device(ordinal, &device));
        return device;
      },
      without_the_gil);

  nb::class_<Launch>(module, "Launch")
      .def_prop_ro("kernel", [](const Launch& launch) { return launch.kernel.name; })
      .def_prop_ro("blocks", [](const Launch& launch) { return launch.grid.blocks; })
      .def_prop_ro("is_cooperative", [](const Launch& launch) { return launch.grid.together; })
      .def_prop_ro("threads", [](const Launch& launch) { return launch.grid.threads; })
      .def_prop_ro("shared_bytes", [](const Launch& launch) { return launch.grid.shared_bytes; })
      .def("start_compiling",
           [](const Launch& launch, int compute_capability) {
             start_compiling(launch.kernel, compute_capability);
           })
      .def(
          "compile",
          [](const Launch& launch, int compute_capability) {
            const auto compiling = start_compiling(launch.kernel, compute_capability);
            raise_unless_ok(compiling.get().status);
            return compiling.get().binary;
          },
          without_the_gil);
  nb::class_<Binary>(module, "Binary")
      .def_ro("log", &Binary::log)
      .def_prop_ro("image", [](const Binary& binary) {
        return nb::bytes(binary.image.data(), binary.image.size());
      });

  module.attr("HEADERS") = sources().digest;
  Py_AtExit(stop_compiling);  // It comes after Python's own hooks, which may still run kernels.
  module.def("set_nvrtc_candidates", Nvrtc::set_candidates);
  module.def("nvrtc", [] {
    const Nvrtc* nvrtc = nullptr;
    if (const Status status = Nvrtc::get(&nvrtc); !status.ok()) {
      PyErr_Format(PyExc_RuntimeError, "%s",
                   status.message.c_str());  // Its paths may be any bytes.
      throw nb::python_error();
    }
    return std::pair(nvrtc->version(), std::filesystem::path(nvrtc->path()));
  });
  module.def("cache_folder", [] {
    const std::filesystem::path folder = disk_cache::folder();
    return folder.empty() ? std::nullopt : std::optional(folder);
  });
  module.def("counts", [] {
    nb::dict table;
    table["compiled"] = counts().compiled.load();
    table["read_from_disk"] = counts().read_from_disk.load();
    table["loaded_late"] = counts().loaded_late.load();
    return table;
  });
}

}  // namespace jaxgpu
