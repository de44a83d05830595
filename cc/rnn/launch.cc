#include "rnn/launch.h"

#include <cmath>
#include <utility>

namespace jaxgpu::rnn {
namespace {

// The streaming kernel's operand: k, the rows, and two axes that choose a layer and a step.
TensorShape operand_shape(const Problem& p, Pass pass, int rows) {
  const int64_t size = size_of(p.dtype), b = p.batch, t = p.steps, r = p.directions;
  const int64_t depth = int64_t{operand_count(pass, p.gates())} * p.pitch, row = depth * size;
  if (stepwise::has_operand_in_scratch(p, pass)) {
    return {{depth, b, p.layers(), 2}, {row, b * row, p.layers() * b * row}, rows};
  }
  if (p.time_major) return {{depth, b, r, p.groups * t}, {r * row, row, b * r * row}, rows};
  return {{depth, b, t * r, p.groups}, {t * r * row, row, b * t * r * row}, rows};
}

// x, likewise: k, the rows, the time and the group.
TensorShape input_shape(const Problem& p, int rows) {
  const int64_t b = p.batch, t = p.steps, row = int64_t{p.inputs} * size_of(p.dtype);
  return {{p.inputs, b, t, p.groups},
          {p.time_major ? row : t * row, p.time_major ? b * row : row, b * t * row},
          rows};
}

constexpr const char* name_of(Arithmetic arithmetic) {
  return arithmetic == Arithmetic::kFma      ? "jaxgpu::rnn::Arithmetic::kFma"
         : arithmetic == Arithmetic::kTf32x3 ? "jaxgpu::rnn::Arithmetic::kTf32x3"
                                             : "jaxgpu::rnn::Arithmetic::kTensorCore";
}

constexpr const char* name_of(Pass pass) {
  return pass == Pass::kForward ? "jaxgpu::rnn::Pass::kForward" : "jaxgpu::rnn::Pass::kBackward";
}

std::string type_of(const ForwardArgs&) { return "jaxgpu::rnn::ForwardArgs"; }
std::string type_of(const BackwardArgs&) { return "jaxgpu::rnn::BackwardArgs"; }
template <Pass kPass>
std::string type_of(const GeneratedArgs<kPass>&) {
  return instance("jaxgpu::rnn::GeneratedArgs", name_of(kPass));
}
template <Pass kPass>
std::string type_of(const FeedArgs<kPass>&) {
  return instance("jaxgpu::rnn::FeedArgs", name_of(kPass));
}
template <class Args>
std::string type_of(const StackArgs<Args>& args) {
  return instance("jaxgpu::rnn::StackArgs", type_of(args.layers[0]));
}

// The type name of a stock cell. With `exact`, its activations keep float32's accuracy.
std::string stock_cell(const Problem& p, bool exact) {
  const char* kind = p.cell == CellKind::kLstm  ? "jaxgpu::rnn::Lstm"
                     : p.cell == CellKind::kGru ? "jaxgpu::rnn::Gru"
                                                : "jaxgpu::rnn::Elman";
  const char* math = exact ? "jaxgpu::ExactMath" : "jaxgpu::FastMath";
  return instance(kind, instance("jaxgpu::rnn::Options", math, p.has_resets,
                                 std::isfinite(p.cell_clip), p.saves, p.inputs > 0));
}

// One call operator for each kernel. Neither T nor B is ever compiled in.
template <class Args>
class Launcher {
  static constexpr Pass kPass = Args::kPass;
  static constexpr bool kForward = kPass == Pass::kForward;

 public:
  Launcher(const Args& args, const CellSource& source, Scratch scratch, Queue& queue)
      : args_(args),
        source_(source),
        p_(args.problem),
        scratch_(scratch.data),
        scratch_bytes_(scratch.bytes),
        queue_(queue) {}

  Status operator()(const tiny::Schedule& schedule) const {
    const std::string layout = variant("jaxgpu::rnn::tiny::Layout", schedule.exact, p_.pitch);
    Grid grid = {p_.layers() * p_.batch, kWarpSize};
    grid.together = p_.stages > 1;
    return queue_.launch(kernel("rnn/device/on_chip/tiny.cuh", "rnn::tiny::tiny_kernel", layout),
                         grid, args_);
  }

  Status operator()(const Schedule& schedule) const {
    const Geometry g = geometry(kTilings[schedule.tiling], kPass, p_.gates(), size_of(p_.dtype));
    const Grid grid = {p_.layers() * schedule.clusters_per_layer(p_) * g.blocks,
                       on_chip_threads(instructions()), g.shared_bytes(schedule.tiles),
                       g.blocks > 1 ? g.blocks : 0, p_.stages > 1};
    const bool exact = schedule.arithmetic != Arithmetic::kTensorCore;
    const std::string layout =
        variant("jaxgpu::rnn::Layout", exact, schedule.tiling, name_of(schedule.arithmetic));
    return queue_.launch(kernel("rnn/device/on_chip/resident.cuh", "rnn::resident_kernel", layout),
                         grid, args_, schedule);
  }

  Status operator()(const wide::Schedule& schedule) const {
    const wide::Geometry g = wide::geometry(p_, kPass, schedule.rows, instructions());
    // One slot of every team's ring.
    const int64_t slot_bytes = int64_t{schedule.teams} * g.slot_bytes;
    const int slots =
        wide::kLongRing * slot_bytes <= scratch_bytes_ ? wide::kLongRing : wide::kShortRing;
    const wide::Assignment assignment = {schedule,
                                         g,
                                         scratch_,
                                         slots,
                                         static_cast<int>(ceil_div(p_.batch, schedule.rows)),
                                         wide::job_count(p_, schedule.rows)};
    JAXGPU_TRY(queue_.fill(scratch_, wide::kEmpty & 0xff, slots * slot_bytes));

    Grid grid = {schedule.teams * g.blocks, on_chip_threads(instructions()), g.shared_bytes()};
    grid.together = true;
    const std::string layout = variant("jaxgpu::rnn::wide::Layout", false, g.budget.tiles,
                                       wide::thread_units(schedule.rows, instructions()));
    return queue_.launch(kernel("rnn/device/on_chip/wide.cuh", "rnn::wide::wide_kernel", layout),
                         grid, args_, assignment);
  }

  Status operator()(const stepwise::Schedule& schedule) const {
    const stepwise::Geometry g = stepwise::geometry(schedule, kPass, p_.gates(), instructions());
    const int64_t count = g.tiles(p_);
    if (count > std::numeric_limits<int>::max()) {
      return invalid_argument("a step has ", count, " tiles; the most is 2^31 - 1");
    }
    const stepwise::Tiles tiles = {static_cast<int>(count), Divisor(ceil_div(p_.pitch, g.units)),
                                   Divisor(ceil_div(p_.batch, g.rows))};
    Grid grid = {count, stepwise::kThreads, g.shared_bytes()};
    grid.only_as_many_as_fit = true;

    const bool by_fma = schedule.arithmetic == Arithmetic::kFma;
    const bool exact = schedule.arithmetic != Arithmetic::kTensorCore;
    const std::string product = by_fma ? variant("jaxgpu::rnn::stepwise::FmaProduct", exact)
                                       : variant("jaxgpu::rnn::stepwise::MmaProduct", exact,
                                                 name_of(schedule.arithmetic), schedule.rows);
    const Kernel own = kernel(
        by_fma ? "rnn/device/off_chip/stepwise_fma.cuh" : "rnn/device/off_chip/stepwise_mma.cuh",
        "rnn::stepwise::stepwise_kernel", product);
    const stepwise::Rounds all = {stepwise::first_round(args_), p_.steps};
    if (schedule.cooperative) {
      grid.together = all.first < all.last;  // Blocks meet only between rounds.
      return queue_.launch(own, grid, args_, scratch_, tiles, all);
    }
    for (int round = all.first; round <= all.last; ++round) {
      JAXGPU_TRY(queue_.launch(own, grid, args_, scratch_, tiles, stepwise::Rounds{round, round}));
    }
    return {};
  }

  Status operator()(const streaming::Schedule& schedule) const {
    using namespace streaming;
    const auto g = streaming::geometry(p_, kPass, schedule, queue_.device().shared_bytes);
    const ScratchBytes bytes(p_, kPass);
    streaming::Launch launch = {{},
                                {},
                                g,
                                Divisor(g.band * g.across),
                                Divisor(g.down),
                                bytes.h_in(scratch_),
                                bytes.counters_in(scratch_),
                                nullptr};

    // Both matrices must have k contiguous.
    Args args = args_;
    const void *weights = kForward ? scratch_ : args.w_hh, *operand = launch.h;
    if constexpr (kForward) JAXGPU_TRY(transpose(args.w_hh, scratch_, p_.layers(), p_.pitch, 1));
    if constexpr (std::is_same_v<Args, BackwardArgs>) {  // The operand is the gradients themselves.
      operand = p_.cell == CellKind::kGru ? args.d_recurrent : args.d_projection;
      launch.d_bias = std::exchange(args.d_bias, nullptr);
      const int64_t floats = p_.layers() * p_.batch * slot_count(p_.cell) * p_.pitch;
      if (launch.d_bias) JAXGPU_TRY(queue_.fill(launch.d_bias, 0, floats * sizeof(float)));
    }
    JAXGPU_TRY(queue_.fill(launch.counters, 0, bytes.counters));

    JAXGPU_TRY(describe(g, weights, operand, operand_shape(p_, kPass, g.rows), &launch.recurrent));
    if constexpr (std::is_same_v<Args, ForwardArgs>) {
      if (p_.inputs > 0) {
        void* w_ih = bytes.w_ih_in(scratch_);
        JAXGPU_TRY(transpose(args.w_ih, w_ih, p_.groups, p_.inputs, p_.directions));
        JAXGPU_TRY(describe(g, w_ih, args.x, input_shape(p_, g.rows), &launch.input));
      }
    }

    const int64_t clusters = g.clusters(queue_.device().clusters[g.splits]);
    Grid grid = {clusters * g.splits, 2 * kGroupThreads + kCellThreads, int(g.shared_bytes()),
                 g.splits > 1 ? g.splits : 0};
    grid.together = true;
    return queue_.launch(kernel("rnn/device/off_chip/streaming.cuh",
                                "rnn::streaming::streaming_kernel", cell(false), p_.dtype),
                         grid, args, launch);
  }

 private:
  Instructions instructions() const { return queue_.device().instructions; }

  // Names a kernel, and appends the type of `args_` to its template arguments.
  template <class... Arguments>
  Kernel kernel(const char* file, const char* name, const Arguments&... arguments) const {
    return {file, instance(name, arguments..., type_of(args_)), std::string(source_.definition)};
  }

  std::string cell(bool exact) const {
    return p_.is_generated() ? source_.type : stock_cell(p_, exact);
  }

  // An instance of a template that starts with the cell, the dtype and the pass.
  template <class... Rest>
  std::string variant(const char* name, bool exact, const Rest&... rest) const {
    return instance(name, cell(exact), p_.dtype, name_of(kPass), rest...);
  }

  // Describes one of the streaming kernel's products. `shape` is the operand's.
  Status describe(const streaming::Geometry& g, const void* weights, const void* operand,
                  TensorShape shape, streaming::Maps* maps) const {
    const int panels = g.m / g.units;
    const int64_t depth = shape.sizes[0], row = depth * size_of(p_.dtype), panel = p_.pitch * row;
    const TensorShape of_weights = {
        {depth, p_.pitch, panels, p_.layers()}, {row, panel, panels * panel}, g.units, panels};
    JAXGPU_TRY(queue_.describe({weights, p_.dtype, true, of_weights}, &maps->weights));
    JAXGPU_TRY(queue_.describe({operand, p_.dtype, true, shape}, &maps->operand));
    shape.box_rows = p_.batch - (g.down - 1) * g.rows;
    return queue_.describe({operand, p_.dtype, true, shape}, &maps->short_operand);
  }

  // Transposes `count` matrices, each of `depth` rows that hold the gates of some directions.
  Status transpose(const void* from, void* to, int64_t count, int depth, int directions) const {
    using namespace streaming;
    const int m = directions * p_.gates() * p_.pitch;
    const int64_t squares = count * ceil_div(m, kTransposeSide) * ceil_div(depth, kTransposeSide);
    const char* word = size_of(p_.dtype) == 2 ? "uint16_t" : "uint32_t";
    const std::string name = instance("rnn::streaming::transpose_kernel", word);
    return queue_.launch({"rnn/device/off_chip/streaming_transpose.cuh", name},
                         {squares, kTransposeThreads}, from, to, depth, m);
  }

  const Args& args_;
  const CellSource& source_;
  const Problem& p_;
  void* scratch_;
  int64_t scratch_bytes_;
  Queue& queue_;
};

template <class Args>
Status launch(const Args& args, const CellSource& source, const Plan& plan, Scratch scratch,
              Queue& queue) {
  return std::visit(Launcher(args, source, scratch, queue), plan);
}

template <class Args>
Status launch(const StackArgs<Args>& args, const CellSource& source, const Plan& plan,
              Scratch scratch, Queue& queue) {
  const Problem& p = args.problem;
  if (const auto* in_turn = std::get_if<stepwise::Schedule>(&plan)) {
    for (int stage = 0; stage < p.stages; ++stage) {
      JAXGPU_TRY(stage % 2 ? Launcher(args.feeds[stage / 2], source, scratch, queue)(*in_turn)
                           : Launcher(args.layers[stage / 2], source, scratch, queue)(*in_turn));
    }
    return {};
  }

  // Every array that one stage hands to the next starts with all bits set, as relay.cuh explains.
  // The feeds' results are adjacent, so one fill covers them.
  const int feeds = p.stages / 2;
  const int64_t bytes = int64_t{p.groups} * p.steps * p.batch * p.pitch * size_of(p.dtype);
  JAXGPU_TRY(queue.fill(args.feeds[0].to, 0xff, feeds * sum_count(Args::kPass, p.gates()) * bytes));
  for (int i = 0; i < feeds; ++i) {
    JAXGPU_TRY(queue.fill(args.feeds[i].from, 0xff, operand_count(Args::kPass, p.gates()) * bytes));
  }
  const Launcher launcher(args, source, scratch, queue);
  if (const auto* own = std::get_if<tiny::Schedule>(&plan)) return launcher(*own);
  if (const auto* own = std::get_if<wide::Schedule>(&plan)) return launcher(*own);
  return launcher(std::get<Schedule>(plan));
}

}  // namespace

template <class Args>
Status run(const Args& args, const CellSource& source, const Plan& plan, Scratch scratch,
           Queue& queue) {
  return launch(args, source, plan, scratch, queue);
}

#define JAXGPU_RUN(Args) \
  template Status run(const Args&, const CellSource&, const Plan&, Scratch, Queue&)
JAXGPU_RUN(ForwardArgs);
JAXGPU_RUN(BackwardArgs);
JAXGPU_RUN(GeneratedArgs<Pass::kForward>);
JAXGPU_RUN(GeneratedArgs<Pass::kBackward>);
JAXGPU_RUN(StackArgs<ForwardArgs>);
JAXGPU_RUN(StackArgs<BackwardArgs>);
#undef JAXGPU_RUN

}  // namespace jaxgpu::rnn
