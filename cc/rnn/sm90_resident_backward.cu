// The resident kernel's backward pass, in a file of its own so that the two compile side by side.
#include "rnn/cell_warps.cuh"
#include "rnn/kernels.h"
#include "rnn/sm90_resident.cuh"

namespace jaxgpu::rnn {

Status run_resident(const BackwardArgs& args, const Schedule& schedule, const Device& device,
                    cudaStream_t stream) {
  return launch_resident<BackwardCells>(args, schedule, device, stream);
}

}  // namespace jaxgpu::rnn
