// The cell warps of the resident kernel's backward pass.
#include "rnn/backward_strand.cuh"
#include "rnn/kernels.h"
#include "rnn/sm90_resident.cuh"

namespace jaxgpu::rnn {
namespace {

struct BackwardCells {
  static constexpr Pass kPass = Pass::kBackward;
  using Args = BackwardArgs;

  template <class L>
  __device__ static void run(const Args& args, Place place, const CellPort<L>& port) {
    using Strand = BackwardStrand<typename L::Cell, typename L::T, L::kThreadUnits>;

    Strand strand(args, place, 0);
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
    for (int round = 0; round < args.problem.steps; ++round) {
      // While the multipliers work.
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
};

}  // namespace

Status run_resident(const BackwardArgs& args, const Schedule& schedule, const Device& device,
                    cudaStream_t stream) {
  return launch_resident<BackwardCells>(args, schedule, device, stream);
}

}  // namespace jaxgpu::rnn
