// The time loop of a cell thread, for the kernels that keep the weights on chip.
//
// The loop knows the product only through a *port*, which is its end of a link. There are links
// within a warp (tiny.cuh), within a block or a cluster (resident_exchange.cuh), and through L2
// (wide.cuh). In each round, every thread of the tile makes these calls in this order:
//
//   send_operand(round, gate, values)   for each gate that it sends; going forward, only gate 0
//   operand_sent(round)
//   await_sums(round)
//   read_sums(round, gate)              for each gate that it gets; going back, only gate 0
//
// The last round stops after its first two calls. Its operand is unused, but sending it saves a
// branch.
#pragma once

#include "rnn/device/strand.cuh"

namespace jaxgpu::rnn {

// Cell warps load up to L::kStepsAhead steps ahead, from lines that they asked L2 for this many
// steps ahead.
inline constexpr int kPrefetchSteps = 6;
// A thread loads more than one step ahead only as far as this many bytes of inputs reach.
inline constexpr int kMostBytesAhead = 96;

template <class L, bool kOverlaps, class Args, class Port>
__device__ __forceinline__ void run_strand(const Args& args, Place place, Span span, Port& port) {
  using Strand = StrandOf<Args, typename L::Cell, typename L::T, L::kThreadUnits, kOverlaps>;
  Strand::clear_idle_steps(args, place, span);

  Strand strand(args, place, span.first);
  const auto send = [&](int round) {
#pragma unroll
    for (int gate = 0; gate < operand_count(L::kPass, L::Cell::kGates); ++gate) {
      port.send_operand(round, gate, strand.operand(gate));
    }
    port.operand_sent(round);
  };

  using Inputs = typename Strand::Inputs;
  constexpr int kAhead = std::clamp<int>(kMostBytesAhead / sizeof(Inputs), 1, L::kStepsAhead);
  const auto take_round = [&](int round, Inputs& inputs) {
    // This part overlaps the multipliers' product.
    strand.begin(inputs);
    strand.fetch(inputs, kAhead);
    strand.prefetch(kPrefetchSteps);

    // The critical path.
    port.await_sums(round);
#pragma unroll
    for (int gate = 0; gate < sum_count(L::kPass, L::Cell::kGates); ++gate) {
      strand.add_recurrent(gate, port.read_sums(round, gate));
    }
    strand.step();
    send(round + 1);

    strand.finish();
  };

  // The sets of inputs take turns, since moving one to other registers would wait for its loads.
  Inputs inputs[kAhead] = {};
#pragma unroll
  for (int turn = 0; turn < kAhead; ++turn) strand.fetch(inputs[turn], turn);
  strand.start();
  send(0);
#pragma unroll 1
  for (int first = 0; first < span.steps; first += kAhead) {
#pragma unroll
    for (int turn = 0; turn < kAhead; ++turn) {
      if (turn > 0 && first + turn == span.steps) break;
      take_round(first + turn, inputs[turn]);
    }
  }
  strand.store_state();
}

// A stock cell's backward step comes before its product, and so has a loop of its own.
template <class L, bool kOverlaps, class Port>
__device__ __forceinline__ void run_strand(const BackwardArgs& args, Place place, Span span,
                                           Port& port) {
  using Strand = BackwardStrand<typename L::Cell, typename L::T, L::kThreadUnits, kOverlaps>;
  Strand::clear_idle_steps(args, place, span);

  Strand strand(args, place, span.first);
  const auto step_and_send = [&](int round) {
    strand.step();
#pragma unroll
    for (int gate = 0; gate < L::Cell::kGates; ++gate) {
      port.send_operand(round, gate, strand.d_recurrent(gate));
    }
    port.operand_sent(round);
  };

  typename Strand::Inputs inputs = {};
  strand.fetch(inputs, 0);
  strand.start();
  strand.begin(inputs);
  strand.fetch(inputs, 1);
  step_and_send(0);

#pragma unroll 1
  for (int round = 0; round < span.steps; ++round) {
    // This part overlaps the multipliers' product.
    strand.finish();
    strand.begin(inputs);
    strand.fetch(inputs, 1);
    strand.prefetch(kPrefetchSteps);

    // The critical path. The step after the last one is live for no row, and changes nothing.
    port.await_sums(round);
    strand.add_recurrent(port.read_sums(round, 0));
    strand.close_step();
    step_and_send(round + 1);
  }
  strand.store_state();
}

}  // namespace jaxgpu::rnn
