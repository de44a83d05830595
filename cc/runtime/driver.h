// Checked calls of the CUDA driver. It is loaded on first use, so that importing needs no GPU.
#pragma once

#include <cuda.h>

#include "common/status.h"

// Calls a function of the driver's, and gives a Status. cuda.h renames some, hence the two steps.
#define JAXGPU_CUDA(function, ...) JAXGPU_CUDA_SYMBOL(function, __VA_ARGS__)
#define JAXGPU_CUDA_SYMBOL(symbol, ...)                                           \
  [&] {                                                                           \
    static const auto call = ::jaxgpu::find_in_driver<decltype(symbol)>(#symbol); \
    return call ? ::jaxgpu::cuda_status(call(__VA_ARGS__), #symbol)               \
                : ::jaxgpu::missing_from_driver(#symbol);                         \
  }()

namespace jaxgpu {

// Null if there is no driver, or if the driver lacks this symbol.
void* driver_symbol(const char* name);

template <class Function>
Function* find_in_driver(const char* name) {
  return reinterpret_cast<Function*>(driver_symbol(name));
}

Status missing_from_driver(const char* function);
Status cuda_status(CUresult result, const char* function);

}  // namespace jaxgpu
