// Where one thread stands in its sequence: layout, direction, length and resets, in one place.
#pragma once

#include "common/device/memory.cuh"
#include "common/device/packed.cuh"
#include "rnn/device/cells.cuh"
#include "rnn/device/problem.h"

namespace jaxgpu::rnn {

// A thread's share of the problem: a few adjacent units of one row. It may lie past the edge.
struct Place {
  int layer;  // group * directions + direction
  int64_t row;
  int unit;
};

// A pointer that advances with the time step. Running pointers cost registers, but an address
// worked out afresh is a long chain of 64-bit instructions, and a step has time for very few.
template <class Element>
struct Track {
  Element* pointer;
  int64_t stride;

  __device__ Element* at(int ahead = 0) const { return pointer + ahead * stride; }
  __device__ void advance() { pointer += stride; }
};

// There are one or two directions, so these need no division.
__device__ __forceinline__ int group_of(const Problem& problem, int layer) {
  return layer >> (problem.directions - 1);
}

__device__ __forceinline__ int direction_of(const Problem& problem, int layer) {
  return layer & (problem.directions - 1);
}

__device__ __forceinline__ bool is_reversed(const Problem& problem, int layer) {
  return problem.reverse || direction_of(problem, layer) == 1;
}

// The time at which a forward pass stands after `done` steps.
__device__ __forceinline__ int time_after(const Problem& problem, int layer, int done) {
  return is_reversed(problem, layer) ? problem.steps - 1 - done : done;
}

__device__ __forceinline__ int length_of(const Problem& problem, const Masks& masks, Place place) {
  if (place.row >= problem.batch) return 0;
  if (!masks.lengths) return problem.steps;
  const int64_t group = group_of(problem, place.layer);
  return max(0, min(masks.lengths[group * problem.batch + place.row], problem.steps));
}

// The steps of a pass in which at least one of the given rows is active. The other steps are idle,
// and come either all before the span or all after it.
struct Span {
  int first = 0, steps;

  // The whole warp must call this, for the same rows.
  __device__ Span(const Problem& problem, const Masks& masks, Pass pass, Place corner, int rows)
      : steps(problem.steps) {
    if (masks.lengths) {
      int longest = 0;
#pragma unroll 1
      for (int row = threadIdx.x % kWarpSize; row < rows; row += kWarpSize) {
        longest = max(longest, length_of(problem, masks, {corner.layer, corner.row + row}));
      }
      steps = warp_maximum(longest);
    }
    if (is_reversed(problem, corner.layer) == (pass == Pass::kForward)) {
      first = problem.steps - steps;
    }
  }

  __device__ bool includes(int step) const { return first <= step && step < first + steps; }
  __device__ int first_idle() const { return first > 0 ? 0 : steps; }

 private:
  __device__ static int warp_maximum(int value) {
    if constexpr (kInstructions.has_warp_reductions()) {
      asm volatile("redux.sync.max.s32 %0, %0, 0xffffffff;" : "+r"(value));
    } else {
      for (int lanes = 1; lanes < kWarpSize; lanes *= 2) {
        value = max(value, __shfl_xor_sync(~0u, value, lanes));
      }
    }
    return value;
  }
};

// Every row visits the same times, in the same order, and sits out those past its length. That
// gives `reverse` its meaning with no per-row offsets. `ahead` counts steps from the current one.
class Cursor {
 public:
  // The cursor starts `done` steps into the pass.
  __device__ Cursor(const Problem& problem, const Masks& masks, Place place, Pass pass, int done)
      : place_(place), units_(problem.hidden - place.unit) {
    const int64_t group = group_of(problem, place.layer);
    const int direction = direction_of(problem, place.layer);
    const bool reversed = is_reversed(problem, place.layer);
    time_step_ = reversed == (pass == Pass::kForward) ? -1 : 1;
    time_ = time_step_ > 0 ? done : problem.steps - 1 - done;

    const int64_t token_stride = problem.time_major ? problem.batch : 1;
    const int64_t token = group * problem.steps * problem.batch + time_ * token_stride +
                          place.row * (problem.time_major ? 1 : problem.steps);
    offset_ = (token * problem.directions + direction) * problem.pitch;
    offset_step_ = time_step_ * token_stride * problem.directions * problem.pitch;
    state_offset_ = (place.layer * int64_t{problem.batch} + place.row) * problem.pitch;

    // A flag marks a segment's first step in time order, which a reversed row leaves last. So that
    // row reads the flag of time t + 1 before step t, and none before its first step.
    resets_ = {masks.resets + token + (reversed ? token_stride : 0), time_step_ * token_stride};
    measure_row(problem, masks);
  }

  // Moves to a later row at the same time step, for a fraction of what a new cursor costs. Returns
  // the distance moved, in elements of an array that has one value per unit.
  __device__ int64_t move_down(const Problem& problem, const Masks& masks, int rows) {
    const int64_t tokens = int64_t{rows} * (problem.time_major ? 1 : problem.steps);
    place_.row += rows;
    state_offset_ += int64_t{rows} * problem.pitch;
    resets_.pointer += tokens;
    measure_row(problem, masks);
    return tokens * (problem.directions * problem.pitch);
  }

  __device__ void advance() {
    time_ += time_step_;
    resets_.advance();
  }

  // Whether the thread's place exists in the arrays at all.
  __device__ bool inside() const { return inside_; }

  // Whether the row takes that step. False before the first time and after the last.
  __device__ bool active(int ahead = 0) const { return time(ahead) < length_; }

  // Whether the thread's i-th unit takes the current step. Padding units never do.
  __device__ bool live(int i) const { return active() && i < units_; }

  // Returns a pointer that follows this row through an array of [..., R, per_unit * H], starting
  // `column` values in. Call it before the cursor moves.
  template <class Element, class Array>
  __device__ Track<Element> track(Array* array, int per_unit, int column) const {
    return {static_cast<Element*>(array) + offset_ * per_unit + column, offset_step_ * per_unit};
  }

  // Where the row starts in a [N, R, B, H] array.
  __device__ int64_t state_offset() const { return state_offset_; }

  // Nonzero if the state is replaced just before that step.
  __device__ uint32_t reset_before(int ahead) const {
    return load_byte_if(time(ahead) < reset_times_, resets_.at(ahead));
  }

  __device__ void prefetch_reset(int ahead) const {
    prefetch_to_l2_if(time(ahead) < reset_times_, resets_.at(ahead));
  }

 private:
  __device__ void measure_row(const Problem& problem, const Masks& masks) {
    inside_ = place_.row < problem.batch && place_.unit < problem.pitch;
    length_ = inside_ ? length_of(problem, masks, place_) : 0;
    reset_times_ = masks.resets && length_ > 0 ? length_ - is_reversed(problem, place_.layer) : 0;
  }

  // Unsigned, so that a time before the start compares as if it were past the end.
  __device__ uint32_t time(int ahead) const {
    return static_cast<uint32_t>(time_) + ahead * time_step_;
  }

  Place place_;
  bool inside_;
  int units_, time_, time_step_;
  uint32_t length_, reset_times_;
  int64_t offset_, offset_step_, state_offset_;
  Track<const uint8_t> resets_;
};

template <class... Moving>
__device__ void advance(Moving&... moving) {
  (moving.advance(), ...);
}

// Reads V units' states, leaving them as they are where the arrays are absent.
template <class Cell, int V, class Float>
__device__ void load_states(State (&states)[V], const States<Float>& from, int64_t offset) {
  if (from.h) {
    const auto h = Packed<float, V>::load(from.h + offset);
#pragma unroll
    for (int i = 0; i < V; ++i) states[i].h = h[i];
  }
  if (Cell::kHasC && from.c) {
    const auto c = Packed<float, V>::load(from.c + offset);
#pragma unroll
    for (int i = 0; i < V; ++i) states[i].c = c[i];
  }
}

template <class Cell, int V>
__device__ void store_states(const State (&states)[V], const States<float>& to, int64_t offset) {
  Packed<float, V>::from([&](int i) { return states[i].h; }).store(to.h + offset);
  if constexpr (Cell::kHasC) {
    Packed<float, V>::from([&](int i) { return states[i].c; }).store(to.c + offset);
  }
}

}  // namespace jaxgpu::rnn
