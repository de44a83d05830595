// The forward pass of V adjacent units of one row: everything but the product h @ w_hh.
//
// A step is cut into small calls so that a kernel can put all but `add_recurrent` and `step` off
// its critical path:
//
//   inputs = fetch(0); begin(inputs); add_recurrent(...); step(); finish();
#pragma once

#include "rnn/device/cursor.cuh"
#include "rnn/device/relay.cuh"

namespace jaxgpu::rnn {

// With `kOverlaps`, other stages of a stack run at the same time.
template <class Cell, class T, int V, bool kOverlaps = false>
class ForwardStrand {
  static constexpr int kGates = Cell::kGates, kSlots = Cell::kSlots;
  static constexpr int kProjected = Cell::kIsFolded ? 0 : kGates;  // The gates that it loads.

 public:
  struct Inputs {
    Packed<T, V> projection[kGates];
    uint32_t reset_after;
  };

  __device__ ForwardStrand(const ForwardArgs& args, Place place, int steps_done)
      : args_(args),
        cursor_(args.problem, args.masks, place, Pass::kForward, steps_done),
        unit_(place.unit),
        projection_(cursor_.track<const T>(args.projection, kGates, unit_)),
        y_(cursor_.track<T>(args.y, 1, unit_)),
        saved_pre_(cursor_.track<T>(args.residuals.preactivations, kSlots, unit_ * kSlots)),
        saved_h_(cursor_.track<T>(args.residuals.h_before, 1, unit_)),
        saved_c_(cursor_.track<float>(args.residuals.c_before, 1, unit_)) {
    if (!cursor_.inside()) return;
    load_states<Cell>(reset_state_, args.reset_state, cursor_.state_offset() + unit_);
    if (args.bias) {
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) {
        const int64_t bias_row = int64_t{place.layer} * kSlots + slot;
        bias_[slot] = Packed<float, V>::load(args.bias + bias_row * pitch() + unit_);
      }
    } else if (args.gate_biases.input) {
      args.gate_biases.is_float32 ? join_biases<float>(place.layer) : join_biases<T>(place.layer);
    }
  }

  // Zeroes the outputs outside the span. That includes unread ones, since jax_debug_nans sees them.
  __device__ static void clear_idle_steps(const ForwardArgs& args, Place place, Span span) {
    const Cursor cursor(args.problem, {}, place, Pass::kForward, span.first_idle());
    auto y = cursor.track<T>(args.y, 1, place.unit);
    auto pre = cursor.track<T>(args.residuals.preactivations, kSlots, place.unit * kSlots);
    auto h = cursor.track<T>(args.residuals.h_before, 1, place.unit);
    auto c = cursor.track<float>(args.residuals.c_before, 1, place.unit);
    const bool save = cursor.inside() && args.residuals.preactivations;
#pragma unroll 1
    for (int step = span.steps; step < args.problem.steps; ++step, advance(y, pre, h, c)) {
      store_if(cursor.inside(), Packed<T, V>{}, y.at());
      store_if(save, Packed<T, V * kSlots>{}, pre.at());
      store_if(save, Packed<T, V>{}, h.at());
      if constexpr (Cell::kHasC) store_if(save, Packed<float, V>{}, c.at());
    }
  }

  // Loads the initial state, or the reset state if the first step begins with a reset.
  __device__ void start() {
    if (cursor_.inside()) load_states<Cell>(state_, args_.initial, cursor_.state_offset() + unit_);
    const bool reset = reset_before(0);
#pragma unroll
    for (int i = 0; i < V; ++i) state_[i] = reset ? reset_state_[i] : state_[i];
  }

  // Reloads the state, which the off-chip kernels keep in the final state's buffers between rounds.
  __device__ void resume() {
    if (cursor_.inside()) load_states<Cell>(state_, args_.final, cursor_.state_offset() + unit_);
  }

  __device__ void pause(bool) const { store_state(); }

  __device__ void store_state() const {
    if (cursor_.inside()) store_states<Cell>(state_, args_.final, cursor_.state_offset() + unit_);
  }

  // Starts the loads of a step. A row in padding loads nothing, and its results are discarded.
  __device__ void fetch(Inputs& inputs, int ahead) const {
#pragma unroll
    for (int gate = 0; gate < kProjected; ++gate) {
      load_if<kOverlaps>(cursor_.active(ahead), inputs.projection[gate],
                         projection_.at(ahead) + gate * pitch());
    }
    inputs.reset_after = reset_before(ahead + 1);
  }

  // Neighbouring lanes share cache sectors, so each asks for one gate only.
  __device__ void prefetch(int ahead) const {
    prefetch_to_l2_if(kProjected && cursor_.active(ahead),
                      projection_.at(ahead) + threadIdx.x % kGates * pitch());
    if constexpr (Cell::kMayReset) cursor_.prefetch_reset(ahead);
  }

  __device__ void begin(Inputs& inputs) {
    if constexpr (kOverlaps) {
      while (is_awaited(args_.is_fed, inputs.projection)) fetch(inputs, 0);
    }
#pragma unroll
    for (int i = 0; i < V; ++i) {
      keeps_step_[i] = cursor_.live(i) && !inputs.reset_after;
      otherwise_[i] = inputs.reset_after ? reset_state_[i] : state_[i];
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) pre_[i][slot] = bias_[slot][i];
#pragma unroll
      for (int gate = 0; gate < kProjected; ++gate) pre_[i][gate] += inputs.projection[gate][i];
    }
    compute_now(pre_);
    compute_now(otherwise_);
  }

  // Adds h @ w_hh, or part of it, to one gate.
  __device__ void add_recurrent(int gate, const Packed<float, V>& sums) {
#pragma unroll
    for (int i = 0; i < V; ++i) pre_[i][Cell::recurrent_slot(gate)] += sums[i];
  }

  __device__ void step() {
#pragma unroll
    for (int i = 0; i < V; ++i) {
      before_[i] = state_[i];
      const State after = Cell::step(args_.problem, pre_[i], state_[i]);
      h_after_[i] = after.h;
      state_[i] = keeps_step_[i] ? after : otherwise_[i];
    }
  }

  // The operand of the next step's product, which is h.
  __device__ Packed<T, V> operand(int) const {
    return Packed<T, V>::from([&](int i) { return state_[i].h; });
  }

  // Writes y and the residuals.
  __device__ void write() const {
    const auto y = Packed<T, V>::from([&](int i) { return cursor_.live(i) ? h_after_[i] : 0.f; });
    store_if<kOverlaps>(cursor_.inside(), y, y_.at());
    if constexpr (!Cell::kMaySave) return;

    const bool save = cursor_.inside() && args_.residuals.preactivations;
    const bool is_spoiled = Cell::kIsFolded && !cursor_.active();  // x's padding may hold NaNs.
    const auto pre = Packed<T, V * kSlots>::from(
        [&](int i) { return is_spoiled ? 0.f : pre_[i / kSlots][i % kSlots]; });
    const auto h = Packed<T, V>::from([&](int i) { return cursor_.active() ? before_[i].h : 0.f; });
    const auto c = Packed<float, V>::from([&](int i) { return before_[i].c; });
    store_if(save, pre, saved_pre_.at());
    store_if(save, h, saved_h_.at());
    if constexpr (Cell::kHasC) store_if(save, c, saved_c_.at());
  }

  __device__ void finish() {
    write();
    advance(cursor_, projection_, y_, saved_pre_, saved_h_, saved_c_);
  }

  // Moves to a later row at the same time step, and clears the state.
  __device__ void move_down(int rows) {
    const int64_t units = cursor_.move_down(args_.problem, args_.masks, rows);
    projection_.pointer += units * kGates;
    saved_pre_.pointer += units * kSlots;
    y_.pointer += units, saved_h_.pointer += units, saved_c_.pointer += units;
#pragma unroll
    for (int i = 0; i < V; ++i) state_[i] = reset_state_[i] = {};
    if (!cursor_.inside()) return;
    load_states<Cell>(reset_state_, args_.reset_state, cursor_.state_offset() + unit_);
  }

  // Whether the thread's place exists, and where its row starts in an array of [N, R, B, H].
  __device__ bool inside() const { return cursor_.inside(); }
  __device__ int64_t state_offset() const { return cursor_.state_offset(); }

 private:
  __device__ int pitch() const { return args_.problem.pitch; }
  __device__ uint32_t reset_before(int ahead) const {
    return Cell::kMayReset ? cursor_.reset_before(ahead) : 0;
  }

  template <class Bias>
  __device__ void join_biases(int layer) {
    const auto add = [&](const void* biases, int gate, int slot) {
      const int64_t offset = (int64_t{layer} * kGates + gate) * pitch() + unit_;
      const auto bias = Packed<Bias, V>::load(static_cast<const Bias*>(biases) + offset);
      bias_[slot] = Packed<float, V>::from([&](int i) { return bias_[slot][i] + bias[i]; });
    };
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate) {
      add(args_.gate_biases.input, gate, gate);
      add(args_.gate_biases.recurrent, gate, Cell::recurrent_slot(gate));
    }
  }

  const ForwardArgs& args_;
  Cursor cursor_;
  int unit_;
  Track<const T> projection_;
  Track<T> y_, saved_pre_, saved_h_;
  Track<float> saved_c_;
  Packed<float, V> bias_[kSlots] = {};
  State state_[V], reset_state_[V];

  // The step in progress.
  State before_[V];
  float pre_[V][kSlots], h_after_[V];
  bool keeps_step_[V];  // Whether the next step starts from this one's result.
  State otherwise_[V];  // The state that the next step starts from if not.
};

}  // namespace jaxgpu::rnn
