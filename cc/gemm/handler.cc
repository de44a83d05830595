#include "gemm/handler.h"

#include <string>

#include "gemm/arguments.h"
#include "gemm/device/layout.h"
#include "gemm/pipeline.h"

namespace jaxgpu::gemm {
namespace {

// The least N times K that gets a vast pass. A smaller product would be slowed by one more launch,
// and its repair by FMA is quick.
constexpr int64_t kLeastVastWeight = 1 << 21;

// [matrices, lines, K] if it is k-major, and otherwise [matrices, K, lines].
Operand take_operand(Call& call, std::string_view name, DType type, bool k_major) {
  const Shape shape = call.shape(name, 3, kMaxDimension);
  return Operand::dense(call.operand(name, xla_type(type), shape), type, shape[0],
                        shape[k_major ? 1 : 2], shape[k_major ? 2 : 1], k_major);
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
    call.require(p.a.depth == p.b.depth, "a and b must have one K, got ", p.a.depth, " and ",
                 p.b.depth);
    const void* prepared = take_batch_and_cache(call, p);
    p.c_type = call.attribute<bool>("float32_result") ? DType::kFloat32 : type;
    p.c = call.result("c", xla_type(p.c_type), {p.batch, p.m(), p.n()});

    const int64_t stages = call.attribute<int64_t>("stages");
    call.require(stages == 0 || (kMinStages <= stages && stages <= kMaxStages),
                 "stages must be from ", kMinStages, " to ", kMaxStages, ", got ", stages);
    limits_ = {call.attribute<bool>("portable"), static_cast<int>(stages), call.forced_schedule()};

    // The order of the sums is chosen as if N were `columns`. That differs from the real N if B is
    // several matrices side by side.
    const int64_t columns = call.integer("split_columns", 0, kMaxDimension);
    const int splits = call.has_attribute("splits") ? call.integer("splits", 1, kMaxDimension)
                                                    : default_splits(p.mode, columns, p.k());
    p.is_thin = call.flag("thin");
    p.has_vast_pass = p.mode == Mode::kHighest && columns * p.k() >= kLeastVastWeight;
    const bool few_rows = call.flag("few_rows");
    call.require(!few_rows || (type == DType::kFloat32 && !call.has_operand("prepared")),
                 "few_rows needs a float32 b that is not prepared");
    pipeline_ = Pipeline(p, prepared, splits, few_rows, call.workspace());
  }

  Status launch(Queue& queue) const { return pipeline_.run(limits_, queue); }

 private:
  Pipeline pipeline_;
  Limits limits_;
};

// Packs w as a B, keeps a copy of it, or both. Given `ready`, it updates a cache in place, and only
// where that flag is clear.
class Prepare {
 public:
  static constexpr const char* kName = "jaxgpu_prepare_v1";

  explicit Prepare(Call& call) {
    const DType type = call.float_type("w");
    const Operand w = packing_.from = take_operand(call, "w", type, false);
    mode_ = take_mode(call, type);
    const bool keeps = call.has_result("kept");
    packing_.done = call.operand<uint8_t>("ready", ffi::PRED, {w.batches},
                                          keeps ? Need::kRequired : Need::kOptional);
    const auto take_result = [&](const std::string& name, ffi::DataType element,
                                 const Shape& shape) {
      void* result = call.result(name, element, shape);
      const void* old = call.operand("old_" + name, element, shape, Need::kOptional);
      call.require(!packing_.done || is_empty() || shape.back() == 0 || old == result, "old_", name,
                   " must be aliased to ", name);
      return result;
    };

    if (keeps) kept_ = take_result("kept", xla_type(type), {w.batches, w.depth, w.lines});
    if (keeps && !call.has_result("prepared")) return;
    const Shape shape = prepared_shape(w, mode_);
    void* prepared = take_result("prepared", ffi::U8, shape);
    if (shape[1] > 0) {
      packing_.to = packed_layout(w, mode_, true);
      packing_.to.data = static_cast<std::byte*>(prepared);
      packing_.survey = call.workspace().take(survey_bytes(w, mode_));
      packing_.sealed = true;
    }
  }

  Status launch(Queue& queue) const {
    if (is_empty()) return {};
    if (kept_) JAXGPU_TRY(run_copy_unless(packing_.done, packing_.from, kept_, queue));
    if (!packing_.sealed) return {};
    JAXGPU_TRY(run_survey({packing_}, mode_, false, queue));
    return run_packing({packing_}, mode_, queue);
  }

 private:
  bool is_empty() const { return packing_.from.batches * packing_.from.batch_stride == 0; }

  Mode mode_;
  Packing packing_ = {};
  void* kept_ = nullptr;
};

}  // namespace

std::vector<Target> targets() { return {Handlers<Matmul>::target(), Handlers<Prepare>::target()}; }

}  // namespace jaxgpu::gemm
