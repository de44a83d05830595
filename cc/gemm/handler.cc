#include "gemm/handler.h"

#include <utility>

#include "gemm/layout.h"
#include "gemm/pipeline.h"

namespace jaxgpu::gemm {
namespace {

// Kernels keep single dimensions in 32 bits, with room to count a little past the end.
constexpr int64_t kMaxDimension = (int64_t{1} << 31) - (1 << 16);

// [matrices, lines, K] if it is k-major, and otherwise [matrices, K, lines].
Operand take_operand(Call& call, std::string_view name, DType type, bool k_major) {
  const Shape shape = call.shape(name, 3, kMaxDimension);
  return Operand::dense(call.operand(name, xla_type(type), shape), type, shape[0],
                        shape[k_major ? 1 : 2], shape[k_major ? 2 : 1], k_major);
}

Mode take_mode(Call& call, DType type) {
  const auto name = call.attribute<std::string_view>("mode");
  const auto mode = parse_mode(name);
  call.require(mode.has_value(), "unknown mode ", name);
  const Mode own = type == DType::kFloat16 ? Mode::kFp16 : Mode::kBf16;
  call.require(type == DType::kFloat32 || mode == own, "16-bit operands need the mode of their ",
               "own type, got ", name);
  return mode.value_or(Mode::kIeee);
}

// Of a prepared B. It has no bytes if B can be read as it is.
Shape prepared_shape(const Operand& b, Mode mode) {
  mode = effective_mode(mode, b.depth);
  const bool is_packed = b.lines > 0 && needs_packing(b, mode);
  return {b.batches, is_packed ? packed_layout(b, mode, true).batch_stride : 0};
}

// c = a b. Either operand may be one matrix that the whole batch shares.
class Matmul {
 public:
  static constexpr const char* kName = "jaxgpu_matmul_v1";

  explicit Matmul(Call& call) {
    const DType type = call.float_type("a");
    Product p = {};
    p.mode = take_mode(call, type);
    p.a = take_operand(call, "a", type, !call.attribute<bool>("transpose_a"));
    p.b = take_operand(call, "b", type, call.attribute<bool>("transpose_b"));
    p.batch = p.a.batches == 1 ? p.b.batches : p.a.batches;
    call.require(p.a.depth == p.b.depth, "a and b must have one K, got ", p.a.depth, " and ",
                 p.b.depth);
    call.require(p.b.batches == 1 || p.b.batches == p.batch, "a and b must have one batch size, ",
                 "got ", p.a.batches, " and ", p.b.batches);

    const void* prepared =
        call.operand("prepared", ffi::U8, prepared_shape(p.b, p.mode), Need::kOptional);
    p.ready.flags = call.operand<uint8_t>("ready", ffi::PRED, {p.b.batches}, Need::kOptional);
    p.c_type = call.attribute<bool>("float32_result") ? DType::kFloat32 : type;
    p.c = call.result("c", xla_type(p.c_type), {p.batch, p.m(), p.n()});

    const int64_t stages = call.attribute<int64_t>("stages");
    call.require(stages == 0 || (kMinStages <= stages && stages <= kMaxStages),
                 "stages must be from ", kMinStages, " to ", kMaxStages, ", got ", stages);
    limits_ = {call.attribute<bool>("portable"), static_cast<int>(stages)};

    const int64_t split_columns = call.attribute<int64_t>("split_columns");
    call.require(0 <= split_columns && split_columns <= kMaxDimension,
                 "split_columns must be from 0 to ", kMaxDimension, ", got ", split_columns);

    empty_ = p.batch == 0 || p.m() == 0 || p.n() == 0;
    if (!empty_) pipeline_ = Pipeline(p, prepared, split_columns, call.workspace());
  }

  Status launch(cudaStream_t stream) const {
    if (empty_) return {};
    Device device;
    JAXGPU_TRY(query_current_device(&device));
    return pipeline_.run(plan(pipeline_.packed(), limits_, device), device, stream);
  }

 private:
  bool empty_;
  Pipeline pipeline_;
  Limits limits_;
};

// Packs w as a B. Given `ready`, it updates a cache in place, and only where that flag is clear.
class Prepare {
 public:
  static constexpr const char* kName = "jaxgpu_prepare_v1";

  explicit Prepare(Call& call) {
    const DType type = call.float_type("w");
    const Operand w = packing_.from = take_operand(call, "w", type, false);
    mode_ = take_mode(call, type);
    const Shape shape = prepared_shape(w, mode_), w_shape = {w.batches, w.depth, w.lines};
    void* prepared = call.result("prepared", ffi::U8, shape);

    if (call.has_result("kept")) {
      kept_ = call.result("kept", xla_type(type), w_shape);
      packing_.done = call.operand<uint8_t>("ready", ffi::PRED, {w.batches});
      const void* old_kept = call.operand("old_kept", xla_type(type), w_shape);
      const void* old_prepared = call.operand("old_prepared", ffi::U8, shape);
      call.require(is_empty() || (old_kept == kept_ && (shape[1] == 0 || old_prepared == prepared)),
                   "old_kept and old_prepared must be aliased to the results");
    }
    if (shape[1] > 0) {
      packing_.to = packed_layout(w, mode_, true);
      packing_.to.data = static_cast<std::byte*>(prepared);
      packing_.survey = call.workspace().take(survey_bytes(w, mode_));
      packing_.sealed = true;
    }
  }

  Status launch(cudaStream_t stream) const {
    if (is_empty()) return {};
    if (kept_) JAXGPU_TRY(run_copy_unless(packing_.done, packing_.from, kept_, stream));
    return packing_.sealed ? run_packing({packing_}, mode_, stream) : Status{};
  }

 private:
  bool is_empty() const { return packing_.from.batches * packing_.from.batch_stride == 0; }

  Mode mode_;
  Packing packing_ = {};
  void* kept_ = nullptr;
};

}  // namespace

std::vector<Target> targets() { return {Handlers<Matmul>::target(), Handlers<Prepare>::target()}; }

std::optional<Mode> parse_mode(std::string_view name) {
  constexpr std::pair<std::string_view, Mode> kModes[] = {
      {"highest", Mode::kHighest}, {"ieee", Mode::kIeee}, {"tf32x3", Mode::kTf32x3},
      {"fp16x3", Mode::kFp16x3},   {"tf32", Mode::kTf32}, {"fp16", Mode::kFp16},
      {"bf16", Mode::kBf16},
  };
  for (const auto& [known, mode] : kModes) {
    if (name == known) return mode;
  }
  return std::nullopt;
}

}  // namespace jaxgpu::gemm
