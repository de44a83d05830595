// NVRTC, NVIDIA's compiler as a library. It needs no GPU.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "common/status.h"
#include "runtime/kernel.h"

namespace jaxgpu {

inline constexpr int kOldestNvrtc = 1206;  // 100 * major + minor

struct Binary {
  std::string symbol;  // The kernel's mangled name.
  std::string image;   // A cubin, or PTX for a GPU that is newer than the compiler.
  std::string log;     // With ptxas's count of registers, spills and shared memory.
};

class Nvrtc {
 public:
  // Says where to look, best first. Each is a path, or a name for the system's loader.
  static void set_candidates(std::vector<std::filesystem::path> libraries);

  // The first candidate that is new enough, and that the driver can run. It is loaded only once.
  static Status get(const Nvrtc** nvrtc);

  const std::string& path() const { return path_; }
  int version() const { return version_; }

  // Describes everything besides the sources that affects what `compile` gives.
  std::string describe(const Kernel& kernel, int compute_capability) const;

  Status compile(const Kernel& kernel, int compute_capability, Binary* binary) const;

 private:
  Status load(const std::string& library);
  int architecture_for(int compute_capability) const;
  std::vector<std::string> options(const Kernel& kernel, int compute_capability) const;

  template <class... Args>
  Status call(const char* function, Args... args) const;

  void* handle_ = nullptr;
  std::string path_;
  int version_ = 0;
  uintmax_t file_bytes_ = 0;  // NVRTC does not tell its patch level, so this stands for it.
  std::vector<int> architectures_;
};

}  // namespace jaxgpu
