// A wide block's part of w_hh, and its product with a slab of the operand.
//
// Weights are held in 16 bits, so that the chip has room for them. Scaled weights have one scale
// for each m.
#pragma once

#include "common/device/shared.cuh"
#include "rnn/device/on_chip/wide_ring.cuh"

namespace jaxgpu::rnn::wide {

// Lane 4g + q has m = 2g and 2g + 1 of a panel, and k = 8q ... 8q + 7 of a slab.
template <class T>
struct Piece {
  Chunk<Narrow<T>> halves[2];  // Each is mma's A, for four of the lane's values of k.

  // Builds a piece from value(m, k), where m and k count from the lane's first.
  template <class Value>
  __device__ static Piece from(Value value) {
    const auto half = [&](int h) {
      return Chunk<Narrow<T>>::from(
          [&](int i) { return value(i / 2 % 2, 4 * h + i / 4 * 2 + i % 2); });
    };
    return {{half(0), half(1)}};
  }

  // Adds to each tile's sums. The halves go to different chains, if there are two.
  template <int kTiles, int kChains>
  __device__ void multiply(const Parcel<T, kTiles>& operand,
                           float (&sums)[kTiles][kChains][4]) const {
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const int half = i / kTiles, tile = i % kTiles;
      const uint32_t* b = operand.values[tile].words + 2 * half;
      mma<Narrow<T>>(sums[tile][half % kChains], halves[half].words, b[0], b[1]);
    }
  }
};

// A lane's values of one panel and slab, as w_hh has them. Past its edges they are zero.
template <class T, int kGates, Pass kPass>
class StoredPiece {
 public:
  __device__ StoredPiece(const T* w_hh, int pitch, int rank, int panel, int slab) {
    const int own = rank * kUnits + 2 * lane_group(), k = slab * kSlabDepth + 8 * lane_in_group();
    if constexpr (kPass == Pass::kForward) {
      const T* first = w_hh + ((k * kGates + panel) * pitch + own);
#pragma unroll
      for (int i = 0; i < 8; ++i)
        load_if(own < pitch && k < pitch, runs_[i], first + i * kGates * pitch);
    } else {  // k runs through all the gates of one block's units, then the next block's.
      const int gate = k / kUnits % kGates, unit = k / (kUnits * kGates) * kUnits + k % kUnits;
      const T* first = w_hh + ((own * kGates + gate) * pitch + unit);
#pragma unroll
      for (int i = 0; i < 2; ++i)
        load_if(own < pitch && unit < pitch, runs_[i], first + i * kGates * pitch);
    }
  }

  __device__ float operator()(int m, int k) const {
    return kPass == Pass::kForward ? runs_[k % kRuns][m] : runs_[m][k % (16 / kRuns)];
  }

 private:
  static constexpr int kRuns = kPass == Pass::kForward ? 8 : 2;
  Packed<T, 16 / kRuns> runs_[kRuns] = {};
};

// A block's weights. All the multiplier warps must load them together.
template <class L>
class Weights {
  using T = typename L::T;
  using Stored = StoredPiece<T, L::Cell::kGates, L::kPass>;
  static constexpr int kPanels = L::kBudget.panels, kHeld = L::kBudget.held_slabs;
  static constexpr int kThreads = kMultiplierWarps * kWarpSize;

 public:
  __device__ Weights(const Geometry& geometry, uint32_t* largest, void* area)
      : g_(geometry),
        largest_(largest),
        area_(static_cast<Chunk<Narrow<T>>*>(area) + threadIdx.x % kWarpSize) {}

  // Warp `split` of a set uses the slabs split, split + splits, ... and keeps the first kHeld of
  // them in registers.
  __device__ void load(const T* w_hh, int pitch, int rank, int split) {
    const int warp = threadIdx.x / kWarpSize;
    if constexpr (kIsScaled<T>) survey(w_hh, pitch, rank);
    const auto convert = [&](int panel, int slab) {
      const Stored stored(w_hh, pitch, rank, panel, slab);
      const float factors[2] = {inverse_root(panel, 0), inverse_root(panel, 1)};
      return Piece<T>::from([&](int m, int k) { return stored(m, k) * factors[m] * factors[m]; });
    };
#pragma unroll(L::kPass == Pass::kForward ? 1 : 4)
    for (int slab = kHeld * g_.splits + warp; slab < g_.slabs; slab += kMultiplierWarps) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const Piece<T> piece = convert(panel, slab);
        stored(slab, panel, 0) = piece.halves[0];
        stored(slab, panel, 1) = piece.halves[1];
      }
    }
#pragma unroll
    for (int i = 0; i < kHeld * kPanels; ++i) {
      held_[i / kPanels][i % kPanels] = convert(i % kPanels, split + i / kPanels * g_.splits);
    }
    meet<1>(kThreads);
  }

  __device__ const Piece<T>& held(int i, int panel) const { return held_[i][panel]; }
  __device__ Piece<T> fetch(int slab, int panel) const {
    return {{stored(slab, panel, 0), stored(slab, panel, 1)}};
  }

  // The square root of the factor that the lane's m-th row of a panel was divided by.
  __device__ float root(int panel, int m) const {
    return roots()[panel * kUnits + 2 * lane_group() + m];
  }

 private:
  __device__ auto& stored(int slab, int panel, int half) const {
    return area_[(((slab - kHeld * g_.splits) * kPanels + panel) * 2 + half) * kWarpSize];
  }

  __device__ float* roots() const { return reinterpret_cast<float*>(largest_ + kPanels * kUnits); }
  __device__ uint32_t& largest(int panel, int m) const {
    return largest_[panel * kUnits + 2 * lane_group() + m];
  }
  __device__ LineScale scale(int panel, int m) const { return scale_for(largest(panel, m)); }
  __device__ float inverse_root(int panel, int m) const {
    return kIsScaled<T> ? scale(panel, m).inverse_root() : 1.f;
  }

  // Finds the bits of the largest magnitude in each row, and the root of its scale.
  __device__ void survey(const T* w_hh, int pitch, int rank) const {
    if (threadIdx.x < kPanels * kUnits) largest_[threadIdx.x] = 0;
    meet<1>(kThreads);
    uint32_t found[kPanels][2] = {};
#pragma unroll(L::kPass == Pass::kForward ? 1 : 4)
    for (int slab = threadIdx.x / kWarpSize; slab < g_.slabs; slab += kMultiplierWarps) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const Stored stored(w_hh, pitch, rank, panel, slab);
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          uint32_t& most = found[panel][i % 2];
          most = max(most, magnitude_bits(stored(i % 2, i / 2)));
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * kPanels; ++i) atomicMax(&largest(i / 2, i % 2), found[i / 2][i % 2]);
    meet<1>(kThreads);
    if (threadIdx.x < kPanels * kUnits)
      roots()[threadIdx.x] = scale_for(largest_[threadIdx.x]).root();
  }

  const Geometry& g_;
  uint32_t* largest_;
  Chunk<Narrow<T>>* area_;
  Piece<T> held_[kHeld][kPanels];
};

}  // namespace jaxgpu::rnn::wide
