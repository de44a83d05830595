#include "gemm/pipeline.h"

#include "gemm/device/layout.h"

namespace jaxgpu::gemm {
namespace {

// Some rows of some matrices, as a product of their own.
Product band_of(Product p, int first_matrix, int matrices, int first_row, int rows) {
  const int of_b = p.b.index(first_matrix);
  if (p.ready.flags) p.ready.flags += of_b;
  if (p.ready.seals) p.ready.seals += of_b * p.ready.seal_stride;
  p.a.data = p.a.matrix(first_matrix) + first_row * (p.a.k_major ? p.a.pitch : size_of(p.a.type));
  p.b.data = p.b.matrix(first_matrix);
  p.a.lines = rows;
  p.batch = matrices;
  return p;
}

}  // namespace

Pipeline::Pipeline(const Product& dense, const void* prepared, int splits, bool few_rows,
                   Workspace& workspace)
    : dense_(dense), c_(dense.c), c_type_(dense.c_type) {
  const Mode mode = dense_.mode = effective_mode(dense.mode, dense.k());
  dense_.splits = splits_of(dense.k(), splits);
  if (dense.is_thin && has_two_pieces(mode)) dense_.mode = Mode::kIeee;
  packed_ = dense_;
  if (dense.is_empty()) return;

  const bool is_prepared = prepared && needs_packing(dense.b, mode);
  if (is_prepared) {
    Operand& b = packed_.b = packed_layout(dense.b, mode, true);
    b.data = static_cast<const std::byte*>(prepared);
    dense_.ready =
        packed_.ready = {dense.ready.flags, b.data + b.batch_stride - kSealBytes, b.batch_stride};
  }
  if (!dense.is_thin) plan_packing(is_prepared, few_rows, workspace);

  band_rows_ = int64_t{dense.batch} * dense.m();
  if (dense_.splits.count > 1) {
    const int64_t row_bytes = int64_t{4} * dense.n() * dense_.splits.count;
    const int64_t bytes =
        dense.is_thin ? thin_partial_bytes(band_rows_, row_bytes) : band_rows_ * row_bytes;
    band_rows_ = bytes / row_bytes;
    dense_.c = packed_.c = workspace.take(bytes);
    dense_.c_type = packed_.c_type = DType::kFloat32;
  }
}

void Pipeline::plan_packing(bool is_prepared, bool few_rows, Workspace& workspace) {
  const Mode mode = dense_.mode;
  const auto take = [&](const Operand& from, Operand to, int64_t survey_bytes) {
    to.data = static_cast<std::byte*>(workspace.take(to.batches * to.batch_stride));
    return Packing{from, to, workspace.take(survey_bytes)};
  };
  const auto pack = [&](const Operand& from) {
    if (!needs_packing(from, mode)) return from;
    packings_.push_back(take(from, packed_layout(from, mode, false), survey_bytes(from, mode)));
    return packings_.back().to;
  };

  const Operand &a = dense_.a, &b = dense_.b;
  if (!dense_.gathers) {
    packed_.a = pack(a);
  } else if (images_need_packing(dense_) && dense_.has_taps_as_rows()) {
    const Operand from = channels_as_lines(a, dense_.patches);
    image_packing_ = take(from, packed_layout_as_it_lies(from, mode), survey_bytes(from, mode));
    packed_.a = image_packing_->to;
    packed_.a.lines = a.lines;
    packed_.a.depth = a.depth;
  } else if (images_need_packing(dense_)) {
    image_packing_ = take(a, packed_image_layout(a, dense_.patches, mode),
                          image_survey_bytes(a, dense_.patches, mode));
    packed_.a = image_packing_->to;
  }

  if (few_rows && needs_packing(b, mode)) {
    unpacked_b_ = take(b, scales_alone(b, mode), survey_bytes(b, mode));
    packed_.b = unpacked_b_->to;
  } else if (!is_prepared) {
    packed_.b = pack(b);
  }
}

Status Pipeline::by_fma(const Plan& plan, Queue& queue) const {
  if (dense_.splits.count == 1) return run_fma(dense_, plan.tiling, queue);

  const int64_t m = dense_.m(), row_bytes = int64_t{dense_.n()} * size_of(c_type_);
  const int64_t matrices = std::max<int64_t>(band_rows_ / m, 1);
  const int64_t rows = band_rows_ >= m ? m : band_rows_ / 128 * 128;
  for (int64_t matrix = 0; matrix < dense_.batch; matrix += matrices) {
    for (int64_t row = 0; row < m; row += rows) {
      const Product band = band_of(dense_, matrix, std::min(matrices, dense_.batch - matrix), row,
                                   std::min(rows, m - row));
      JAXGPU_TRY(run_fma(band, plan.tiling, queue));
      void* c = static_cast<std::byte*>(c_) + (matrix * m + row) * row_bytes;
      JAXGPU_TRY(run_sum_of_splits(band, c, c_type_, queue));
    }
  }
  return {};
}

Status Pipeline::on_tensor_cores(const Plan& plan, Queue& queue) const {
  const Mode mode = packed_.mode;
  std::vector<Packing> surveyed = packings_;
  if (unpacked_b_) surveyed.push_back(*unpacked_b_);
  JAXGPU_TRY(run_survey(surveyed, mode, unpacked_b_.has_value(), queue));
  JAXGPU_TRY(run_packing(packings_, mode, queue));
  if (image_packing_ && dense_.has_taps_as_rows()) {
    JAXGPU_TRY(run_survey({*image_packing_}, mode, false, queue));
    JAXGPU_TRY(run_packing({*image_packing_}, mode, queue));
  } else if (image_packing_) {
    JAXGPU_TRY(run_image_packing(*image_packing_, dense_.patches, mode, queue));
  }

  Product dense = dense_, packed = packed_;
  dense.has_vast_pass = packed.has_vast_pass = dense.has_vast_pass && plan.kernel == Method::kWgmma;
  if (unpacked_b_) {
    JAXGPU_TRY(run_few_rows(packed, *unpacked_b_, queue));
  } else if (plan.kernel == Method::kMma) {
    JAXGPU_TRY(run_mma(packed, plan.schedule.stages, queue));
  } else {
    JAXGPU_TRY(run_wgmma(packed, plan.schedule, queue));
  }
  if (dense.has_vast_pass) JAXGPU_TRY(run_vast(dense, packed, queue));
  if (has_two_pieces(mode)) JAXGPU_TRY(run_repair(dense, packed, plan.tiling, queue));
  return packed.splits.count > 1 ? run_sum_of_splits(packed, c_, c_type_, queue) : Status{};
}

Status Pipeline::run(Limits limits, Queue& queue) const {
  if (dense_.is_empty()) return {};
  if (limits.portable) queue.make_portable();
  const Priced candidates = plans(limits, queue.device());
  if (limits.schedule && size_t(*limits.schedule) >= candidates.size()) {
    return invalid_argument("this product has no schedule ", *limits.schedule);
  }
  const Plan plan = limits.schedule ? candidates[*limits.schedule].first : cheapest(candidates);
  if (plan.kernel == Method::kStencil) return run_stencil(dense_, queue);
  return plan.kernel == Method::kFma ? by_fma(plan, queue) : on_tensor_cores(plan, queue);
}

}  // namespace jaxgpu::gemm
