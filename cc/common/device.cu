#include "common/device.h"

#include <map>
#include <mutex>

#include "common/launch.cuh"

namespace jaxgpu {
namespace {

// Never launched: it stands for any kernel that fills a multiprocessor.
__global__ void placeholder() {}

// Clusters cannot span the chip's processing groups, whose sizes differ from one card to the
// next, so this does not follow from the number of multiprocessors.
Status count_clusters(Device* device) {
  JAXGPU_TRY(allow_large_launches(placeholder, device->shared_bytes));
  for (int blocks = 1; blocks <= kMaxClusterBlocks; ++blocks) {
    const LaunchConfig config({blocks, 32, device->shared_bytes, blocks}, nullptr);
    const cudaError_t error =
        cudaOccupancyMaxActiveClusters(&device->clusters[blocks], placeholder, config.get());
    if (error == cudaErrorInvalidClusterSize) break;  // A slice of a card, as under MIG.
    JAXGPU_TRY(cuda_status(error, "counting clusters"));
  }
  return {};
}

Status ask(int ordinal, Device* device) {
  const auto get = [&](cudaDeviceAttr attribute, int* value) {
    return cuda_status(cudaDeviceGetAttribute(value, attribute, ordinal), "querying the device");
  };
  int major = 0, minor = 0;
  JAXGPU_TRY(get(cudaDevAttrComputeCapabilityMajor, &major));
  JAXGPU_TRY(get(cudaDevAttrComputeCapabilityMinor, &minor));
  JAXGPU_TRY(get(cudaDevAttrMultiProcessorCount, &device->multiprocessors));
  JAXGPU_TRY(get(cudaDevAttrMaxSharedMemoryPerBlockOptin, &device->shared_bytes));
  device->compute_capability = 10 * major + minor;
  return device->is_hopper() ? count_clusters(device) : Status{};
}

Status current_ordinal(int* ordinal) {
  return cuda_status(cudaGetDevice(ordinal), "finding the current device");
}

}  // namespace

Status query_current_device(Device* device) {
  static std::mutex mutex;
  static std::map<int, Device> known;

  int ordinal = 0;
  JAXGPU_TRY(current_ordinal(&ordinal));
  const std::lock_guard lock(mutex);
  if (known.count(ordinal) == 0) {
    Device facts;
    JAXGPU_TRY(ask(ordinal, &facts));
    known[ordinal] = facts;
  }
  *device = known[ordinal];
  return {};
}

Status query_device(int ordinal, Device* device) {
  int previous = 0;
  JAXGPU_TRY(current_ordinal(&previous));
  if (previous == ordinal) return query_current_device(device);
  JAXGPU_TRY(cuda_status(cudaSetDevice(ordinal), "selecting the device"));
  const Status answer = query_current_device(device);
  JAXGPU_TRY(cuda_status(cudaSetDevice(previous), "selecting the device"));
  return answer;
}

}  // namespace jaxgpu
