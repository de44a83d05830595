// A block's part of some products that share an operand.
//
// Warps divide the columns into groups of tiles, and k into parts. In a round, a warp multiplies
// one granule by a fragment for each of its tiles. The first rounds' weights stay in registers,
// the next ones' in shared memory, and the rest are read again in every step. A warp with more
// tiles than it can keep sums for takes several passes.
//
// A `Shape` has these constants, from jaxgpu/_scan/kernel/products.py and plan.py:
//
//   kGroups, kParts                of warps, over the columns and over k
//   kTiles, kRounds, kPasses       a warp's tiles and rounds in one pass, and its passes
//   kHeldRounds, kSharedRounds     those in registers, and in shared memory from kStore on
//   kGranules                      of k, for one tile
//   kColumns, kRun, kPitch         all columns, those for one block, and a row of gathered sums
//   kHeads, kHeadColumns           the heads in the block's operand, and the columns of each
//   kReach, kShare                 the blocks that have this operand, and each one's columns
#pragma once

#include "scan/device/accumulators.cuh"
#include "scan/device/parcel.cuh"

namespace jaxgpu::scan {

// Where unit `k` of this thread's row is in an operand.
template <class Team, class T>
__device__ __forceinline__ int operand_offset(uint32_t k) {
  return ((k / kGranule * Team::kRows + Team::row()) * kGranule + k % kGranule) * sizeof(T);
}

// `kRound` rounds the value to TF32, as plain TF32 products need.
template <class T, bool kRound>
__device__ __forceinline__ void write_operand(bool exists, int place, float value) {
  if constexpr (kRound) value = __uint_as_float(round_tf32_bits(__float_as_uint(value)));
  if (exists) shared_at<T>(place) = T(value);
}

// Scattered sums are laid out as [pair of rows][tile][g][half][row], so that each lane sends one
// whole quad.
template <int kColumns>
__device__ __forceinline__ int quad_offset(uint32_t row, uint32_t column) {
  const int in_tile = column % 8 * 4 + column / 8 % 2 * 2 + row % 2;
  return 4 * (row / 2 * 2 * kColumns + column / kGranule * 2 * kGranule + in_tile);
}

// Adds partial sums as a tree.
template <int kParts, int kPartBytes>
__device__ __forceinline__ float read_sums(int place) {
  if constexpr (kParts == 1) {
    return shared_at<float>(place);
  } else {
    constexpr int kHalf = kParts / 2;
    return read_sums<kHalf, kPartBytes>(place) +
           read_sums<kParts - kHalf, kPartBytes>(place + kHalf * kPartBytes);
  }
}

// One thread multiplies one column, for heads too ragged for tiles. The column's weights are
// `kWidth` apart.
template <class Team, int kDepth, int kWidth>
__device__ __forceinline__ float multiply_alone(int operand, uint32_t first, const float* weights) {
  float sum = 0;
#pragma unroll 8
  for (uint32_t i = 0; i < kDepth; ++i) {
    const float value = shared_at<float>(operand + operand_offset<Team, float>(first + i));
    sum = fmaf(load_constant(weights + int64_t{kWidth} * i), value, sum);
  }
  return sum;
}

template <class Team, class Shape, bool kPin>
class Multiplier : Shape {
  using T = typename Shape::T;
  using Sums = typename Shape::Sums;
  using Vector = typename Fragment<T>::Vector;
  using Scattered = typename Shape::Scattered;  // The parcel of its sums, or void.
  using Shape::kGranules, Shape::kGroups, Shape::kParts, Shape::kPasses, Shape::kRounds;
  using Shape::kHeldRounds, Shape::kSharedRounds, Shape::kTiles;

  static constexpr bool kScatters = !std::is_same_v<Scattered, void>;
  static constexpr int kThreads = kGroups * kParts * kWarpSize;
  static constexpr int kRoundVectors = kTiles * Fragment<T>::kVectors;
  static constexpr int kGranuleBytes = Team::kRows * kGranule * sizeof(T);
  static_assert(kThreads <= Team::kThreads && (kPasses == 1 || kHeldRounds == 0));

  struct Round {
    Fragment<T> tiles[kTiles];

    template <class Read>
    __device__ static Round from(Read read) {
      Round round;
#pragma unroll
      for (int i = 0; i < kRoundVectors; ++i) {
        round.tiles[i / Fragment<T>::kVectors].vectors[i % Fragment<T>::kVectors] = read(i);
      }
      return round;
    }
  };

 public:
  // The weights are [group][rank][pass][round][vector][thread].
  __device__ Multiplier(const void* weights, int64_t group)
      : weights_(static_cast<const Vector*>(weights) + threadIdx.x +
                 (group * Team::kBlocks + Team::rank()) * kPasses * kRounds * kRoundVectors *
                     kThreads),
        operand_(
            pinned<kPin>(Sums::operand_offset() + (part() + head_start(0, 0)) * kGranuleBytes)),
        sums_(pinned<kPin>(place_of(0, 0))),
        receiver_(pinned<(kPin && kScatters)>(first_column(0, 0) / Shape::kRun)) {
    if (!works()) return;
#pragma unroll
    for (int i = 0; i < kHeldRounds; ++i) held_[i] = fetch(0, i);
    for (int pass = 0; pass < kPasses; ++pass) {
#pragma unroll 8
      for (int i = 0; i < kSharedRounds * kRoundVectors; ++i) {
        kept(pass, i) = fetch_vector((pass * kRounds + kHeldRounds) * kRoundVectors + i);
      }
    }
  }

  // Leaves the sums in shared memory, as [part][row][kPitch].
  __device__ void gather(int operand, int sums) const {
    run(operand, [&](int pass, int tile, bool exists, int row, const Packed<float, 4>& quad) {
      const int start = sums + sums_ + 4 * (row * Shape::kPitch + distance(pass, tile));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (exists && i % 2 < Team::kRows) {
          shared_at<float>(start + 4 * (i % 2 * Shape::kPitch + i / 2 * 8)) = quad[i];
        }
      }
    });
  }

  // Sends each run of `kRun` columns to the block that needs it.
  template <class Link>
  __device__ void scatter(int operand, const Link& link, int exchange, int step) const {
    run(operand, [&](int pass, int tile, bool exists, int row, const Packed<float, 4>& quad) {
      const bool is_even = distance(pass, tile) % Shape::kRun == 0;
      const int receiver = is_even ? receiver_ + distance(pass, tile) / Shape::kRun
                                   : first_column(pass, tile) / Shape::kRun;
      const int place = (is_even ? sums_ : place_of(pass, tile)) + quad_offset<Shape::kRun>(row, 0);
      link.template scatter<Scattered>(exchange, step, exists, receiver, place, quad);
    });
  }

 private:
  __device__ static bool works() { return kThreads == Team::kThreads || threadIdx.x < kThreads; }
  __device__ static int part() { return kParts == 1 ? 0 : threadIdx.x / kWarpSize / kGroups; }
  __device__ static uint32_t first_column(int pass, int tile) {
    return threadIdx.x / kWarpSize % kGroups * kGranule + distance(pass, tile);
  }
  // The columns from the warp's first tile to this one.
  __device__ static int distance(int pass, int tile) {
    return (pass * kTiles + tile) * kGroups * kGranule;
  }

  // The byte offset of this lane's first sum for a tile.
  __device__ static int place_of(int pass, int tile) {
    const uint32_t column = first_column(pass, tile) + lane_group();
    if constexpr (kScatters) {
      return Scattered::own(0) + quad_offset<Shape::kRun>(Sums::first_row(), column % Shape::kRun);
    } else {
      return 4 * ((part() * Team::kRows + Sums::first_row()) * Shape::kPitch + column);
    }
  }

  __device__ Vector fetch_vector(int64_t i) const {
    return bit_cast<Vector>(__ldg(reinterpret_cast<const uint4*>(weights_ + i * kThreads)));
  }
  __device__ Round fetch(int pass, int round) const {
    return Round::from(
        [&](int i) { return fetch_vector((pass * kRounds + round) * kRoundVectors + i); });
  }
  __device__ static Vector& kept(int pass, int i) {
    const int vector = (pass * kSharedRounds * kRoundVectors + i) * kThreads + threadIdx.x;
    return shared_at<Vector>(Shape::kStore + 16 * vector);
  }

  // Where a tile's head starts in the operand, in granules.
  __device__ static int head_start(int pass, int tile) {
    if constexpr (Shape::kHeads == 1) {
      return 0;
    } else {
      const int column =
          Team::rank() % Shape::kReach * Shape::kShare + first_column(pass, tile) % Shape::kShare;
      return std::min(column / Shape::kHeadColumns, Shape::kHeads - 1) * kGranules;
    }
  }

  template <class Write>
  __device__ void run(int operand, Write write) const {
    if (!works()) return;
#pragma unroll 1
    for (int pass = 0; pass < kPasses; ++pass) run_pass(pass, operand, write);
  }

  template <class Write>
  __device__ void run_pass(int pass, int operand, Write write) const {
    Sums sums[kTiles];
    // `turn` is a compile-time constant, and picks the chain of sums.
    const auto multiply = [&](const Round& weights, int round, int turn) {
      const bool exists = kGranules % kParts == 0 || round * kParts + part() < kGranules;
      typename Sums::Operand b;
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        if (tile == 0 || Shape::kHeads > 1) {
          const int granule = head_start(pass, tile) - head_start(0, 0) + round * kParts;
          b = Sums::Operand::load(operand + operand_ + granule * kGranuleBytes, exists);
        }
        sums[tile].add(weights.tiles[tile], b, turn);
      }
    };
    const auto from_shared = [&](int round) {
      return Round::from(
          [&](int i) { return kept(pass, (round - kHeldRounds) * kRoundVectors + i); });
    };

#pragma unroll
    for (int i = 0; i < kHeldRounds; ++i) multiply(held_[i], i, i);
    in_batches<kHeldRounds, kHeldRounds + kSharedRounds>(from_shared, multiply);
    in_batches<kHeldRounds + kSharedRounds, kRounds>([&](int i) { return fetch(pass, i); },
                                                     multiply);

#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const uint32_t first = first_column(pass, tile);
      if (kPasses * kTiles * kGroups * kGranule > Shape::kColumns && first >= Shape::kColumns)
        break;
      sums[tile].finish(
          [&](bool exists, int row, auto quad) { write(pass, tile, exists, row, quad); });
    }
  }

  // Loads about eight vectors before it uses the first.
  template <int kFirst, int kEnd, class Load, class Multiply>
  __device__ static void in_batches(Load load, Multiply multiply) {
    constexpr int kBatch = std::max(8 / kRoundVectors, 1);
    constexpr int kWholeEnd = kEnd - (kEnd - kFirst) % kBatch;
    const auto batch = [&](int first, int count) {
      Round rounds[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (i < count) rounds[i] = load(first + i);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (i < count) multiply(rounds[i], first + i, i);
      }
    };
#pragma unroll 2
    for (int first = kFirst; first < kWholeEnd; first += kBatch) batch(first, kBatch);
    batch(kWholeEnd, kEnd - kWholeEnd);
  }

  const Vector* weights_;
  int operand_, sums_, receiver_;  // For this lane's first tile.
  Round held_[std::max(kHeldRounds, 1)];
};

}  // namespace jaxgpu::scan
