// What a call of a stock cell and one of a generated cell share: the attributes that limit the
// planner, the scratch, and the choice of a kernel.
#pragma once

#include <optional>

#include "common/call.h"
#include "rnn/planner.h"

namespace jaxgpu::rnn {

// Kernels keep single dimensions in 32 bits, with room to count a little past the end.
inline constexpr int64_t kMaxDimension = int64_t{1} << 30;

class Runner {
 public:
  Runner() = default;

  // The scratch is the rest of the call's workspace.
  Runner(Call& call, const Problem& problem, Pass pass);

  template <class Args>
  Status launch(const Args& args, const CellSource& source, Queue& queue) const {
    const Problem& problem = args.problem;
    if (problem.groups == 0 || problem.batch == 0 || problem.pitch == 0) return {};
    if (portable_) queue.make_portable();
    Device device = queue.device();
    if (schedule_) {
      const std::vector<Plan> plans = candidates(problem, Args::kPass, limits_, device);
      if (size_t(*schedule_) >= plans.size()) {
        return invalid_argument("this recurrence has no schedule ", *schedule_);
      }
      return run(args, source, plans[*schedule_], scratch_, queue);
    }

    const auto run_cheapest = [&] {
      return run(args, source, plan(problem, Args::kPass, limits_, device), scratch_, queue);
    };
    // CUDA may refuse a cooperative launch, since a context may have fewer multiprocessors than its
    // device. Whatever ran before the refusal wrote only what the second plan overwrites.
    if (const Status status = run_cheapest(); !queue.needs_fallback(status)) return status;
    device.can_cooperate = false;
    return run_cheapest();
  }

 private:
  bool portable_ = false;
  Limits limits_;
  std::optional<int> schedule_;
  Scratch scratch_ = {};
};

}  // namespace jaxgpu::rnn
