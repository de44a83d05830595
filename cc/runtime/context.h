// A CUDA context: its device's facts, and the kernels that have been loaded into it.
#pragma once

#include <optional>
#include <shared_mutex>
#include <string>
#include <unordered_map>
#include <unordered_set>

#include "runtime/device.h"
#include "runtime/driver.h"
#include "runtime/kernel.h"

namespace jaxgpu {

// The user's wishes for every GPU. They are set once, before any context is asked for.
struct Settings {
  std::optional<Device> pretended;
};
Settings& settings();

class Context {
 public:
  // This thread's context, which XLA sets before it calls a handler. It lasts as long as the
  // process.
  static Status current(Context** context);

  const Device& device() const { return device_; }
  bool is_alone() const { return is_alone_; }  // Whether the process sees no other GPU.

  // Null unless it has been loaded.
  CUfunction find(const Kernel& kernel) const;

  // Waits for the kernel to be compiled, if it has to.
  Status load(const Kernel& kernel, CUfunction* function);

  // The calls whose kernels have all been loaded, by their signatures.
  bool is_ready_for(const std::string& signature) const;
  void set_ready_for(const std::string& signature);

 private:
  Status query();
  Status count_clusters();

  Device device_;
  bool is_alone_ = true;
  mutable std::shared_mutex mutex_;
  std::unordered_map<std::string, CUfunction> functions_;
  std::unordered_set<std::string> signatures_;
};

// The facts of any of the process's GPUs, from any thread.
Status query_device(int ordinal, Device* device);

}  // namespace jaxgpu
