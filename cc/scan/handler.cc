#include "scan/handler.h"

#include <algorithm>
#include <limits>
#include <variant>

#include "rnn/runner.h"
#include "runtime/sources.h"
#include "scan/device/arguments.h"

namespace jaxgpu::scan {
namespace {

constexpr int kMost = std::numeric_limits<int>::max();

// What a generated kernel needs of the library and of the GPU. An exported program may run with
// another release or GPU than it was made for, so it asks first, and holds a plain loop to run
// instead.
class Needs {
 public:
  explicit Needs(Call& call)
      : headers(call.attribute<std::string_view>("headers")),
        ampere(call.attribute<bool>("needs_ampere")),
        shared_bytes(call.integer("shared_bytes", 0, kMost)),
        cluster_blocks(call.integer("cluster_blocks", 0, kMaxClusterBlocks)),
        waiting_blocks(call.integer("waiting_blocks", 0, kMost)) {}

  bool are_met_by(const Device& device) const {
    return headers == sources().digest && shared_bytes <= device.shared_bytes &&
           (!ampere || device.instructions.set >= Instructions::kAmpere) &&
           (!cluster_blocks || device.clusters[cluster_blocks] > 0) &&
           (!waiting_blocks || (device.can_cooperate && waiting_blocks <= device.multiprocessors));
  }

  std::string_view headers;  // The digest of the headers that the source was written for.
  bool ampere;
  int shared_bytes, cluster_blocks;
  int waiting_blocks;  // Blocks in a cooperative launch. Zero for any other launch.
};

class Fits {
 public:
  static constexpr const char* kName = "jaxgpu_scan_fits_v1";

  explicit Fits(Call& call) : needs_(call), answer_(call.result("fits", ffi::PRED, {})) {}

  Status launch(Queue& queue) const {
    return queue.fill(answer_, needs_.are_met_by(queue.device()), 1);
  }

 private:
  Needs needs_;
  void* answer_;
};

// Copies the addresses of the buffers that generated source knows by their order.
template <size_t kMostBuffers>
void take_buffers(Call& call, void* (&to)[kMostBuffers]) {
  const std::vector<void*> buffers = call.remaining_buffers();
  call.require(buffers.size() <= kMostBuffers, "a loop may have at most ", kMostBuffers,
               " buffers, got ", buffers.size());
  std::copy_n(buffers.begin(), std::min(buffers.size(), kMostBuffers), to);
}

// Launches generated source that is a whole kernel. The call's attributes give its grid.
class OwnKernel {
 public:
  OwnKernel(Call& call, const Needs& needs, int steps) : needs_(needs) {
    portable_ = call.attribute<bool>("portable");
    team_blocks_ = call.integer("team_blocks", 1, kMost);
    threads_ = call.integer("threads", 1, 1024);
    teams_ = call.integer("teams", 1, kMost);
    launch_teams_ = call.integer("launch_teams", 1, kMost);
    post_bytes_ = call.workspace().left();
    arguments_.steps = steps;
    arguments_.posts = call.workspace().take(post_bytes_);
    take_buffers(call, arguments_.buffers);
  }

  // Blocks that trade through L2 wait for each other, so a launch has only as many teams as fit.
  Status launch(std::string_view name, std::string_view source, Queue& queue) const {
    if (portable_) queue.make_portable();
    const Kernel kernel = {"scan/device/loop.cuh", concat("scan::", name), std::string(source)};
    Arguments arguments = arguments_;
    for (int64_t first = 0; first < teams_; first += launch_teams_) {
      const int64_t teams = std::min<int64_t>(launch_teams_, teams_ - first);
      const bool waits = needs_.waiting_blocks > 0;
      if (waits) JAXGPU_TRY(queue.fill(arguments.posts, 0, post_bytes_));
      arguments.first_team = static_cast<int>(first);
      const Grid grid = {teams * team_blocks_, threads_, needs_.shared_bytes, needs_.cluster_blocks,
                         waits};
      JAXGPU_TRY(queue.launch(kernel, grid, arguments));
    }
    return {};
  }

 private:
  Needs needs_;
  bool portable_;
  int team_blocks_, threads_, teams_, launch_teams_;
  int64_t post_bytes_;
  Arguments arguments_ = {};
};

// Launches generated source that is a cell, with the stock cells' kernels and planner.
template <rnn::Pass kPass>
class Strand {
 public:
  Strand(Call& call, int steps) {
    const Shape weights = call.shape("w_hh", 5, rnn::kMaxDimension);
    rnn::Problem& p = args_.problem;
    p.cell = rnn::CellKind::kGenerated;
    p.dtype = call.float_type("w_hh");
    p.groups = weights[0];
    p.directions = 1;
    p.steps = steps;
    p.batch = call.integer("rows", 1, rnn::kMaxDimension);
    p.hidden = p.pitch = weights[2];
    p.time_major = true;
    p.generated = {call.integer("gates", 1, rnn::kMostGates),
                   call.integer("carried", 0, kMostWords), call.integer("registers", 0, kMostWords),
                   call.integer("instructions", 0, kMost), call.integer("bytes", 0, kMost)};
    call.require(p.layers() * p.batch <= rnn::kMaxDimension,
                 "too many rows: ", p.layers() * p.batch);
    call.require(p.pitch % rnn::kUnitAlignment == 0, "w_hh must hold a multiple of ",
                 rnn::kUnitAlignment, " units, got ", p.pitch);

    args_.w_hh =
        call.operand("w_hh", xla_type(p.dtype), {p.groups, 1, p.pitch, p.gates(), p.pitch});
    const int64_t words = p.layers() * p.batch * p.pitch * p.generated.carried;
    args_.carried = static_cast<uint32_t*>(call.workspace().take(words * sizeof(uint32_t)));
    runner_ = rnn::Runner(call, p, kPass);
    take_buffers(call, args_.buffers);
  }

  Status launch(std::string_view name, std::string_view source, Queue& queue) const {
    return runner_.launch(args_, {concat("jaxgpu::scan::", name), source}, queue);
  }

 private:
  static constexpr int kMostWords = 1024;

  rnn::GeneratedArgs<kPass> args_ = {};
  rnn::Runner runner_;
};

// The custom call that runs a loop. Its attributes hold source that jaxgpu/_scan/kernel wrote.
class Loop {
 public:
  static constexpr const char* kName = "jaxgpu_scan_v1";

  explicit Loop(Call& call)
      : needs_(call),
        is_guarded_(call.flag("is_guarded")),
        name_(call.attribute<std::string_view>("name")),
        source_(call.attribute<std::string_view>("source")),
        form_(form_of(call, needs_)) {}

  Status launch(Queue& queue) const {
    if (!needs_.are_met_by(queue.device())) {
      if (is_guarded_) return {};  // XLA also prepares and captures a branch that is never taken.
      return invalid_argument(
          "this loop was compiled for another GPU or another release of jaxgpu");
    }
    return std::visit([&](const auto& form) { return form.launch(name_, source_, queue); }, form_);
  }

 private:
  using Form = std::variant<OwnKernel, Strand<rnn::Pass::kForward>, Strand<rnn::Pass::kBackward>>;

  static Form form_of(Call& call, const Needs& needs) {
    const int steps = call.integer("steps", 1, kMaxSteps);
    if (!call.has_attribute("gates")) return OwnKernel(call, needs, steps);
    if (call.attribute<bool>("backward")) return Strand<rnn::Pass::kBackward>(call, steps);
    return Strand<rnn::Pass::kForward>(call, steps);
  }

  Needs needs_;
  bool is_guarded_;  // Whether the program asks `Fits` first.
  std::string_view name_, source_;
  Form form_;
};

}  // namespace

std::vector<Target> targets() { return {Handlers<Fits>::target(), Handlers<Loop, true>::target()}; }

}  // namespace jaxgpu::scan
