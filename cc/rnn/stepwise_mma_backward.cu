// The stepwise kernel's backward pass, in a file of its own so that the two compile side by side.
#include "rnn/stepwise_mma.cuh"

namespace jaxgpu::rnn::stepwise {

template Status run_by_mma(const BackwardArgs&, const Schedule&, void*, const Device&,
                           cudaStream_t);

}  // namespace jaxgpu::rnn::stepwise
