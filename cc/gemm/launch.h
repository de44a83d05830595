// Launches the product's kernels. Each function needs a result that is not empty.
#pragma once

#include <vector>

#include "gemm/device/launches.h"
#include "runtime/queue.h"

namespace jaxgpu::gemm {

// Finds the ranges of one or two operands' lines, if the mode has two pieces. Both have one K.
Status run_survey(const std::vector<Packing>&, Mode, bool ends_at_the_start, Queue&);

// After the survey, brings the operands into their packed layout.
Status run_packing(const std::vector<Packing>&, Mode, Queue&);

// Surveys and packs a convolution's float32 images.
Status run_image_packing(const Packing&, const Patches&, Mode, Queue&);

// Copies the matrices of a dense operand whose flags are clear.
Status run_copy_unless(const uint8_t* done, const Operand& from, void* to, Queue&);

// On tensor cores, for operands that need no further packing.
Status run_wgmma(const Product&, const Schedule&, Queue&);
Status run_mma(const Product&, int stages, Queue&);

// For a B that is surveyed but not packed. It gives the same bits as whichever of those two kernels
// the GPU takes.
Status run_few_rows(const Product&, const Packing& b, Queue&);

// Adds the partial sums in `parts.c`, and rounds them once.
Status run_sum_of_splits(const Product& parts, void* c, DType c_type, Queue&);

// By FMA, from dense operands. `tiling` is an index into kFmaTilings.
Status run_fma(const Product&, int tiling, Queue&);
Status run_stencil(const Product&, Queue&);

// These two follow a product in two pieces, and redo the results that the pieces may have spoiled.
Status run_vast(const Product& dense, const Product& packed, Queue&);
Status run_repair(const Product& dense, const Product& packed, int tiling, Queue&);

}  // namespace jaxgpu::gemm
