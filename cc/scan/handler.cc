#include "scan/handler.h"

#include <algorithm>
#include <limits>

#include "runtime/sources.h"
#include "scan/device/arguments.h"

namespace jaxgpu::scan {
namespace {

constexpr int kMost = std::numeric_limits<int>::max();

// What a generated kernel needs of the library and of the GPU. An exported program may meet
// others than it was made with, so it asks first, and holds a plain loop to run instead.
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

  std::string_view headers;  // The digest of those that the source was written for.
  bool ampere;
  int shared_bytes, cluster_blocks;
  int waiting_blocks;  // In a cooperative launch. Zero for any other.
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

// The call brings its kernel's source and its grid, which jaxgpu/_scan/kernel made.
class Loop {
 public:
  static constexpr const char* kName = "jaxgpu_scan_v1";

  explicit Loop(Call& call) : needs_(call), is_guarded_(call.flag("is_guarded")) {
    name_ = call.attribute<std::string_view>("name");
    source_ = call.attribute<std::string_view>("source");
    portable_ = call.attribute<bool>("portable");
    team_blocks_ = call.integer("team_blocks", 1, kMost);
    threads_ = call.integer("threads", 1, 1024);
    teams_ = call.integer("teams", 1, kMost);
    launch_teams_ = call.integer("launch_teams", 1, kMost);
    arguments_.steps = call.integer("steps", 1, kMaxSteps);

    post_bytes_ = call.workspace().capacity();
    arguments_.posts = call.workspace().take(post_bytes_);
    const std::vector<void*> buffers = call.remaining_buffers();
    call.require(buffers.size() <= kMaxBuffers, "a loop may have at most ", kMaxBuffers,
                 " buffers, got ", buffers.size());
    std::copy_n(buffers.begin(), std::min(buffers.size(), kMaxBuffers), arguments_.buffers);
  }

  // Teams that post to L2 wait for each other's blocks, so only as many start as fit at once.
  Status launch(Queue& queue) const {
    if (!needs_.are_met_by(queue.device())) {
      if (is_guarded_) return {};  // XLA also prepares and captures a branch that is never taken.
      return invalid_argument(
          "this loop was compiled for another GPU or another release of jaxgpu");
    }
    if (portable_) queue.make_portable();
    const Kernel kernel = {"scan/device/loop.cuh", concat("scan::", name_), std::string(source_)};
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
  bool is_guarded_;  // Whether the program asks `Fits` first.
  std::string_view name_, source_;
  bool portable_;
  int team_blocks_, threads_, teams_, launch_teams_;
  int64_t post_bytes_;
  Arguments arguments_ = {};
};

}  // namespace

std::vector<Target> targets() { return {Handlers<Fits>::target(), Handlers<Loop, true>::target()}; }

}  // namespace jaxgpu::scan
