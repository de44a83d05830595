// The streaming kernel's backward pass, which reads its operand from the gradients that it writes.
#include <utility>

#include "rnn/sm90_streaming.cuh"

namespace jaxgpu::rnn::streaming {

Status run(BackwardArgs args, const Schedule& schedule, void* scratch, const Device& device,
           cudaStream_t stream) {
  const Problem& p = args.problem;
  float* d_bias = std::exchange(args.d_bias, nullptr);
  if (d_bias) {
    const int64_t bytes = p.layers() * p.batch * slot_count(p.cell) * p.pitch * sizeof(float);
    JAXGPU_TRY(cuda_status(cudaMemsetAsync(d_bias, 0, bytes, stream), "clearing d_bias"));
  }
  const void* operand = p.cell == CellKind::kGru ? args.d_recurrent : args.d_projection;
  return launch_tasks(args, schedule, {args.w_hh, operand}, scratch, d_bias, device, stream);
}

}  // namespace jaxgpu::rnn::streaming
