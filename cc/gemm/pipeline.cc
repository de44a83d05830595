#include "gemm/pipeline.h"

#include "gemm/layout.h"

namespace jaxgpu::gemm {

Pipeline::Pipeline(const Product& dense, const void* prepared, int splits, Workspace& workspace)
    : dense_(dense) {
  const Mode mode = dense_.mode = effective_mode(dense.mode, dense.k());
  dense_.splits = {1, dense.k()};
  packed_ = dense_;
  if (dense.is_empty()) return;

  const auto pack = [&](Operand& operand) {
    if (!needs_packing(operand, mode)) return;
    Operand to = packed_layout(operand, mode, false);
    to.data = static_cast<std::byte*>(workspace.take(to.batches * to.batch_stride));
    packings_.push_back({operand, to, workspace.take(survey_bytes(operand, mode))});
    operand = to;
  };
  if (!dense.gathers) {
    pack(packed_.a);
  } else if (images_need_packing(dense_)) {
    Operand& to = packed_.a = packed_image_layout(dense.a, dense.patches, mode);
    to.data = static_cast<std::byte*>(workspace.take(to.batches * to.batch_stride));
    image_packing_ = {dense.a, to,
                      workspace.take(image_survey_bytes(dense.a, dense.patches, mode))};
  }
  if (prepared && needs_packing(dense.b, mode)) {
    Operand& b = packed_.b = packed_layout(dense.b, mode, true);
    b.data = static_cast<const std::byte*>(prepared);
    dense_.ready =
        packed_.ready = {dense.ready.flags, b.data + b.batch_stride - kSealBytes, b.batch_stride};
  } else {
    pack(packed_.b);
  }

  packed_.splits = splits_of(dense.k(), splits);
  if (packed_.splits.count > 1) {
    const int64_t results = int64_t{dense.batch} * dense.m() * dense.n();
    packed_.c = workspace.take(results * packed_.splits.count * sizeof(float));
    packed_.c_type = DType::kFloat32;
  }
}

Status Pipeline::multiply(const Plan& plan, const Device& device, cudaStream_t stream) const {
  if (plan.kernel == Kernel::kMma) return run_mma(packed_, plan.schedule.stages, device, stream);
  if (plan.kernel == Kernel::kFma) return run_fma(packed_, stream);
  return (gathers_by_threads(packed_) ? run_gathering_wgmma : run_wgmma)(packed_, plan.schedule,
                                                                         device, stream);
}

Status Pipeline::run(const Plan& plan, const Device& device, cudaStream_t stream) const {
  const Mode mode = packed_.mode;
  if (plan.kernel == Kernel::kFma && mode != Mode::kIeee) return run_fma(dense_, stream);  // sm_75

  JAXGPU_TRY(run_packing(packings_, mode, stream));
  if (image_packing_) JAXGPU_TRY(run_image_packing(*image_packing_, dense_.patches, mode, stream));
  JAXGPU_TRY(multiply(plan, device, stream));
  if (packed_.splits.count > 1) {
    JAXGPU_TRY(run_sum_of_splits(packed_, dense_.c, dense_.c_type, stream));
  }
  return is_split(mode) ? run_repair(dense_, packed_.a, packed_.b, stream) : Status{};
}

Status Pipeline::run(Limits limits, cudaStream_t stream) const {
  if (dense_.is_empty()) return {};
  Device device;
  JAXGPU_TRY(query_current_device(&device));
  return run(plan(packed_, limits, device), device, stream);
}

}  // namespace jaxgpu::gemm
