// A whole product, from dense operands to C: pack, multiply, add the splits, repair.
#pragma once

#include <vector>

#include "common/workspace.h"
#include "gemm/kernels.h"
#include "gemm/planner.h"

namespace jaxgpu::gemm {

class Pipeline {
 public:
  Pipeline() = default;

  // Takes its scratch from `workspace`, and touches no device. `prepared`, if there is one, is B
  // already packed. K is split as for an N of `split_columns`, which differs from the real one if
  // B is several matrices side by side.
  Pipeline(const Product& dense, const void* prepared, int64_t split_columns, Workspace& workspace);

  // The product as the tensor cores see it.
  const Product& packed() const { return packed_; }

  Status run(const Plan& plan, const Device& device, cudaStream_t stream) const;

 private:
  Product dense_ = {}, packed_ = {};
  std::vector<Packing> packings_;
};

}  // namespace jaxgpu::gemm
