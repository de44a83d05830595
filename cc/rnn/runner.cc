#include "rnn/runner.h"

#include <algorithm>

namespace jaxgpu::rnn {

Runner::Runner(Call& call, const Problem& problem, Pass pass) {
  const bool tensor_cores = call.attribute<bool>("tensor_cores"), tf32x3 = call.flag("split");
  call.require(!tf32x3 || problem.dtype == DType::kFloat32, "split needs w_hh to be F32");
  portable_ = call.attribute<bool>("portable");
  limits_ = {arithmetic(tensor_cores, tf32x3), call.flag("has_ring"), call.flag("may_stream")};
  schedule_ = call.forced_schedule();

  // Only one kernel runs, so the scratch is the largest that any of them needs.
  const int64_t for_wide = limits_.has_ring ? wide::ring_bytes(problem, pass) : 0;
  const int64_t for_others = limits_.may_stream ? streaming::ScratchBytes(problem, pass).total()
                                                : stepwise::scratch_bytes(problem, pass);
  const int64_t bytes = call.workspace().left();
  scratch_ = {call.workspace().take(std::max(for_wide, for_others)), bytes};
}

}  // namespace jaxgpu::rnn
