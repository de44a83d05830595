// The strand of a *feed*, which is the product between two layers of a stack. It has no state.
//
// Going forward it maps the lower layer's y to the upper layer's projection, and going back it maps
// their gradients the other way. The upper layer's w_ih has the shape of a w_hh, so the kernels
// treat a feed as one more layer.
#pragma once

#include "rnn/device/cursor.cuh"
#include "rnn/device/relay.cuh"

namespace jaxgpu::rnn {

template <class Args, class Cell, class T, int V, bool kOverlaps>
class FeedStrand {
  static constexpr bool kForward = Args::kPass == Pass::kForward;
  static constexpr int kOperands = operand_count(Args::kPass, Cell::kGates);
  static constexpr int kSums = sum_count(Args::kPass, Cell::kGates);

 public:
  // The next step's operand. Dropout acts on y, which is the operand only going forward.
  struct Inputs {
    Packed<T, V> operand[kOperands], dropout;
  };

  __device__ FeedStrand(const Args& args, Place place, int steps_done)
      : args_(args),
        cursor_(args.problem, args.masks, place, Args::kPass, steps_done),
        from_(cursor_.track<const T>(args.from, kOperands, place.unit)),
        dropout_(cursor_.track<const T>(args.dropout, 1, place.unit)),
        to_(cursor_.track<T>(args.to, kSums, place.unit)) {}

  // Nobody reads a feed's results for idle steps.
  __device__ static void clear_idle_steps(const Args&, Place, Span) {}

  __device__ void start() {
    Inputs first = {};
    fetch(first, -1);
    await(first, -1);
    take(first);
  }

  __device__ void fetch(Inputs& inputs, int ahead) const {
#pragma unroll
    for (int gate = 0; gate < kOperands; ++gate) {
      load_if<kOverlaps>(cursor_.active(ahead + 1), inputs.operand[gate],
                         from_.at(ahead + 1) + gate * args_.problem.pitch);
    }
    const int later = ahead + kForward;
    load_if(args_.dropout && cursor_.active(later), inputs.dropout, dropout_.at(later));
  }

  __device__ void prefetch(int ahead) const {
    prefetch_to_l2_if(args_.dropout && cursor_.active(ahead), dropout_.at(ahead));
  }

  __device__ void begin(Inputs& inputs) {
    await(inputs, 0);
    take(inputs);
  }

  __device__ void add_recurrent(int gate, const Packed<float, V>& sums) { sums_[gate] = sums; }
  __device__ void step() {}
  __device__ Packed<T, V> operand(int gate) const { return now_.operand[gate]; }

  __device__ void write() const {
#pragma unroll
    for (int gate = 0; gate < kSums; ++gate) {
      const auto sums = Packed<T, V>::from([&](int i) { return sums_[gate][i]; });
      store_if<kOverlaps>(cursor_.active(), kForward ? sums : dropped(sums),
                          to_.at() + gate * args_.problem.pitch);
    }
  }

  __device__ void finish() {
    write();
    advance(cursor_, from_, dropout_, to_);
  }

  __device__ void store_state() const {}
  __device__ void pause(bool) const {}
  __device__ void resume() const {}

  __device__ bool inside() const { return cursor_.inside(); }
  __device__ int64_t state_offset() const { return cursor_.state_offset(); }

 private:
  __device__ void await(Inputs& inputs, int ahead) const {
    if constexpr (kOverlaps) {
      while (is_awaited(true, inputs.operand)) fetch(inputs, ahead);
    }
  }

  __device__ void take(const Inputs& inputs) {
    now_ = inputs;
    if constexpr (kForward) now_.operand[0] = dropped(now_.operand[0]);
  }

  // A value that is dropped is zero, even if it was a NaN.
  __device__ Packed<T, V> dropped(const Packed<T, V>& values) const {
    const auto& factors = now_.dropout;
    const auto own = [&](int i) { return factors[i] == 0 ? 0.f : values[i] * factors[i]; };
    return args_.dropout ? Packed<T, V>::from(own) : values;
  }

  const Args& args_;
  Cursor cursor_;
  Track<const T> from_, dropout_;
  Track<T> to_;
  Inputs now_;
  Packed<float, V> sums_[kSums];
};

}  // namespace jaxgpu::rnn
