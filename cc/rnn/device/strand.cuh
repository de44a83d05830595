// A *strand* is a few adjacent units of one row, which one thread takes through the cell. It is all
// that a kernel knows of a cell, so the stock cells and generated ones run in the same kernels.
//
// A round turns the sums of one product into the operand of the next. Kernels make these calls:
//
//   start()                       takes up the first state, and makes the first operand
//   fetch(inputs, ahead)          starts a round's loads; prefetch(ahead) only asks L2 for them
//   begin(inputs)                 does the part of the round that needs no sums
//   add_recurrent(gate, sums)
//   step()                        makes operand(gate)
//   write(), finish()             both write the round's results, and `finish` goes on to the next
//   store_state()                 after the last round
//   pause(is_last), resume()      between rounds, in the kernels that keep no state on chip
//   move_down(rows)               becomes the strand of a later row
//
// The exception is a stock cell's backward pass, whose calls are in backward_strand.cuh.
#pragma once

#include "rnn/device/backward_strand.cuh"
#include "rnn/device/feed_strand.cuh"
#include "rnn/device/forward_strand.cuh"

namespace jaxgpu::rnn {

template <class Args, class Cell, class T, int V>
class GeneratedStrand;  // It is in scan/device/strand.cuh, which a generated cell includes.

template <class Args, class Cell, class T, int V, bool kOverlaps = false>
using StrandOf = std::conditional_t<
    std::is_same_v<Args, ForwardArgs>, ForwardStrand<Cell, T, V, kOverlaps>,
    std::conditional_t<std::is_same_v<Args, FeedArgs<Args::kPass>>,
                       FeedStrand<Args, Cell, T, V, kOverlaps>, GeneratedStrand<Args, Cell, T, V>>>;

}  // namespace jaxgpu::rnn
