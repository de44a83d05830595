// The backward pass of V adjacent units of one row: everything but the product with w_hh's
// transpose. Steps run in the opposite order to the forward pass, cut up in the same way:
//
//   inputs = fetch(0); begin(inputs); step(); finish(); add_recurrent(...); close_step();
//
// `fetch` and `begin` depend on no gradient, so the next step's may come before `add_recurrent`.
#pragma once

#include "rnn/device/cursor.cuh"
#include "rnn/device/relay.cuh"

namespace jaxgpu::rnn {

// With `kOverlaps`, other stages of a stack run at the same time.
template <class Cell, class T, int V, bool kOverlaps = false>
class BackwardStrand {
  static constexpr int kGates = Cell::kGates, kSlots = Cell::kSlots;
  // Of the state before a step, an LSTM's derivative uses c, a GRU's h, and an Elman cell's none.
  using Before = std::conditional_t<Cell::kHasC, float, T>;

 public:
  struct Inputs {
    Packed<T, V * kSlots> pre;
    Packed<Before, V> before;
    Packed<T, V> d_y[1];
    uint32_t reset_before;
  };

  __device__ BackwardStrand(const BackwardArgs& args, Place place, int steps_done)
      : args_(args),
        cursor_(args.problem, args.masks, place, Pass::kBackward, steps_done),
        unit_(place.unit),
        saved_pre_(cursor_.track<const T>(args.residuals.preactivations, kSlots, unit_ * kSlots)),
        saved_before_(cursor_.track<const Before>(
            Cell::kHasC ? args.residuals.c_before : args.residuals.h_before, 1, unit_)),
        d_y_(cursor_.track<const T>(args.d_y, 1, unit_)),
        d_projection_(cursor_.track<T>(args.d_projection, kGates, unit_)),
        d_recurrent_(cursor_.track<T>(args.d_recurrent, kGates, unit_)) {}

  // Zeroes the gradients of the steps outside the span, as `finish` would have.
  __device__ static void clear_idle_steps(const BackwardArgs& args, Place place, Span span) {
    const Cursor cursor(args.problem, {}, place, Pass::kBackward, span.first_idle());
    auto d_projection = cursor.track<T>(args.d_projection, kGates, place.unit);
    auto d_recurrent = cursor.track<T>(args.d_recurrent, kGates, place.unit);
#pragma unroll 1
    for (int step = span.steps; step < args.problem.steps; ++step) {
#pragma unroll
      for (int gate = 0; gate < kGates; ++gate) {
        const int column = gate * args.problem.pitch;
        store_if(cursor.inside(), Packed<T, V>{}, d_projection.at() + column);
        store_if(cursor.inside() && kSlots != kGates, Packed<T, V>{}, d_recurrent.at() + column);
      }
      advance(d_projection, d_recurrent);
    }
  }

  // Loads the gradient of the final state.
  __device__ void start() {
    if (cursor_.inside()) load_states<Cell>(d_state_, args_.d_final, state_offset());
  }

  // Reloads the running gradients, which the off-chip kernels keep in their outputs between rounds.
  __device__ void resume() {
    if (!cursor_.inside()) return;
    load_states<Cell>(d_state_, args_.d_initial, state_offset());
    load_states<Cell>(d_reset_state_, args_.d_reset_state, state_offset());
    was_reset_ = reset_before(-1);
    if (!args_.d_bias) return;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const auto sums = Packed<float, V>::load(d_bias_row(slot));
#pragma unroll
      for (int i = 0; i < V; ++i) d_bias_[i][slot] = sums[i];
    }
  }

  __device__ void store_state() const {
    if (!cursor_.inside()) return;
    store_states<Cell>(d_state_, args_.d_initial, state_offset());
    if (args_.d_reset_state.h) {
      store_states<Cell>(d_reset_state_, args_.d_reset_state, state_offset());
    }
    if (!args_.d_bias) return;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      Packed<float, V>::from([&](int i) { return d_bias_[i][slot]; }).store(d_bias_row(slot));
    }
  }

  // Starts the loads of a step. `inputs` must start out zero, which stands for an absent d_y.
  __device__ void fetch(Inputs& inputs, int ahead) const {
    const bool active = cursor_.active(ahead);
    load_if(active, inputs.pre, saved_pre_.at(ahead));
    if constexpr (kSlots > 1) load_if(active, inputs.before, saved_before_.at(ahead));
    fetch_d_y(inputs, ahead);
    inputs.reset_before = reset_before(ahead);
  }

  __device__ void prefetch(int ahead) const {
    const bool active = cursor_.active(ahead);
    prefetch_to_l2_if(active, saved_pre_.at(ahead));
    if constexpr (kSlots > 1) prefetch_to_l2_if(active, saved_before_.at(ahead));
    prefetch_to_l2_if(active && args_.d_y, d_y_.at(ahead));
    if constexpr (Cell::kMayReset) cursor_.prefetch_reset(ahead);
  }

  __device__ void begin(Inputs& inputs) {
    if constexpr (kOverlaps) {
      while (is_awaited(args_.is_fed, inputs.d_y)) fetch_d_y(inputs, 0);
    }
    reset_before_ = inputs.reset_before;
#pragma unroll
    for (int i = 0; i < V; ++i) {
      float pre[kSlots];
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) pre[slot] = inputs.pre[i * kSlots + slot];
      const State before = Cell::kHasC ? State{0.f, inputs.before[i]} : State{inputs.before[i]};
      jacobian_[i] = Cell::linearize(args_.problem, pre, before);
      d_h_[i] = inputs.d_y[0][i];
    }
    compute_now(jacobian_);
    compute_now(d_h_);
  }

  __device__ void step() {
#pragma unroll
    for (int i = 0; i < V; ++i) {
      const State d_after = {d_state_[i].h + d_h_[i], d_state_[i].c};
      const State d_before = Cell::pull_back(jacobian_[i], d_after, d_pre_[i]);
      if (cursor_.live(i)) d_state_[i] = d_before;
#pragma unroll
      for (float& d : d_pre_[i]) d = cursor_.live(i) ? d : 0.f;
    }
    was_reset_ = reset_before_;
  }

  // The gradient of one gate of h @ w_hh, which is the operand of the backward product.
  __device__ Packed<T, V> d_recurrent(int gate) const { return d_slot(Cell::recurrent_slot(gate)); }

  // Writes the step's gradients.
  __device__ void write() {
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate) {
      const int column = gate * args_.problem.pitch;
      store_if<kOverlaps>(cursor_.inside(), d_slot(gate), d_projection_.at() + column);
      if constexpr (kSlots != kGates) {
        store_if(cursor_.inside(), d_recurrent(gate), d_recurrent_.at() + column);
      }
    }
#pragma unroll
    for (int i = 0; i < V; ++i) {
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) d_bias_[i][slot] += d_pre_[i][slot];
    }
  }

  __device__ void finish() {
    write();
    advance(cursor_, saved_pre_, saved_before_, d_y_, d_projection_, d_recurrent_);
  }

  // Moves to a later row at the same time step, and clears the state. `d_bias` keeps accumulating.
  __device__ void move_down(int rows) {
    const int64_t units = cursor_.move_down(args_.problem, args_.masks, rows);
    saved_pre_.pointer += units * kSlots;
    saved_before_.pointer += units, d_y_.pointer += units;
    d_projection_.pointer += units * kGates, d_recurrent_.pointer += units * kGates;
#pragma unroll
    for (int i = 0; i < V; ++i) d_state_[i] = d_reset_state_[i] = {};
    was_reset_ = false;
  }

  // Adds the gradient that came back through w_hh, or part of it.
  __device__ void add_recurrent(const Packed<float, V>& sums) {
#pragma unroll
    for (int i = 0; i < V; ++i) d_state_[i].h += sums[i];
  }

  // If the finished step began with a reset, its gradient belongs to the reset state.
  __device__ void close_step() {
    if (!was_reset_) return;
#pragma unroll
    for (int i = 0; i < V; ++i) {
      d_reset_state_[i].h += d_state_[i].h;
      if constexpr (Cell::kHasC) d_reset_state_[i].c += d_state_[i].c;
      d_state_[i] = {};
    }
  }

  // The bias gradient, summed over the steps so far.
  __device__ float d_bias(int i, int slot) const { return d_bias_[i][slot]; }

 private:
  __device__ int64_t state_offset() const { return cursor_.state_offset() + unit_; }
  __device__ uint32_t reset_before(int ahead) const {
    return Cell::kMayReset ? cursor_.reset_before(ahead) : 0;
  }

  __device__ float* d_bias_row(int slot) const {
    return args_.d_bias + cursor_.state_offset() * kSlots + (slot * args_.problem.pitch + unit_);
  }

  __device__ Packed<T, V> d_slot(int slot) const {
    return Packed<T, V>::from([&](int i) { return d_pre_[i][slot]; });
  }

  __device__ void fetch_d_y(Inputs& inputs, int ahead) const {
    load_if<kOverlaps>(cursor_.active(ahead) && args_.d_y, inputs.d_y[0], d_y_.at(ahead));
  }

  const BackwardArgs& args_;
  Cursor cursor_;
  int unit_;
  Track<const T> saved_pre_;
  Track<const Before> saved_before_;
  Track<const T> d_y_;
  Track<T> d_projection_, d_recurrent_;
  State d_state_[V], d_reset_state_[V];
  float d_bias_[V][kSlots] = {};
  bool was_reset_ = false;

  // The step in progress.
  typename Cell::Jacobian jacobian_[V];
  float d_h_[V], d_pre_[V][kSlots];
  bool reset_before_;
};

}  // namespace jaxgpu::rnn
