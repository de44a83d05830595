#include "runtime/context.h"

#include <cstring>
#include <map>
#include <memory>
#include <mutex>

#include "common/device/integer.h"
#include "runtime/compiler.h"
#include "runtime/stream_queue.h"

namespace jaxgpu {
namespace {

constexpr size_t kMostSignatures = 1 << 14;

}  // namespace

Settings& settings() {
  static Settings all;
  return all;
}

Status Context::current(Context** context) {
  static auto& mutex = *new std::mutex;
  static auto& known = *new std::map<CUcontext, std::unique_ptr<Context>>;

  CUcontext handle = nullptr;
  JAXGPU_TRY(JAXGPU_CUDA(cuCtxGetCurrent, &handle));
  if (!handle) return internal_error("this thread has no CUDA context");
  const std::lock_guard lock(mutex);
  if (!known[handle]) {
    auto fresh = std::make_unique<Context>();
    JAXGPU_TRY(fresh->query());
    known[handle] = std::move(fresh);
  }
  *context = known[handle].get();
  return {};
}

Status Context::query() {
  CUdevice device = 0;
  int major = 0, minor = 0, devices = 0, can_cooperate = 0, has_mps = 0;
  char name[256] = {};
  const auto get = [&](CUdevice_attribute attribute, int* value) {
    return JAXGPU_CUDA(cuDeviceGetAttribute, value, attribute, device);
  };
  JAXGPU_TRY(JAXGPU_CUDA(cuCtxGetDevice, &device));
  JAXGPU_TRY(JAXGPU_CUDA(cuDeviceGetCount, &devices));
  is_alone_ = devices == 1;
  JAXGPU_TRY(JAXGPU_CUDA(cuDeviceGetName, name, sizeof(name) - 1, device));
  JAXGPU_TRY(get(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, &major));
  JAXGPU_TRY(get(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, &minor));
  device_ = Device(10 * major + minor, std::strstr(name, "GeForce") != nullptr);
  JAXGPU_TRY(get(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, &device_.multiprocessors));
  JAXGPU_TRY(get(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, &device_.shared_bytes));

  // Under MPS, a conditional graph may hold no cooperative launch. A handler cannot tell that it is
  // being captured into one, and the refusal would come later, to XLA. A driver that is too old to
  // know of this attribute has no such graphs.
  JAXGPU_TRY(get(CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH, &can_cooperate));
  const Status asked = get(CU_DEVICE_ATTRIBUTE_MPS_ENABLED, &has_mps);
  if (asked.cuda_error != CUDA_ERROR_INVALID_VALUE) JAXGPU_TRY(asked);
  device_.can_cooperate = can_cooperate && !has_mps;

  if (device_.instructions.has_clusters()) JAXGPU_TRY(count_clusters());
  if (settings().pretended) device_ = device_.pretending(*settings().pretended);
  return {};
}

// Clusters cannot span the chip's processing groups, whose sizes differ from one card to the next,
// so this does not follow from the number of multiprocessors.
Status Context::count_clusters() {
  CUfunction placeholder = nullptr;
  JAXGPU_TRY(
      load({"common/device/placeholder.cuh", "placeholder_kernel", {}, {}, device_.instructions},
           &placeholder));
  for (int blocks = 1; blocks <= kMaxClusterBlocks; ++blocks) {
    const LaunchConfig config({blocks, kWarpSize, device_.shared_bytes, blocks}, nullptr);
    int* count = &device_.clusters[blocks];
    const Status counted =
        JAXGPU_CUDA(cuOccupancyMaxActiveClusters, count, placeholder, config.get());
    if (counted.cuda_error == CUDA_ERROR_INVALID_CLUSTER_SIZE) break;  // GeForce, or a MIG slice.
    JAXGPU_TRY(counted);
  }
  return {};
}

CUfunction Context::find(const Kernel& kernel) const {
  const std::shared_lock lock(mutex_);
  const auto found = functions_.find(kernel.id());
  return found == functions_.end() ? nullptr : found->second;
}

Status Context::load(const Kernel& kernel, CUfunction* function) {
  if (device_.compute_capability < 75) {
    return internal_error("the kernels need sm_75 or later, and this GPU is sm_",
                          device_.compute_capability,
                          ". Pass implementation=\"jax\" to run without them.");
  }
  const auto compiling = start_compiling(kernel, device_.compute_capability);
  const auto& [compiled, binary] = compiling.get();
  JAXGPU_TRY(compiled);

  const std::lock_guard lock(mutex_);
  if (const auto found = functions_.find(kernel.id()); found != functions_.end()) {
    *function = found->second;
    return {};
  }
  CUmodule module = nullptr;
  JAXGPU_TRY(JAXGPU_CUDA(cuModuleLoadData, &module, binary.image.data()));
  JAXGPU_TRY(JAXGPU_CUDA(cuModuleGetFunction, function, module, binary.symbol.c_str()));

  // Lift the default limits of 48 KB of shared memory, and of 8 blocks a cluster.
  int fixed_bytes = 0;
  JAXGPU_TRY(JAXGPU_CUDA(cuFuncGetAttribute, &fixed_bytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES,
                         *function));
  const auto set = [&](CUfunction_attribute attribute, int value) {
    return JAXGPU_CUDA(cuFuncSetAttribute, *function, attribute, value);
  };
  JAXGPU_TRY(
      set(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, device_.shared_bytes - fixed_bytes));
  if (kernel.instructions.has_clusters()) {
    JAXGPU_TRY(set(CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1));
  }
  functions_[kernel.id()] = *function;
  return {};
}

bool Context::is_ready_for(const std::string& signature) const {
  const std::shared_lock lock(mutex_);
  return signatures_.count(signature) > 0;
}

void Context::set_ready_for(const std::string& signature) {
  const std::lock_guard lock(mutex_);
  if (signatures_.size() >= kMostSignatures) signatures_.clear();
  signatures_.insert(signature);
}

Status query_device(int ordinal, Device* device) {
  CUdevice handle = 0;
  CUcontext primary = nullptr;
  JAXGPU_TRY(JAXGPU_CUDA(cuInit, 0));
  JAXGPU_TRY(JAXGPU_CUDA(cuDeviceGet, &handle, ordinal));
  // It is XLA's own context. It is never released, as its kernels stay loaded.
  JAXGPU_TRY(JAXGPU_CUDA(cuDevicePrimaryCtxRetain, &primary, handle));
  JAXGPU_TRY(JAXGPU_CUDA(cuCtxPushCurrent, primary));
  Context* context = nullptr;
  const Status found = Context::current(&context);
  JAXGPU_TRY(JAXGPU_CUDA(cuCtxPopCurrent, &primary));
  if (found.ok()) *device = context->device();
  return found;
}

}  // namespace jaxgpu
