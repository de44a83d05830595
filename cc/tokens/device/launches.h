// What the host and the token kernels must agree on: the sizes of each kernel's blocks.
#pragma once

#include "tokens/device/problem.h"

namespace jaxgpu::tokens {

inline constexpr int kGatherThreads = 256;

// The loads that a thread of the gather kernel has in flight.
constexpr int most_loads(int chunk_bytes) { return chunk_bytes >= 8 ? 4 : 8; }

inline constexpr int kMostScanThreads = kWarpSize * kWarpSize;

inline constexpr int kLeastBlockThreads = 128;  // Smaller crews share a block.
inline constexpr int kMostCrewThreads = 512;

// The smallest crew that holds a row, or else the largest. Its size is a power of two.
struct CrewSize {
  int log2 = 0;

  CrewSize(int width, int thread_values) {
    while (threads() < kMostCrewThreads && threads() * thread_values < width) ++log2;
  }
  int threads() const { return 1 << log2; }
  int block_threads() const { return std::max(threads(), +kLeastBlockThreads); }
  int block_crews() const { return block_threads() >> log2; }
};

inline constexpr int kZeroTurns = 8;  // The rows that a crew clears in the backward pass.

// The sum of the parts has few columns and many parts. So its blocks are narrow, and their threads
// share out the parts too.
inline constexpr int kColumns = 16, kSumRows = 32, kSumThreads = kColumns * kSumRows;

}  // namespace jaxgpu::tokens
