// The resident kernel's backward pass, in a file of its own so that the two compile side by side.
#include "rnn/sm90_resident.cuh"

namespace jaxgpu::rnn {

template Status run_resident(const BackwardArgs&, const Schedule&, const Device&, cudaStream_t);

}  // namespace jaxgpu::rnn
