// What the sweeps share: random arrays, a timer and a comparison.
#pragma once

#include <cmath>
#include <cstdint>
#include <vector>

#include "common/status.h"

namespace jaxgpu {

inline Status checked(cudaError_t error) { return cuda_status(error, "sweeping"); }

template <class T>
__global__ void fill_uniform(T* data, int64_t size, float bound, uint64_t seed) {
  for (int64_t i = blockIdx.x * 256 + threadIdx.x; i < size; i += gridDim.x * 256) {
    uint64_t bits = (i + (seed << 40)) * 0x9e3779b97f4a7c15u;
    bits = (bits ^ bits >> 31) * 0xbf58476d1ce4e5b9u;
    data[i] = bound * ((bits >> 40) * 0x1p-23f - 1);
  }
}

// sums += (|got - want|^2, |want|^2)
template <class T>
__global__ void compare(const T* got, const T* want, int64_t size, float* sums) {
  float error = 0, norm = 0;
  for (int64_t i = blockIdx.x * 256 + threadIdx.x; i < size; i += gridDim.x * 256) {
    const float a = got[i], b = want[i];
    error += (a - b) * (a - b);
    norm += b * b;
  }
  atomicAdd(sums, error);
  atomicAdd(sums + 1, norm);
}

class Bench {
 public:
  ~Bench() {
    for (void* block : blocks_) cudaFree(block);
  }

  // Uniform on ±bound. They last as long as the bench.
  template <class... Elements>
  Status allocate(int64_t size, float bound, Elements**... arrays) {
    for (auto* array : {arrays...}) {
      JAXGPU_TRY(checked(cudaMalloc(array, size * sizeof(**array))));
      blocks_.push_back(*array);
      fill_uniform<<<1024, 256>>>(*array, size, bound, blocks_.size());
    }
    return checked(cudaGetLastError());
  }

  // The mean of `repeats` launches, which are enqueued while one before them still runs.
  template <class Launch>
  static Status time(Launch launch, int repeats, float* micros) {
    cudaEvent_t events[2];
    for (int i = 0; i < 2; ++i) {
      JAXGPU_TRY(checked(cudaEventCreate(&events[i])));
      for (int run = 0; run < (i == 0 ? 1 : repeats); ++run) JAXGPU_TRY(launch());
      JAXGPU_TRY(checked(cudaEventRecord(events[i])));
    }
    JAXGPU_TRY(checked(cudaEventSynchronize(events[1])));
    JAXGPU_TRY(checked(cudaEventElapsedTime(micros, events[0], events[1])));
    *micros *= 1000.f / repeats;
    for (cudaEvent_t event : events) JAXGPU_TRY(checked(cudaEventDestroy(event)));
    return {};
  }

  template <class T>
  Status relative_error(const T* got, const T* want, int64_t size, float* error) {
    float sums[2];
    if (!sums_) JAXGPU_TRY(allocate(2, 0, &sums_));
    JAXGPU_TRY(checked(cudaMemset(sums_, 0, sizeof(sums))));
    compare<<<128, 256>>>(got, want, size, sums_);
    JAXGPU_TRY(checked(cudaMemcpy(sums, sums_, sizeof(sums), cudaMemcpyDeviceToHost)));
    *error = std::sqrt(sums[0] / sums[1]);
    return {};
  }

 private:
  std::vector<void*> blocks_;
  float* sums_ = nullptr;
};

}  // namespace jaxgpu
