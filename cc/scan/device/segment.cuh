// How a generated strand reads and writes its arrays. Its thread has V adjacent units of one head.
#pragma once

#include "common/device/memory.cuh"
#include "rnn/device/cursor.cuh"
#include "scan/device/arrays.cuh"
#include "scan/device/fetched.cuh"

namespace jaxgpu::scan {

// A thread's position in the problem. The kernel treats each head of each group as a layer.
template <class Arrays_, int kHeads_, int kUnits_>
struct Seat {
  using Arrays = Arrays_;
  static constexpr int kHeads = kHeads_, kUnits = kUnits_;

  void* const* buffers;
  int steps, group, head, row, unit;

  template <class Args>
  __device__ Seat(const Args& args, rnn::Place place)
      : buffers(args.buffers),
        steps(args.problem.steps),
        group(Arrays::kGroups == 1 ? 0 : uint32_t(place.layer) / kHeads),
        head(uint32_t(place.layer) % kHeads),
        row(place.row),
        unit(place.unit) {}

  __device__ bool has_row() const { return row < Arrays::kRows; }

  // The heads have equal shares of a vector. A thread may lie past the end of its share.
  static constexpr int share(int width) { return ceil_div(width, kHeads); }
  __device__ int unit_of(int width, int v) const { return head * share(width) + unit + v; }
  __device__ bool has(int width, int v) const {
    if (width % (kHeads * kUnits) == 0) v = 0;  // All of the thread's units then have one answer.
    return has_row() && unit + v < share(width) &&
           (width % kHeads == 0 || unit_of(width, v) < width);
  }
};

// A vector of `kWidth` units within an array. Unit u lies at
// kStart + u / kRun * kJump + u % kRun * kStep.
template <class Seat, int kBuffer, class Array, int kWidth, int64_t kStart, int64_t kStep, int kRun,
          int64_t kJump>
class Segment {
  using T = typename Array::T;
  using Arrays = typename Seat::Arrays;
  static constexpr int V = Seat::kUnits;
  static constexpr bool kHasRuns = kRun < kWidth;
  static constexpr bool kIsOneValue = kStep == 0 && !kHasRuns;
  static constexpr bool kIsDense = kStep == 1 && kWidth % (Seat::kHeads * V) == 0 &&
                                   Array::kWidth % V == 0 && kStart % V == 0 &&
                                   (!kHasRuns || (kRun % V == 0 && kJump % V == 0));
  // A thread's units take kAccesses loads or stores, of kEach values each.
  static constexpr int kAccesses = kIsDense || kIsOneValue ? 1 : V, kEach = kIsDense ? V : 1;

 public:
  // For a step that does not exist, this loads nothing and keeps the old values.
  __device__ void fetch(const Seat& seat, int step, int ahead) {
#pragma unroll
    for (int v = 0; v < kAccesses; ++v) {
      parts_[v].load_if(exists(seat, step + ahead, v), at(seat, step, ahead, v));
    }
  }

  __device__ auto operator[](int v) const {
    return parts_[kAccesses == 1 ? 0 : v].value(kEach == 1 ? 0 : v);
  }

  __device__ static void prefetch(const Seat& seat, int step, int ahead) {
    prefetch_to_l2_if(exists(seat, step + ahead, 0), at(seat, step, ahead, 0));
  }

  // For an array that has no steps.
  template <class Held>
  __device__ static void load(const Seat& seat, Held (&values)[V]) {
    Segment segment = {};
    segment.fetch(seat, 0, 0);
#pragma unroll
    for (int v = 0; v < V; ++v) values[v] = segment[v];
  }

  template <class Held>
  __device__ static void store(const Seat& seat, int step, int ahead, const Held (&values)[V]) {
#pragma unroll
    for (int v = 0; v < kAccesses; ++v) {
      store_values_if<kEach>(exists(seat, step + ahead, v), values + v, at(seat, step, ahead, v));
    }
  }

 private:
  __device__ static bool exists(const Seat& seat, int step, int v) {
    return seat.has(kWidth, v) && (!Array::kHasSteps || step < seat.steps);
  }

  // `step` must exist. Compile-time offsets are added last, so that they cost no instruction.
  __device__ static T* at(const Seat& seat, int step, int ahead, int v) {
    using Index = typename Arrays::Index;
    constexpr bool kGoesBack = kStep < 0 || kJump < 0;
    const Index unit = seat.unit_of(kWidth, v);
    const Index place =
        (kGoesBack ? Index(kStart) : 0) +
        (kHasRuns ? unit / kRun * Index(kJump) + unit % kRun * Index(kStep) : unit * Index(kStep));
    return Arrays::template at<Array>(seat.buffers[kBuffer], seat.steps, step, seat.group, seat.row,
                                      place) +
           ((kGoesBack ? 0 : kStart) + ahead * Arrays::template kAdvance<Array>);
  }

  template <int N, class Held>
  __device__ static void store_values_if(bool condition, const Held* values, T* to) {
    if constexpr (sizeof(T) == 1) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (condition) to[i] = values[i];
      }
    } else if constexpr (sizeof(T) == 2) {
      store_if(condition, Packed<T, N>::from([&](int i) { return values[i]; }), to);
    } else {
      store_if(condition, Packed<float, N>::from([&](int i) { return bit_cast<float>(values[i]); }),
               to);
    }
  }

  Fetched<T, kEach> parts_[kAccesses];
};

}  // namespace jaxgpu::scan
