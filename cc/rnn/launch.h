// Launches the recurrence's kernels.
#pragma once

#include <variant>

#include "rnn/device/off_chip/streaming_tiling.h"
#include "rnn/device/on_chip/wide_tiling.h"
#include "runtime/queue.h"

namespace jaxgpu::rnn {

namespace tiny {

inline constexpr int kMostPitch = kWarpSize;
inline constexpr int kBlocksAtOnce = 8;  // Blocks per multiprocessor, even at the most registers.

struct Schedule {
  bool exact;  // For float32: whether the activations keep float32's accuracy.
};

}  // namespace tiny

// A kernel, and how it divides the work.
using Plan =
    std::variant<tiny::Schedule, Schedule, wide::Schedule, streaming::Schedule, stepwise::Schedule>;

// Scratch memory, at least as large as the tiling header of the plan's kernel asks for.
struct Scratch {
  void* data;
  int64_t bytes;
};

// A generated cell's type, and the source that defines it. Both are empty for a stock cell.
struct CellSource {
  std::string type;
  std::string_view definition;
};

// The problem needs at least one row and one unit, and the plan comes from the planner.
template <class Args>
Status run(const Args&, const CellSource&, const Plan&, Scratch, Queue&);

}  // namespace jaxgpu::rnn
