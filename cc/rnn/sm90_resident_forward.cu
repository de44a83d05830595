// The cell warps of the resident kernel's forward pass.
#include "rnn/forward_strand.cuh"
#include "rnn/kernels.h"
#include "rnn/sm90_resident.cuh"

namespace jaxgpu::rnn {
namespace {

struct ForwardCells {
  static constexpr Pass kPass = Pass::kForward;
  using Args = ForwardArgs;

  template <class L>
  __device__ static void run(const Args& args, Place place, const CellPort<L>& port) {
    using Strand = ForwardStrand<typename L::Cell, typename L::T, L::kThreadUnits>;

    Strand strand(args, place, 0);
    typename Strand::Inputs inputs = {};
    strand.fetch(inputs, 0);
    strand.start();
    port.send_operand(0, 0, strand.h());
    port.operand_sent(0);

#pragma unroll 1
    for (int round = 0; round < args.problem.steps; ++round) {
      // While the multipliers work.
      strand.begin(inputs);
      strand.fetch(inputs, 1);
      strand.prefetch(kPrefetchSteps);

      // The critical path.
      port.await_sums(round);
#pragma unroll
      for (int gate = 0; gate < L::Cell::kGates; ++gate) {
        strand.add_recurrent(gate, port.read_sums(round, gate));
      }
      strand.step();
      port.send_operand(round + 1, 0, strand.h());
      port.operand_sent(round + 1);

      strand.finish();
    }
    strand.store_state();
  }
};

}  // namespace

Status run_resident(const ForwardArgs& args, const Schedule& schedule, const Device& device,
                    cudaStream_t stream) {
  return launch_resident<ForwardCells>(args, schedule, device, stream);
}

}  // namespace jaxgpu::rnn
