// Checked kernel launches.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <limits>

#include "common/status.h"

namespace jaxgpu {

// A one-dimensional grid.
struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  int cluster_blocks = 0;  // 0 launches without clusters.
  bool together = false;
};

class LaunchConfig {
 public:
  LaunchConfig(const Grid& grid, cudaStream_t stream) {
    config_.gridDim = dim3(grid.blocks);
    config_.blockDim = dim3(grid.threads);
    config_.dynamicSmemBytes = grid.shared_bytes;
    config_.stream = stream;
    config_.attrs = attributes_;
    if (grid.cluster_blocks > 0) {
      add(cudaLaunchAttributeClusterDimension).clusterDim = {unsigned(grid.cluster_blocks), 1, 1};
    }
    if (grid.together) add(cudaLaunchAttributeCooperative).cooperative = 1;
  }
  LaunchConfig(const LaunchConfig&) = delete;

  const cudaLaunchConfig_t* get() const { return &config_; }

 private:
  cudaLaunchAttributeValue& add(cudaLaunchAttributeID id) {
    cudaLaunchAttribute& attribute = attributes_[config_.numAttrs++];
    attribute.id = id;
    return attribute.val;
  }

  cudaLaunchAttribute attributes_[2] = {};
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

template <class Kernel, class... Args>
Status launch(Kernel kernel, Grid grid, cudaStream_t stream, const Args&... args) {
  if (grid.blocks > std::numeric_limits<int>::max()) {
    return invalid_argument("the launch needs ", grid.blocks, " blocks; CUDA allows 2^31 - 1");
  }
  const LaunchConfig config(grid, stream);
  return cuda_status(cudaLaunchKernelEx(config.get(), kernel, args...), "launching a kernel");
}

// For blocks that wait for each other: CUDA starts them only when all can run at once, and refuses
// a grid that never could.
template <class Kernel, class... Args>
Status launch_together(Kernel kernel, Grid grid, cudaStream_t stream, const Args&... args) {
  grid.together = true;
  return launch(kernel, grid, stream, args...);
}

}  // namespace jaxgpu
