#include "rnn/handler.h"

#include <string>

#include "rnn/runner.h"

namespace jaxgpu::rnn {
namespace {

Need needed_if(bool condition) { return condition ? Need::kRequired : Need::kUnused; }

// What the two passes share: the problem, the shapes that follow from it, and the choice of kernel.
class Job {
 protected:
  // `sequence` names an operand of rank 6 that starts [..., R]. A call that folds has none.
  Job(Call& call, Pass pass, std::string_view sequence) {
    const auto cell_name = call.attribute<std::string_view>("cell");
    const auto cell = parse_cell(cell_name);
    call.require(cell.has_value(), "cell must be lstm, gru, tanh or relu, got ", cell_name);

    const bool folds = pass == Pass::kForward && call.has_operand("x");
    const Shape tokens = call.shape(folds ? "x" : sequence, folds ? 4 : 6, kMaxDimension);
    const Shape weights = call.shape("w_hh", 5, kMaxDimension / 4);
    const int64_t directions = folds ? weights[1] : tokens[3], pitch = weights[2];
    const int64_t hidden = call.attribute<int64_t>("hidden");
    call.require(directions == 1 || directions == 2, "there must be 1 or 2 directions, got ",
                 directions);
    call.require(0 <= hidden && hidden <= pitch && pitch % kUnitAlignment == 0, "w_hh must hold ",
                 hidden, " units, padded to a multiple of ", kUnitAlignment, ", got ", pitch);

    Problem& p = problem_;
    p.cell = cell.value_or(CellKind::kTanh);
    p.dtype = call.float_type("w_hh");
    p.time_major = call.attribute<bool>("time_major");
    p.reverse = call.attribute<bool>("reverse");
    p.cell_clip = call.attribute<float>("cell_clip");
    p.groups = tokens[0];
    p.steps = tokens[p.time_major ? 1 : 2];
    p.batch = tokens[p.time_major ? 2 : 1];
    p.directions = directions;
    p.hidden = hidden;
    p.pitch = pitch;
    p.inputs = folds ? tokens[3] : 0;
    p.has_resets = call.has_operand("resets");
    p.saves = call.has_result("preactivations");
    call.require(p.cell_clip > 0, "cell_clip must be positive, got ", p.cell_clip);
    call.require(!p.reverse || p.directions == 1, "reverse needs 1 direction, got 2");

    if (call.has_attribute("layers")) layers_ = call.integer("layers", 1, kMostLayers);
    call.require(layers_ == 1 || p.directions == 1, "a stack needs 1 direction, got 2");
    if (folds) {
      call.require(layers_ == 1 && slots() == gates(), "neither a stack nor a GRU takes x");
      call.require(p.inputs > 0 && p.inputs % kUnitAlignment == 0,
                   "x's width must be a positive multiple of ", kUnitAlignment, ", got ", p.inputs);
      call.require(directions * pitch <= kMaxDimension / 4, "w_ih has too many columns");
    }
    stack_ = p;
    stack_.stages = 2 * layers_ - 1;
    call.require(stack_.layers() <= kMaxDimension, "too many sets of weights: ", stack_.layers());
    if (layers_ > 1)
      fed_ = static_cast<std::byte*>(call.workspace().take((layers_ - 1) * fed_bytes(pass)));
    runner_ = Runner(call, stack_, pass);
  }

  ffi::DataType type() const { return xla_type(problem_.dtype); }
  bool has_c() const { return problem_.cell == CellKind::kLstm; }
  int gates() const { return problem_.gates(); }
  int slots() const { return slot_count(problem_.cell); }

  // The shape [N, T, B] or [N, B, T], followed by `tail`.
  Shape per_token(const Shape& tail) const {
    const Problem& p = problem_;
    Shape shape = {p.groups, p.time_major ? p.steps : p.batch, p.time_major ? p.batch : p.steps};
    shape.insert(shape.end(), tail.begin(), tail.end());
    return shape;
  }

  // The shape [N, R], followed by `tail`.
  Shape per_layer(const Shape& tail) const {
    Shape shape = {problem_.groups, problem_.directions};
    shape.insert(shape.end(), tail.begin(), tail.end());
    return shape;
  }

  Shape unit_shape() const { return per_token({problem_.directions, problem_.pitch}); }
  Shape gate_shape() const { return per_token({problem_.directions, gates(), problem_.pitch}); }
  Shape slot_shape() const { return per_token({problem_.directions, problem_.pitch, slots()}); }
  Shape state_shape() const { return per_layer({problem_.batch, problem_.pitch}); }

  const void* w_hh(Call& call) const {
    return call.operand("w_hh", type(), per_layer({problem_.pitch, gates(), problem_.pitch}));
  }

  Masks masks(Call& call) const {
    const Shape rows = {problem_.groups, problem_.batch};
    return {call.operand<int32_t>("lengths", ffi::S32, rows, Need::kOptional),
            call.operand<uint8_t>("resets", ffi::PRED, per_token({}), Need::kOptional)};
  }

  // The buffers are named `stem` + "h" and `stem` + "c".
  States<const float> state_operands(Call& call, const std::string& stem) const {
    return {call.operand<float>(stem + "h", ffi::F32, state_shape(), Need::kOptional),
            call.operand<float>(stem + "c", ffi::F32, state_shape(),
                                has_c() ? Need::kOptional : Need::kUnused)};
  }

  States<float> state_results(Call& call, const std::string& stem, bool wanted = true) const {
    return {call.result<float>(stem + "h", ffi::F32, state_shape(), needed_if(wanted)),
            call.result<float>(stem + "c", ffi::F32, state_shape(), needed_if(wanted && has_c()))};
  }

  // The buffers of a stack's layer i > 0 have names that end in "_l" and i.
  static void turn_to(Call& call, int layer) { call.set_suffix(layer ? concat("_l", layer) : ""); }

  // Takes the feed below the current layer of a stack. It writes to part `place` of the workspace.
  template <Pass kPass>
  FeedArgs<kPass> feed(Call& call, const Masks& masks, void* from, int place) const {
    const Shape weights = per_layer({problem_.pitch, gates(), problem_.pitch});
    return {problem_, call.operand("w_ih", type(), weights),
            masks,    call.operand("dropout", type(), unit_shape(), Need::kOptional),
            from,     fed_ ? fed_ + place * fed_bytes(kPass) : nullptr};
  }

  template <class Args>
  Status run(const StackArgs<Args>& args, Queue& queue) const {
    return layers_ > 1 ? runner_.launch(args, {}, queue)
                       : runner_.launch(args.layers[0], {}, queue);
  }

  Problem problem_ = {};  // One layer's problem. `stack_` is the same with all the stages.
  Problem stack_ = {};
  int layers_ = 1;

 private:
  int64_t fed_bytes(Pass pass) const {
    const Problem& p = problem_;
    return int64_t{p.groups} * p.steps * p.batch * p.pitch * sum_count(pass, gates()) *
           size_of(p.dtype);
  }

  Runner runner_;
  std::byte* fed_ = nullptr;
};

class Forward : Job {
 public:
  static constexpr const char* kName = "jaxgpu_rnn_forward_v1";

  explicit Forward(Call& call) : Job(call, Pass::kForward, "projection") {
    args_.problem = stack_;
    ForwardArgs& first = args_.layers[0] = take_layer(call, masks(call));
    if (const Problem& p = problem_; p.inputs > 0) {
      first.x = call.operand("x", type(), per_token({p.inputs}));
      first.w_ih =
          call.operand("w_ih", type(), {p.groups, p.inputs, p.directions, gates(), p.pitch});
    } else {
      first.projection = call.operand("projection", type(), gate_shape());
    }
    first.first_h = call.operand("first_h", type(), state_shape(), Need::kOptional);
    call.require(!call.has_operand("first_h") || problem_.steps > 0, "first_h needs a step");
    call.require(!first.first_h || first.first_h != first.final.h || problem_.batch == 0 ||
                     !call.has_addresses(),
                 "first_h must not be the buffer of final_h");

    for (int i = 1; i < layers_; ++i) {
      turn_to(call, i);
      args_.feeds[i - 1] = feed<Pass::kForward>(call, first.masks, args_.layers[i - 1].y, i - 1);
      args_.layers[i] = take_layer(call, first.masks);
      args_.layers[i].projection = args_.feeds[i - 1].to;
      args_.layers[i].is_fed = true;
    }
  }

  Status launch(Queue& queue) const { return run(args_, queue); }

 private:
  // Takes all of a layer's buffers except its projection and `first_h`.
  ForwardArgs take_layer(Call& call, const Masks& masks) const {
    ForwardArgs args = {};
    args.problem = problem_;
    args.w_hh = w_hh(call);
    take_biases(call, args);
    args.masks = masks;
    args.initial = state_operands(call, "initial_");
    args.reset_state = state_operands(call, "reset_");

    args.y = call.result("y", type(), unit_shape());
    args.final = state_results(call, "final_");
    const bool save = problem_.saves;
    args.residuals = {
        call.result("preactivations", type(), slot_shape(), needed_if(save)),
        call.result("h_before", type(), unit_shape(), needed_if(save)),
        call.result<float>("c_before", ffi::F32, unit_shape(), needed_if(save && has_c())),
    };
    return args;
  }

  void take_biases(Call& call, ForwardArgs& args) const {
    const bool apart = call.has_operand("b_ih");
    args.bias = call.operand<float>("bias", ffi::F32, per_layer({slots(), problem_.pitch}),
                                    apart ? Need::kUnused : Need::kOptional);
    if (!apart) return;
    const bool is_float32 = call.float_type("b_ih") == DType::kFloat32;
    const auto take = [&](std::string_view name) {
      return call.operand(name, is_float32 ? ffi::F32 : type(),
                          per_layer({gates(), problem_.pitch}));
    };
    args.gate_biases = {take("b_ih"), take("b_hh"), is_float32};
  }

  StackArgs<ForwardArgs> args_ = {};
};

class Backward : Job {
 public:
  static constexpr const char* kName = "jaxgpu_rnn_backward_v1";

  explicit Backward(Call& call) : Job(call, Pass::kBackward, "preactivations") {
    args_.problem = stack_;
    const Masks shared = masks(call);
    for (int i = 0; i < layers_; ++i) {
      turn_to(call, layers_ - 1 - i);
      BackwardArgs& own = args_.layers[i] = take_layer(call, shared);
      own.is_fed = i > 0;
      own.d_y = own.is_fed ? args_.feeds[i - 1].to
                           : call.operand("d_y", type(), unit_shape(), Need::kOptional);
      if (i + 1 < layers_)
        args_.feeds[i] = feed<Pass::kBackward>(call, shared, own.d_projection, i);
    }
  }

  Status launch(Queue& queue) const { return run(args_, queue); }

 private:
  // Takes all of a layer's buffers except its d_y.
  BackwardArgs take_layer(Call& call, const Masks& masks) const {
    BackwardArgs args = {};
    args.problem = problem_;
    args.w_hh = w_hh(call);
    args.masks = masks;
    args.residuals = {
        call.operand("preactivations", type(), slot_shape()),
        call.operand("h_before", type(), unit_shape()),
        call.operand<float>("c_before", ffi::F32, unit_shape(), needed_if(has_c())),
    };
    args.d_final = state_operands(call, "d_final_");

    args.d_projection = call.result("d_projection", type(), gate_shape());
    args.d_recurrent =
        call.result("d_recurrent", type(), gate_shape(), needed_if(slots() != gates()));
    args.d_bias = call.result<float>(
        "d_bias", ffi::F32, per_layer({problem_.batch, slots(), problem_.pitch}), Need::kOptional);
    args.d_initial = state_results(call, "d_initial_");
    args.d_reset_state = state_results(call, "d_reset_", call.has_result("d_reset_h"));
    return args;
  }

  StackArgs<BackwardArgs> args_ = {};
};

}  // namespace

std::vector<Target> targets() {
  constexpr bool kMayCooperate = true;
  return {Handlers<Forward, kMayCooperate>::target(), Handlers<Backward, kMayCooperate>::target()};
}

std::optional<CellKind> parse_cell(std::string_view name) {
  if (name == "lstm") return CellKind::kLstm;
  if (name == "gru") return CellKind::kGru;
  if (name == "tanh") return CellKind::kTanh;
  if (name == "relu") return CellKind::kRelu;
  return std::nullopt;
}

}  // namespace jaxgpu::rnn
