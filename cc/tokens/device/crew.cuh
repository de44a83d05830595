// How threads share a row. A crew of them, from one thread to a whole block, holds it in registers.
#pragma once

#include "common/device/memory.cuh"
#include "tokens/device/launches.h"

namespace jaxgpu::tokens {

// A thread holds kLoads vectors of kVector values. A crew's vectors make up one segment of a row.
template <int kVector_, int kLoads_, bool kMayLoop_>
struct Layout {
  static constexpr int kVector = kVector_, kLoads = kLoads_, kValues = kVector * kLoads;
  static constexpr bool kMayLoop = kMayLoop_;
};

// A thread's columns in one segment.
template <class L>
struct Columns {
  int first, stride, end;

  __device__ int of_load(int load) const { return first + load * stride; }
  __device__ int of_value(int i) const { return of_load(i / L::kVector) + i % L::kVector; }
  __device__ bool has_load(int load) const { return of_load(load) < end; }

  // Calls visit(i) for each of the thread's values that lies within the row.
  template <class Visit>
  __device__ void for_each(Visit visit) const {
#pragma unroll
    for (int load = 0; load < L::kLoads; ++load) {
      if (!has_load(load)) continue;
#pragma unroll
      for (int i = 0; i < L::kVector; ++i) visit(load * L::kVector + i);
    }
  }

  // Rounds value(i) into `row`, for each of the thread's values that lies within the row.
  template <class T, class Value>
  __device__ void store(T* row, Value value) const {
#pragma unroll
    for (int load = 0; load < L::kLoads; ++load) {
      if (!has_load(load)) continue;
      if constexpr (L::kVector == 1) {
        row[of_load(load)] = T(value(load));
      } else {
        const auto element = [&](int i) { return value(load * L::kVector + i); };
        store_if(true, Packed<T, L::kVector>::from(element), row + of_load(load));
      }
    }
  }
};

// Every thread of a block must make the same calls, so a crew that has no row goes through the
// motions, idle, with no columns.
template <class L>
class Crew {
 public:
  __device__ Crew(CrewSize size, int width) : size_(size), width_(width) {}

  __device__ int index() const { return threadIdx.x >> size_.log2; }  // Within the block.
  __device__ int width() const { return width_; }
  __device__ bool loops() const { return L::kMayLoop && width_ > segment_width(); }
  __device__ void set_idle(bool idle) { idle_ = idle; }

  __device__ Columns<L> columns(int segment_start = 0) const {
    const int member = threadIdx.x & (size_.threads() - 1);
    return {segment_start + member * L::kVector, size_.threads() * L::kVector, idle_ ? 0 : width_};
  }

  // Calls visit(columns) for each segment, with that segment of each of `rows` in registers.
  template <class Visit, class... Rows>
  __device__ void sweep(Visit visit, Rows&... rows) const {
    int start = 0;
#pragma unroll 1
    do {
      if (loops()) (rows.load(columns(start)), ...);
      visit(columns(start));
      start += segment_width();
    } while (L::kMayLoop && start < width_);
  }

  // Replaces each value with its sum over the crew. All members get the same bits.
  template <int N>
  __device__ void sum(float (&values)[N]) const {
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
#pragma unroll
      for (float& value : values) {
        const float other = __shfl_xor_sync(~0u, value, distance);
        if (distance < size_.threads()) value += other;
      }
    }
    if (size_.threads() <= kWarpSize) return;

    __shared__ float warp_sums[kMostCrewThreads / kWarpSize][N];
    if (threadIdx.x % kWarpSize == 0) {
#pragma unroll
      for (int i = 0; i < N; ++i) warp_sums[threadIdx.x / kWarpSize][i] = values[i];
    }
    __syncthreads();
    const int warps = size_.threads() / kWarpSize;
#pragma unroll
    for (float& value : values) value = 0;
#pragma unroll 1
    for (int warp = index() * warps; warp < (index() + 1) * warps; ++warp) {
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] += warp_sums[warp][i];
    }
    __syncthreads();  // The next sum writes to the same place.
  }

 private:
  __device__ int segment_width() const { return size_.threads() * L::kValues; }

  CrewSize size_;
  int width_;
  bool idle_ = false;
};

// A thread's share of one row of an array, to be read inside a sweep.
template <class T, class L>
class Row {
 public:
  __device__ Row(const Crew<L>& crew, const void* array, int row)
      : data_(static_cast<const T*>(array) + int64_t{row} * crew.width()) {
    if (!crew.loops()) load(crew.columns());
  }

  __device__ void load(const Columns<L>& columns) {
#pragma unroll
    for (int load = 0; load < L::kLoads; ++load) {
      const T* from = data_ + columns.of_load(load);
      if constexpr (L::kVector > 1) {
        load_if(columns.has_load(load), vectors_[load], from);
      } else if (columns.has_load(load)) {
        vectors_[load] = *from;
      }
    }
  }

  __device__ float operator[](int i) const {
    if constexpr (L::kVector > 1) {
      return vectors_[i / L::kVector][i % L::kVector];
    } else {
      return float(vectors_[i]);
    }
  }

  __device__ float first_of_row() const { return float(*data_); }

 private:
  const T* data_;
  std::conditional_t<(L::kVector > 1), Packed<T, L::kVector>, T> vectors_[L::kLoads] = {};
};

}  // namespace jaxgpu::tokens
