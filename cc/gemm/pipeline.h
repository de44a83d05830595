// A whole product, from dense operands to C: pack, multiply, repair, add the splits.
#pragma once

#include <optional>
#include <vector>

#include "common/workspace.h"
#include "gemm/launch.h"
#include "gemm/planner.h"

namespace jaxgpu::gemm {

class Pipeline {
 public:
  Pipeline() = default;

  // Takes its scratch from `workspace`, and touches no device. `prepared`, if there is one, is B
  // already packed. K is cut into at most `splits` runs. With `few_rows`, B is not packed.
  Pipeline(const Product& dense, const void* prepared, int splits, bool few_rows,
           Workspace& workspace);

  Priced plans(Limits limits, const Device& device, const Costs& costs = {}) const {
    return gemm::plans(dense_, packed_, limits, device, costs);
  }

  Status run(Limits limits, Queue& queue) const;

 private:
  void plan_packing(bool is_prepared, bool few_rows, Workspace& workspace);
  Status by_fma(const Plan& plan, Queue& queue) const;
  Status on_tensor_cores(const Plan& plan, Queue& queue) const;

  // The product with dense and with packed operands. If K is split, both write to the partial sums.
  Product dense_ = {}, packed_ = {};
  void* c_ = nullptr;
  DType c_type_ = {};
  int64_t band_rows_ = 0;  // Rows whose partial sums fit at once, counting through the batch.

  std::vector<Packing> packings_;
  std::optional<Packing> image_packing_, unpacked_b_;
};

}  // namespace jaxgpu::gemm
