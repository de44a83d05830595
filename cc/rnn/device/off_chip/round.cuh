// A cell thread's part in one round, for the kernels that keep no state on chip between steps.
#pragma once

#include "rnn/device/off_chip/stepwise_tiling.h"
#include "rnn/device/strand.cuh"

namespace jaxgpu::rnn {

// One tile's product. Whatever lies past `rows`, `units` or `depth` reads as zero.
template <class T>
struct Factors {
  const T* weights;  // The tile's first weight, in w_hh or w_ih.
  int weight_pitch, gate_pitch;
  const T* operand;  // The tile's first row of the operand.
  int64_t operand_pitch;
  int rows, units, depth;
  bool from_the_end;  // A hint: start with the part of the weights that L2 saw last.
};

// `operand` is the tile's first row, and the next is `operand_pitch` further on.
template <class T, int kGates, class Args>
__device__ __forceinline__ Factors<T> factors_of(const Args& args, Place corner, int round,
                                                 const T* operand, int64_t operand_pitch) {
  constexpr bool kForward = Args::kPass == Pass::kForward;
  const Problem& p = args.problem;
  const int pitch = kGates * p.pitch;
  const int64_t first_row = int64_t{corner.layer} * p.pitch + (kForward ? 0 : corner.unit);
  return {static_cast<const T*>(args.w_hh) + first_row * pitch + (kForward ? corner.unit : 0),
          pitch,
          p.pitch,
          operand,
          operand_pitch,
          static_cast<int>(p.batch - corner.row),
          p.pitch - corner.unit,
          kForward ? p.pitch : pitch,
          round % 2 == 0};
}

// The factors of a tile's input projection, in a round that is not the first.
template <class T, int kGates>
__device__ __forceinline__ Factors<T> input_factors(const ForwardArgs& args, Place corner,
                                                    int round) {
  const Problem& p = args.problem;
  const int64_t group = group_of(p, corner.layer), time = time_after(p, corner.layer, round - 1);
  const int64_t row_tokens = p.time_major ? 1 : p.steps;
  const int64_t token =
      group * p.steps * p.batch + time * (p.time_major ? p.batch : 1) + corner.row * row_tokens;
  const int64_t first_gate =
      (group * p.inputs * p.directions + direction_of(p, corner.layer)) * kGates;
  return {static_cast<const T*>(args.w_ih) + first_gate * p.pitch + corner.unit,
          p.directions * kGates * p.pitch,
          p.pitch,
          static_cast<const T*>(args.x) + token * p.inputs,
          row_tokens * p.inputs,
          static_cast<int>(p.batch - corner.row),
          p.pitch - corner.unit,
          p.inputs,
          round % 2 == 0};
}

// Round 0 loads the initial state. Round r multiplies the operand that round r - 1 left in the
// scratch, and takes step r - 1.
template <class Args, class Cell, class T, int V>
class StrandRound {
  using Strand = StrandOf<Args, Cell, T, V>;
  static constexpr int kOperands = operand_count(Args::kPass, Cell::kGates);

 public:
  __device__ static Factors<T> factors(const Args& args, T* scratch, Place corner, int round) {
    const Problem& p = args.problem;
    const int pitch = kOperands * p.pitch;
    const int64_t first_row = corner.layer * int64_t{p.batch} + corner.row;
    const T* operand = round == stepwise::first_round(args)
                           ? static_cast<const T*>(stepwise::first_operand(args))
                           : operand_of(p, scratch, round - 1);
    return factors_of<T, Cell::kGates>(args, corner, round, operand + first_row * pitch, pitch);
  }

  __device__ StrandRound(const Args& args, T* scratch, Place place, int round)
      : problem_(args.problem),
        strand_(args, place, max(round - 1, 0)),
        operand_(operand_of(args.problem, scratch, round) + place.unit),
        round_(round),
        starts_(round <= stepwise::first_round(args)) {}

  __device__ void prefetch() const { strand_.prefetch(0); }

  __device__ void load() {
    if (round_ > 0) strand_.fetch(inputs_, 0);
    starts_ ? strand_.start() : strand_.resume();
  }

  template <class Sums>
  __device__ void finish(Sums sums) {
    if (round_ > 0) {
      strand_.begin(inputs_);
#pragma unroll
      for (int gate = 0; gate < sum_count(Args::kPass, Cell::kGates); ++gate) {
        strand_.add_recurrent(gate, sums(gate));
      }
      strand_.step();
      strand_.write();
    }
    strand_.pause(round_ == problem_.steps);
#pragma unroll
    for (int gate = 0; gate < kOperands; ++gate) {
      store_if(strand_.inside(), strand_.operand(gate),
               operand_ + strand_.state_offset() * kOperands + gate * problem_.pitch);
    }
  }

  __device__ void move_down(int rows) { strand_.move_down(rows); }

 private:
  __device__ static T* operand_of(const Problem& p, T* scratch, int round) {
    return scratch + (round & 1) * p.layers() * p.batch * p.pitch * kOperands;
  }

  const Problem& problem_;
  Strand strand_;
  typename Strand::Inputs inputs_ = {};
  T* operand_;
  int round_;
  bool starts_;
};

// A round of a stock cell's backward pass. Round r multiplies the gradients that round r - 1 wrote,
// then takes step r if there is one.
template <class Cell, class T, int V>
class BackwardRound {
 public:
  __device__ static Factors<T> factors(const BackwardArgs& args, T*, Place corner, int round) {
    const Problem& p = args.problem;
    const void* d_recurrent = Cell::kSlots == Cell::kGates ? args.d_projection : args.d_recurrent;
    const Cursor last(p, {}, corner, Pass::kBackward, round - 1);
    return factors_of<T, Cell::kGates>(
        args, corner, round, last.track<const T>(d_recurrent, Cell::kGates, 0).at(),
        int64_t{p.time_major ? 1 : p.steps} * p.directions * (Cell::kGates * p.pitch));
  }

  __device__ BackwardRound(const BackwardArgs& args, T*, Place place, int round)
      : strand_(args, place, round), is_first_(round == 0), is_last_(round == args.problem.steps) {}

  __device__ void prefetch() const { strand_.prefetch(0); }

  __device__ void load() {
    strand_.fetch(inputs_, 0);
    is_first_ ? strand_.start() : strand_.resume();
  }

  template <class Sums>
  __device__ void finish(Sums sums) {
    strand_.add_recurrent(sums(0));
    strand_.close_step();
    if (!is_last_) {
      strand_.begin(inputs_);
      strand_.step();
      strand_.write();
    }
    strand_.store_state();
  }

  __device__ void move_down(int rows) { strand_.move_down(rows); }

  __device__ const BackwardStrand<Cell, T, V>& strand() const { return strand_; }

 private:
  BackwardStrand<Cell, T, V> strand_;
  typename BackwardStrand<Cell, T, V>::Inputs inputs_ = {};
  bool is_first_, is_last_;
};

template <class Args, class Cell>
inline constexpr bool kIsFolded = false;
template <class Cell>
inline constexpr bool kIsFolded<ForwardArgs, Cell> = Cell::kIsFolded;

template <class Args, class Cell, class T, int V>
using Round = std::conditional_t<std::is_same_v<Args, BackwardArgs>, BackwardRound<Cell, T, V>,
                                 StrandRound<Args, Cell, T, V>>;

}  // namespace jaxgpu::rnn
