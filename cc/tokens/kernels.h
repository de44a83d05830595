// The token kernels' entry points. Each only enqueues work, and none if its results are empty.
#pragma once

#include "common/status.h"
#include "tokens/problem.h"

namespace jaxgpu::tokens {

// Writes every row of `to` once: with its partner's bits, or with zeros if it has none.
Status run_gather(const Selection&, const Copy&, cudaStream_t);
Status run_gather(const Concatenation&, const Copy&, cudaStream_t);  // Fills in `starts` first.

Status run_layer_norm(const LayerNorm&, const void* bias, void* y, cudaStream_t);
Status run_layer_norm_backward(const LayerNorm&, const void* d_y, const Gradients&, cudaStream_t);

}  // namespace jaxgpu::tokens
