#include "gemm/pipeline.h"

#include "gemm/layout.h"

namespace jaxgpu::gemm {

Pipeline::Pipeline(const Product& dense, const void* prepared, int64_t split_columns,
                   Workspace& workspace)
    : dense_(dense) {
  const Mode mode = dense_.mode = effective_mode(dense.mode, dense.k());
  dense_.splits = {1, dense.k()};
  packed_ = dense_;

  const auto pack = [&](Operand& operand) {
    if (!needs_packing(operand, mode)) return;
    Operand to = packed_layout(operand, mode, false);
    to.data = static_cast<std::byte*>(workspace.take(to.batches * to.batch_stride));
    packings_.push_back({operand, to, workspace.take(survey_bytes(operand, mode))});
    operand = to;
  };
  pack(packed_.a);
  if (prepared && needs_packing(dense.b, mode)) {
    Operand& b = packed_.b = packed_layout(dense.b, mode, true);
    b.data = static_cast<const std::byte*>(prepared);
    dense_.ready =
        packed_.ready = {dense.ready.flags, b.data + b.batch_stride - kSealBytes, b.batch_stride};
  } else {
    pack(packed_.b);
  }

  packed_.splits = splits_for(mode, split_columns, dense.k());
  if (packed_.splits.count > 1) {
    const int64_t results = int64_t{dense.batch} * dense.m() * dense.n();
    packed_.c = workspace.take(results * packed_.splits.count * sizeof(float));
    packed_.c_type = DType::kFloat32;
  }
}

Status Pipeline::run(const Plan& plan, const Device& device, cudaStream_t stream) const {
  if (plan.kernel == Kernel::kFma) return run_fma(dense_, stream);

  JAXGPU_TRY(run_packing(packings_, packed_.mode, stream));
  JAXGPU_TRY(plan.kernel == Kernel::kWgmma
                 ? run_wgmma(packed_, plan.schedule, device, stream)
                 : run_mma(packed_, plan.schedule.stages, device, stream));
  if (packed_.splits.count > 1) {
    JAXGPU_TRY(run_sum_of_splits(packed_, dense_.c, dense_.c_type, stream));
  }
  return is_split(packed_.mode) ? run_repair(dense_, packed_.a, packed_.b, stream) : Status{};
}

}  // namespace jaxgpu::gemm
