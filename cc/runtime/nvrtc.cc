#include "runtime/nvrtc.h"

#include <dlfcn.h>

#include <filesystem>
#include <memory>
#include <mutex>

#include "runtime/driver.h"
#include "runtime/signals.h"
#include "runtime/sources.h"

namespace jaxgpu {
namespace {

using Program = struct OpaqueProgram*;

std::vector<std::filesystem::path>& candidates() {
  static auto& libraries = *new std::vector<std::filesystem::path>;
  return libraries;
}

std::string dotted(int version) { return concat(version / 100, '.', version % 100); }

}  // namespace

// All of NVRTC's functions return an int, so its header and the wheel that holds it are not needed.
template <class... Args>
Status Nvrtc::call(const char* function, Args... args) const {
  const auto address = reinterpret_cast<int (*)(Args...)>(dlsym(handle_, function));
  if (!address) return internal_error("it has no ", function);
  const int result = address(args...);
  if (result == 0) return {};
  const auto text = reinterpret_cast<const char* (*)(int)>(dlsym(handle_, "nvrtcGetErrorString"));
  return internal_error(function, " gave ", text ? text(result) : "an error");
}

void Nvrtc::set_candidates(std::vector<std::filesystem::path> libraries) {
  candidates() = std::move(libraries);
}

Status Nvrtc::get(const Nvrtc** nvrtc) {
  static auto& found = *new Nvrtc;
  static const Status& status = *new Status([] {
    std::string reasons;
    for (const std::string library : candidates()) {
      const Status loaded = found.load(library);
      if (loaded.ok()) return loaded;
      reasons += concat("\n  ", library, ": ", loaded.message);
    }
    return internal_error("the kernels are compiled by NVRTC ", dotted(kOldestNvrtc),
                          " or later, and none was found. Run `pip install --upgrade "
                          "\"jax[cuda13]\"` (or cuda12), or set JAXGPU_NVRTC to the path of a "
                          "libnvrtc.so. These were tried:",
                          reasons);
  }());
  *nvrtc = &found;
  return status;
}

Status Nvrtc::load(const std::string& library) {
  handle_ = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!handle_) return internal_error(dlerror());
  int major = 0, minor = 0, count = 0, driver = 0;
  JAXGPU_TRY(call("nvrtcVersion", &major, &minor));
  version_ = 100 * major + minor;
  if (version_ < kOldestNvrtc) return internal_error("version ", dotted(version_), " is too old");
  if (JAXGPU_CUDA(cuDriverGetVersion, &driver).ok() && driver > 0 && driver / 1000 < major) {
    return internal_error("it is for CUDA ", major, ", and the driver for CUDA ", driver / 1000);
  }
  JAXGPU_TRY(call("nvrtcGetNumSupportedArchs", &count));
  architectures_.resize(count);
  JAXGPU_TRY(call("nvrtcGetSupportedArchs", architectures_.data()));

  Dl_info where = {};
  path_ = dladdr(dlsym(handle_, "nvrtcVersion"), &where) ? where.dli_fname : library;
  std::error_code ignored;
  file_bytes_ = std::filesystem::file_size(path_, ignored);

  // NVRTC will ask the system's loader for its builtins library, and the loader does not look
  // beside NVRTC in a wheel, so load it here. If it is elsewhere, the loader may still find it.
  const auto builtins = std::filesystem::canonical(path_, ignored)
                            .replace_filename("libnvrtc-builtins.so." + dotted(version_));
  dlopen(builtins.c_str(), RTLD_NOW | RTLD_LOCAL);
  return {};
}

int Nvrtc::architecture_for(int compute_capability) const {
  int newest = 0;
  for (const int architecture : architectures_) {
    if (architecture <= compute_capability) newest = std::max(newest, architecture);
  }
  return newest;
}

// Compiles to a cubin, since a driver cannot read the PTX of a newer compiler. But a cubin runs
// only within its major version, so a GPU that this compiler does not know gets PTX. Such a GPU's
// driver is newer than the compiler.
std::vector<std::string> Nvrtc::options(const Kernel& kernel, int compute_capability) const {
  const int architecture = architecture_for(compute_capability);
  const bool is_known = architecture / 10 == compute_capability / 10;
  std::vector<std::string> options = {
      concat("--gpu-architecture=", is_known ? "sm_" : "compute_", architecture,
             kernel.instructions.has_wgmma() ? "a" : ""),
      "--std=c++17", "--device-as-default-execution-space", "--minimal", "--ptxas-options=-v"};
  if (version_ >= 1209) options.push_back("--no-cache");  // A hit in its own cache gives no log.
  return options;
}

std::string Nvrtc::describe(const Kernel& kernel, int compute_capability) const {
  std::string text = concat("NVRTC ", dotted(version_), " of ", file_bytes_, " bytes");
  for (const std::string& option : options(kernel, compute_capability)) text += ' ' + option;
  return text;
}

Status Nvrtc::compile(const Kernel& kernel, int compute_capability, Binary* binary) const {
  const std::string source = kernel.source(), name = kernel.qualified_name();
  const std::vector<std::string> own_options = options(kernel, compute_capability);
  std::vector<const char*> flags;
  for (const std::string& option : own_options) flags.push_back(option.c_str());

  Program program = nullptr;
  JAXGPU_TRY(call("nvrtcCreateProgram", &program, source.c_str(), "kernel.cu",
                  int(sources().names.size()), sources().texts.data(), sources().names.data()));
  const auto destroy = [&](Program p) { (void)call("nvrtcDestroyProgram", &p); };
  const std::unique_ptr<OpaqueProgram, decltype(destroy)> owner(program, destroy);
  const auto read = [&](const std::string& what, std::string* text) {
    size_t bytes = 0;
    JAXGPU_TRY(call(("nvrtcGet" + what + "Size").c_str(), program, &bytes));
    text->resize(bytes);
    return bytes ? call(("nvrtcGet" + what).c_str(), program, text->data()) : Status{};
  };

  JAXGPU_TRY(call("nvrtcAddNameExpression", program, name.c_str()));
  const SignalGuard signals(path_);
  const Status compiled = call("nvrtcCompileProgram", program, int(flags.size()), flags.data());
  JAXGPU_TRY(read("ProgramLog", &binary->log));
  binary->log = binary->log.c_str();  // Its size counted the final zero.
  if (!compiled.ok()) {
    return internal_error("NVRTC ", dotted(version_), " could not compile ", kernel.name,
                          " for sm_", compute_capability, ": ", compiled.message,
                          ". Upgrade jaxgpu and JAX's CUDA packages, or pass "
                          "implementation=\"jax\" to run without the kernels.\n",
                          binary->log);
  }
  const char* symbol = nullptr;
  JAXGPU_TRY(call("nvrtcGetLoweredName", program, name.c_str(), &symbol));
  binary->symbol = symbol;
  JAXGPU_TRY(read("CUBIN", &binary->image));
  return binary->image.empty() ? read("PTX", &binary->image) : Status{};
}

}  // namespace jaxgpu
