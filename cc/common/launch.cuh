// Checked kernel launches.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <limits>
#include <type_traits>

#include "common/status.h"

namespace jaxgpu {

// A one-dimensional grid. `cluster_blocks` = 0 launches without clusters.
class LaunchConfig {
 public:
  LaunchConfig(int blocks, int threads, int shared_bytes, cudaStream_t stream, int cluster_blocks) {
    cluster_.id = cudaLaunchAttributeClusterDimension;
    cluster_.val.clusterDim = {static_cast<unsigned>(cluster_blocks), 1, 1};
    config_.gridDim = dim3(blocks);
    config_.blockDim = dim3(threads);
    config_.dynamicSmemBytes = shared_bytes;
    config_.stream = stream;
    config_.attrs = &cluster_;
    config_.numAttrs = cluster_blocks > 0 ? 1 : 0;
  }
  LaunchConfig(const LaunchConfig&) = delete;

  const cudaLaunchConfig_t* get() const { return &config_; }

 private:
  cudaLaunchAttribute cluster_ = {};
  cudaLaunchConfig_t config_ = {};
};

// Lifts the default limit of 48 KB. Pass the device's limit, not one launch's need: the setting
// belongs to the kernel, and other threads may be launching it.
template <class Kernel>
Status allow_shared_memory(Kernel kernel, int shared_bytes) {
  return cuda_status(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
      "raising a kernel's shared-memory limit");
}

// That, and the limit of 8 blocks a cluster.
template <class Kernel>
Status allow_large_launches(Kernel kernel, int shared_bytes) {
  JAXGPU_TRY(allow_shared_memory(kernel, shared_bytes));
  return cuda_status(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
      "raising a kernel's cluster limit");
}

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  int cluster_blocks = 0;
};

template <class Kernel, class... Args>
Status launch(Kernel kernel, Grid grid, cudaStream_t stream, const Args&... args) {
  if (grid.blocks > std::numeric_limits<int>::max()) {
    return invalid_argument("the launch needs ", grid.blocks, " blocks; CUDA allows 2^31 - 1");
  }
  const LaunchConfig config(static_cast<int>(grid.blocks), grid.threads, grid.shared_bytes, stream,
                            grid.cluster_blocks);
  return cuda_status(cudaLaunchKernelEx(config.get(), kernel, args...), "launching a kernel");
}

// For blocks that wait for each other: CUDA starts them only when all can run at once, and refuses
// a grid that never could.
template <class... Parameters, class... Args>
Status launch_together(void (*kernel)(Parameters...), Grid grid, cudaStream_t stream,
                       Args... args) {
  static_assert((std::is_same_v<Parameters, Args> && ...));
  void* pointers[] = {&args...};
  return cuda_status(cudaLaunchCooperativeKernel(kernel, grid.blocks, grid.threads, pointers,
                                                 grid.shared_bytes, stream),
                     "launching a cooperative kernel");
}

}  // namespace jaxgpu
