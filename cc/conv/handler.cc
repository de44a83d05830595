#include "conv/handler.h"

#include <initializer_list>
#include <string>

#include "gemm/arguments.h"
#include "gemm/device/layout.h"
#include "gemm/pipeline.h"

namespace jaxgpu::conv {
namespace {

using namespace gemm;

constexpr int64_t kMaxSplits = 4096;

// Refuses sizes whose product the kernels cannot hold, even where one of them is zero.
bool require_small(Call& call, std::string_view what, std::initializer_list<int64_t> sizes) {
  int64_t product = 1;
  for (const int64_t size : sizes) {
    product = std::min(product * std::max<int64_t>(size, 1), kMaxDimension + 1);
  }
  call.require(product <= kMaxDimension, what, " must be at most ", kMaxDimension);
  return product <= kMaxDimension;
}

Sweep take_sweep(Call& call, const std::string& axis, int inputs, int taps) {
  constexpr int kMost = Patches::kReach - 1;
  const auto take = [&](const char* name, int least) {
    return call.integer(name + ("_" + axis), least, kMost);
  };
  const Sweep sweep = {inputs,
                       take("outputs", 0),
                       taps,
                       take("stride", 1),
                       take("dilation", 1),
                       take("before", -kMost)};
  call.require((sweep.outputs - int64_t{1}) * sweep.stride - sweep.before <= kMost &&
                   (taps - int64_t{1}) * sweep.dilation <= kMost,
               "the filter must stay within ", kMost, " pixels of the image's start along ", axis);
  return sweep;
}

// y = x * w, for x [A, N, H, W, C] and w [B, KH, KW, C, O]. A and B are equal, or one of them is 1.
//
// With the attribute `of_filter`, w and y change places: the operand named w is [B, N, OH, OW, O],
// and the result named y is the filter's gradient, [KH, KW, C, O] for each group.
class Convolution {
 public:
  static constexpr const char* kName = "jaxgpu_conv2d_v1";

  explicit Convolution(Call& call) {
    const DType type = call.float_type("x");
    const Shape x = call.shape("x", 5, kMaxDimension), w = call.shape("w", 5, kMaxDimension);
    const bool of_filter = call.flag("of_filter");
    const auto taps = [&](const char* name, int axis) {
      return of_filter ? call.integer(name, 1, Patches::kReach - 1) : int(w[axis]);
    };
    const Sweep down = take_sweep(call, "h", x[2], taps("taps_h", 1)),
                across = take_sweep(call, "w", x[3], taps("taps_w", 2));
    const Shape pixels = {x[1], down.outputs, across.outputs},
                window = {down.taps, across.taps, x[4]};
    const Shape &summed = of_filter ? pixels : window, &kept = of_filter ? window : pixels;
    call.require(of_filter || x[4] == w[3], "x and w must have one C, got ", x[4], " and ", w[3]);
    call.require(x[4] < Patches::kReach, "C must be below ", Patches::kReach, ", got ", x[4]);
    if (!require_small(call, "N H W", {x[1], x[2], x[3]}) ||
        !require_small(call, "the output's N H W", {x[1], down.outputs, across.outputs}) ||
        !require_small(call, "KH KW C", {down.taps, across.taps, x[4]})) {
      return;
    }

    Product p = {};
    p.mode = take_mode(call, type);
    p.gathers = true;
    p.patches = Patches(x[1], down, across, x[4]);
    p.a = Operand::images(call.operand("x", xla_type(type), x), type, x[0], p.patches, of_filter);
    const Shape w_shape = {w[0], summed[0], summed[1], summed[2], w[4]};
    p.b =
        Operand::dense(call.operand("w", xla_type(type), w_shape), type, w[0], w[4], p.k(), false);
    const void* prepared = take_batch_and_cache(call, p);
    p.c_type = call.attribute<bool>("float32_result") ? DType::kFloat32 : type;
    p.c = call.result("y", xla_type(p.c_type), {p.batch, kept[0], kept[1], kept[2], p.n()});
    call.require(!of_filter || effective_mode(p.mode, p.k()) == Mode::kIeee ||
                     (size_of(piece_type(p.mode)) == 2 && suits_tma(p)),
                 "on tensor cores, of_filter needs 16-bit pieces, and patches that TMA can gather");
    limits_.portable = call.attribute<bool>("portable");
    limits_.schedule = call.forced_schedule();
    pipeline_ =
        Pipeline(p, prepared, call.integer("splits", 1, kMaxSplits), false, call.workspace());
  }

  Status launch(Queue& queue) const { return pipeline_.run(limits_, queue); }

 private:
  Pipeline pipeline_;
  Limits limits_;
};

}  // namespace

std::vector<Target> targets() { return {Handlers<Convolution>::target()}; }

}  // namespace jaxgpu::conv
