// The wide kernel's entry points. Hopper only, with at least one step, on a schedule from the
// planner.
#pragma once

#include "common/device.h"
#include "rnn/wide_tiling.h"

namespace jaxgpu::rnn::wide {

// `rings` holds `ring_bytes`.
Status run(const ForwardArgs&, const Schedule&, void* rings, const Device&, cudaStream_t);
Status run(const BackwardArgs&, const Schedule&, void* rings, const Device&, cudaStream_t);

}  // namespace jaxgpu::rnn::wide
