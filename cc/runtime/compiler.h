// Gets a kernel's binary from memory, from disk or from NVRTC. Kernels are compiled side by side.
#pragma once

#include <atomic>
#include <future>

#include "runtime/nvrtc.h"

namespace jaxgpu {

struct Compiled {
  Status status;
  Binary binary;
};

// Returns at once. A process asks the disk or NVRTC for each kernel only once, unless that fails.
std::shared_future<Compiled> start_compiling(const Kernel& kernel, int compute_capability);

// Call this before the process exits, since that would unload NVRTC under any thread still in it.
// Waits for the compilations that are running, and lets no other start.
void stop_compiling();

// What this process has done, in kernels.
struct Counts {
  std::atomic<int> compiled = 0, read_from_disk = 0;
  // Loaded by the execute stage, as XLA had not run the earlier stages.
  std::atomic<int> loaded_late = 0;
};
Counts& counts();

}  // namespace jaxgpu
