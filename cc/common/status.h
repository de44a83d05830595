// Errors as returned values. Nothing that XLA calls throws, aborts or prints.
#pragma once

#include <cuda_runtime_api.h>

#include <sstream>
#include <string>
#include <utility>

namespace jaxgpu {

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

struct [[nodiscard]] Status {
  enum class Code { kOk, kInvalidArgument, kInternal };

  Code code = Code::kOk;
  std::string message;

  bool ok() const { return code == Code::kOk; }
};

template <class... Parts>
Status invalid_argument(const Parts&... parts) {
  return {Status::Code::kInvalidArgument, concat(parts...)};
}

// `doing` completes the sentence "CUDA failed while ...".
inline Status cuda_status(cudaError_t error, const char* doing) {
  if (error == cudaSuccess) return {};
  if (error == cudaErrorInsufficientDriver) {
    return {Status::Code::kInternal,
            "the kernels need NVIDIA driver 580 or later, for CUDA 13. Update the driver, or pass "
            "implementation=\"jax\" to run without them."};
  }
  return {Status::Code::kInternal, concat("CUDA failed while ", doing, ": ",
                                          cudaGetErrorString(error), " (", int{error}, ")")};
}

#define JAXGPU_TRY(...)                                                       \
  do {                                                                        \
    if (::jaxgpu::Status status = (__VA_ARGS__); !status.ok()) return status; \
  } while (false)

}  // namespace jaxgpu
