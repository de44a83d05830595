// What planners need to know about a GPU, asked of the device at run time.
#pragma once

#include <array>
#include <tuple>

#include "common/device/instructions.h"

namespace jaxgpu {

inline constexpr int kMaxClusterBlocks = 16;

// The terms that one multiprocessor can multiply and add in a cycle, with float32 sums.
struct Rates {
  int fma;
  int mma;  // Of 16-bit operands, by mma.sync. TF32 has half of this.
};

struct Device {
  Device() = default;
  Device(int compute_capability, bool is_geforce);  // Sets what follows from those.

  int compute_capability = 0;  // 10 * major + minor. Kernels are compiled for it.
  Instructions instructions = {};
  Rates rates = {};

  int multiprocessors = 0;
  int shared_bytes = 0;  // The most that one block may ask for.
  // clusters[n]: how many clusters of n blocks run at once, if each block takes a whole
  // multiprocessor. All zero if there are no clusters.
  std::array<int, kMaxClusterBlocks + 1> clusters = {};
  bool can_cooperate = true;  // Whether a launch may have blocks that wait for each other.

  // Blocks or clusters of that size that run at once, if each block takes a whole multiprocessor.
  int at_once(int blocks) const { return blocks == 1 ? multiprocessors : clusters[blocks]; }

  // This GPU with no instruction that an A100 lacks.
  Device portable() const;

  // This GPU with another card's rates, and with no more of anything than that card has.
  Device pretending(const Device& card) const;

  auto key() const {
    return std::tuple(instructions.set, rates.fma, rates.mma, multiprocessors, shared_bytes,
                      clusters, can_cooperate);
  }
};

}  // namespace jaxgpu
