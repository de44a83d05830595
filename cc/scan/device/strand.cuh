// A generated cell as a strand, so that it runs in the kernels of the stock cells.
// rnn/device/strand.cuh lists the calls that those kernels make.
//
// The cell's step has one product. A round *closes* one step, from that product's sums on, and then
// *opens* the next, up to its operand. jaxgpu/_scan/kernel/strand_source.py writes a `Cell::Step`
// for V units, which has these for each half:
//
//   fetch_closing, begin_closing, close, write_closed
//   fetch_opening, begin_opening, open, write_opened
#pragma once

#include "rnn/device/strand.cuh"
#include "scan/device/math.cuh"
#include "scan/device/segment.cuh"

namespace jaxgpu::rnn {

template <class Args, class Cell, class T, int V>
class GeneratedStrand {
  using Step = typename Cell::template Step<V>;
  using Seat = typename Step::Seat;

 public:
  using Inputs = typename Step::Inputs;

  __device__ GeneratedStrand(const Args& args, Place place, int steps_done)
      : args_(args), seat_(args, place), layer_(place.layer), done_(steps_done) {
    step_.load_fixed(seat_);
  }

  __device__ static void clear_idle_steps(const Args&, Place, Span) {}  // No step is idle.

  __device__ void start() {
    Inputs inputs = {};
    Step::fetch_opening(inputs, seat_, 0, 0);
    step_.load_initial(seat_);
    step_.begin_opening(seat_, inputs);
    step_.open(seat_);
    step_.write_opened(seat_, 0, 0);
  }

  __device__ void fetch(Inputs& inputs, int ahead) const {
    Step::fetch_closing(inputs, seat_, done_, ahead);
    Step::fetch_opening(inputs, seat_, done_, ahead + 1);
  }

  __device__ void prefetch(int ahead) const { Step::prefetch(seat_, done_, ahead); }

  __device__ void begin(const Inputs& inputs) {
    step_.begin_closing(seat_, inputs);
    step_.begin_opening(seat_, inputs);
  }

  __device__ void add_recurrent(int gate, const Packed<float, V>& sums) { sums_[gate] = sums; }

  // The last round opens a step that does not exist. It leaves the states as they are.
  __device__ void step() {
    step_.close(seat_, sums_);
    step_.open(seat_);
  }

  // A unit that does not exist sends zero. Its weights are zero, but it may hold a NaN.
  __device__ Packed<T, V> operand(int gate) const {
    return Packed<T, V>::from(
        [&](int v) { return seat_.has(Cell::kOperandWidth, v) ? step_.operand(gate, v) : 0.f; });
  }

  __device__ void write() {
    step_.write_closed(seat_, done_, 0);
    step_.write_opened(seat_, done_, 1);
  }

  __device__ void finish() {
    write();
    ++done_;
  }

  __device__ void store_state() const { step_.write_last(seat_); }

  __device__ void pause(bool is_last) {
    if (is_last) return store_state();
    for_each_carried([&](const auto& values, uint32_t* place) {
      Packed<float, V> words;
#pragma unroll
      for (int v = 0; v < V; ++v) words.words[v] = to_word(values[v]);
      store_if(inside(), words, place);
    });
  }

  __device__ void resume() {
    for_each_carried([&](auto& values, const uint32_t* place) {
      const auto words = inside() ? Packed<float, V>::load(place) : Packed<float, V>{};
#pragma unroll
      for (int v = 0; v < V; ++v) from_word(words.words[v], values[v]);
    });
  }

  __device__ void move_down(int rows) {
    seat_.row += rows;
    step_.load_fixed_of_row(seat_);
  }

  __device__ bool inside() const { return seat_.has_row() && seat_.unit < args_.problem.pitch; }
  __device__ int64_t state_offset() const {
    return (layer_ * int64_t{Seat::Arrays::kRows} + seat_.row) * args_.problem.pitch;
  }

 private:
  template <class Held>
  __device__ static uint32_t to_word(Held value) {
    return bit_cast<uint32_t>(value);
  }
  __device__ static uint32_t to_word(bool value) { return value; }

  template <class Held>
  __device__ static void from_word(uint32_t word, Held& value) {
    value = bit_cast<Held>(word);
  }
  __device__ static void from_word(uint32_t word, bool& value) { value = word != 0; }

  template <class Visit>
  __device__ void for_each_carried(Visit visit) {
    const Problem& p = args_.problem;
    const int64_t size = p.layers() * p.batch * p.pitch;
    uint32_t* first = args_.carried + state_offset() + seat_.unit;
    step_.for_each_carried([&](int word, auto& values) { visit(values, first + word * size); });
  }

  const Args& args_;
  Seat seat_;
  int layer_, done_;
  Step step_ = {};
  Packed<float, V> sums_[sum_count(Args::kPass, Cell::kGates)];
};

}  // namespace jaxgpu::rnn
