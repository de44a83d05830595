// A thread's position in a generated loop. A team of blocks takes some rows of one group through
// every step. Each block has a share of every vector's units, and deals it out to the lanes of each
// row.
#pragma once

#include "common/device/integer.h"
#include "common/device/packed.cuh"
#include "scan/device/arguments.h"
#include "scan/device/arrays.cuh"

namespace jaxgpu::scan {

template <class T>
__device__ __forceinline__ T& shared_at(int offset) {
  extern __shared__ __align__(128) std::byte shared_memory[];
  return *reinterpret_cast<T*>(shared_memory + offset);
}

// Zeroes shared memory once, which gives the operands their padding. Nobody writes that again.
template <int kBytes>
__device__ __forceinline__ void clear_shared() {
  for (int i = 16 * threadIdx.x; i < kBytes; i += 16 * blockDim.x) {
    shared_at<Packed<float, 4>>(i) = {};
  }
  __syncthreads();
}

template <int kBlocks_, int kRows_, int kLanes_, int kThreads_, class Arrays>
class Team {
  static constexpr int kGroups = Arrays::kGroups, kAllRows = Arrays::kRows;

 public:
  static constexpr int kBlocks = kBlocks_, kRows = kRows_, kLanes = kLanes_, kThreads = kThreads_;
  static_assert(kRows * kLanes % kWarpSize == 0, "a warp works as a whole, or not at all");

  __device__ explicit Team(const Arguments& a) : a_(a) {
    constexpr uint32_t kTeams = ceil_div(kAllRows, kRows);
    const uint32_t team = a.first_team + blockIdx.x / kBlocks;
    const int row_of_group = team % kTeams * kRows + row();
    group_ = kGroups == 1 ? 0 : team / kTeams;
    has_row_ = kAllRows % kRows == 0 || row_of_group < kAllRows;
    row_ = std::min(row_of_group, kAllRows - 1);  // A row past the end repeats the last.
  }

  __device__ static int rank() { return blockIdx.x % kBlocks; }
  __device__ static int row() { return threadIdx.x / kLanes; }
  __device__ static int lane() { return threadIdx.x % kLanes; }
  __device__ static bool works() { return kRows * kLanes == kThreads || row() < kRows; }
  __device__ int group() const { return group_; }
  __device__ bool has_row() const { return has_row_; }

  // The address of element `place` in this thread's row.
  template <class Array>
  __device__ auto* at(int buffer, int step, int place) const {
    return Arrays::template at<Array>(a_.buffers[buffer], a_.steps, step, group_, row_, place);
  }

 private:
  const Arguments& a_;
  int group_, row_;
  bool has_row_;
};

// Maps a thread's values v = 0, 1, ... to a vector's units. A value that the thread lacks is
// clamped to a unit that exists.
template <class Team, int kWidth, int kShare>
struct Units {
  static constexpr bool kLanesAreFull = kShare % Team::kLanes == 0;
  static constexpr bool kBlocksAreFull = kShare * Team::kBlocks == kWidth;

  __device__ static int in_block(int v) {
    const int place = Team::lane() + v * Team::kLanes;
    return kLanesAreFull ? place : std::min(place, kShare - 1);
  }
  __device__ static int unit(int v) {
    const int place = Team::rank() * kShare + in_block(v);
    return kBlocksAreFull ? place : std::min(place, kWidth - 1);
  }
  __device__ static bool has(int v) {
    const int place = Team::lane() + v * Team::kLanes;
    return (kLanesAreFull || place < kShare) &&
           (kBlocksAreFull || Team::rank() * kShare + place < kWidth);
  }
};

}  // namespace jaxgpu::scan
