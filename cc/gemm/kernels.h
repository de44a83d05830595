// The product kernels' entry points. Each only enqueues work, and needs a result that is not empty.
#pragma once

#include <vector>

#include "common/device.h"
#include "common/status.h"
#include "gemm/problem.h"
#include "gemm/tiling.h"

namespace jaxgpu::gemm {

struct Packing {
  Operand from, to;
  void* survey;
  bool sealed = false;
  // Optional: a flag for each matrix, set if it is to be left alone.
  const uint8_t* done = nullptr;
};

// Rounds, splits and transposes one or two operands into their packed layout.
Status run_packing(const std::vector<Packing>&, Mode, cudaStream_t);

// Rounds or splits a convolution's float32 images.
Status run_image_packing(const Packing&, const Patches&, Mode, cudaStream_t);

// Copies the matrices of a dense operand whose flags are clear.
Status run_copy_unless(const uint8_t* done, const Operand& from, void* to, cudaStream_t);

// On tensor cores, for operands that need no further packing.
Status run_wgmma(const Product&, const Schedule&, const Device&, cudaStream_t);
Status run_mma(const Product&, int stages, const Device&, cudaStream_t);

// The same, for a convolution that the copy engine cannot gather.
Status run_gathering_wgmma(const Product&, const Schedule&, const Device&, cudaStream_t);

// Adds the partial sums in `parts.c`, and rounds them once.
Status run_sum_of_splits(const Product& parts, void* c, DType c_type, cudaStream_t);

// By FMA, in the order of k, from dense operands.
Status run_fma(const Product&, cudaStream_t);

// Redoes, as `run_fma` would, the results that splitting may have spoiled. `a` and `b` are packed.
Status run_repair(const Product&, const Operand& a, const Operand& b, cudaStream_t);

}  // namespace jaxgpu::gemm
