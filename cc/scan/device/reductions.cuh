// Reductions over runs of a row's units. Neighbouring lanes fold their values into partial results,
// which travel in a parcel as [sender][row][kPerChunk]. Every reader folds those in the same order.
#pragma once

#include "scan/device/team.cuh"

namespace jaxgpu::scan {

// `kFold` is one of the functions in math.cuh.
template <class Team, class Parcel, class T, T (*kFold)(T, T), int kPerChunk>
struct Partials {
  // Where this block keeps its partial `index` in an even step.
  __device__ static int own(int index) {
    return Parcel::own(0) + (Team::row() * kPerChunk + index) * sizeof(T);
  }

  // Folds each `kLanes` lanes' values into one partial.
  template <int kLanes>
  __device__ static void write(int step, bool exists, int place, T value) {
    value = across<kLanes>(value);
    if (exists && Team::lane() % kLanes == 0) shared_at<T>(place + Parcel::slot(step)) = value;
  }

  // Folds the partials of a run, which has `kCount` of them.
  template <int kCount>
  __device__ static T read(int step, int run) {
    const int first = first_of<kCount>(run);
    if constexpr (kCount <= kMostAsATree) {
      return tree<kCount>(step, first);
    } else {
      T result = partial(step, first);
#pragma unroll 8
      for (int i = 1; i < kCount; ++i) result = kFold(result, partial(step, first + i));
      return result;
    }
  }

  // Like `read`, where each group of `kLanes` lanes wants the same run and shares the work.
  template <int kCount, int kLanes>
  __device__ static T read_together(int step, int run, T identity) {
    const int first = first_of<kCount>(run);
    T result = identity;
#pragma unroll 8
    for (int start = 0; start < kCount; start += kLanes) {
      const int i = start + Team::lane() % kLanes;
      if (kCount % kLanes == 0 || i < kCount) result = kFold(result, partial(step, first + i));
    }
    return across<kLanes>(result);
  }

 private:
  static constexpr int kMostAsATree = 16;

  template <int kCount>
  __device__ static T tree(int step, int first) {
    if constexpr (kCount == 1) {
      return partial(step, first);
    } else {
      return kFold(tree<kCount / 2>(step, first),
                   tree<kCount - kCount / 2>(step, first + kCount / 2));
    }
  }

  template <int kLanes>
  __device__ static T across(T value) {
#pragma unroll
    for (int mask = kLanes / 2; mask > 0; mask /= 2) {
      auto other = bit_cast<Packed<float, sizeof(T) / 4>>(value);
#pragma unroll
      for (uint32_t& word : other.words) word = __shfl_xor_sync(~0u, word, mask);
      value = kFold(value, bit_cast<T>(other));
    }
    return value;
  }

  // The index of a run's first partial. It is clamped, since a unit that a thread lacks may belong
  // to a run that is out of reach.
  template <int kCount>
  __device__ static int first_of(int run) {
    const int first = run * kCount - Parcel::first_rank() * kPerChunk;
    return std::clamp(first, 0, Parcel::kReach * kPerChunk - kCount);
  }

  __device__ static T partial(int step, uint32_t i) {
    const int index = Team::row() * kPerChunk + i % kPerChunk;
    return shared_at<T>(Parcel::chunk(step, i / kPerChunk) + sizeof(T) * index);
  }
};

}  // namespace jaxgpu::scan
