// One warp's piece of the recurrent weights: a panel of 32 values of m by 64 bytes of k.
//
// Lane 4g + q holds m = 4g ... 4g + 3 and the q-th 16-byte *chunk* of k. That is not the order that
// mma's documentation draws, but a sum does not care about the order of k as long as both operands
// agree. In this order, the operand is a plain 16-byte load (chunk q of batch row g), and the lane
// ends up with four adjacent sums for each of the rows 2q and 2q + 1.
#pragma once

#include "common/device/integer.h"
#include "common/device/memory.cuh"
#include "common/device/pieces.cuh"
#include "rnn/device/on_chip/resident_tiling.h"

namespace jaxgpu::rnn {

template <class T>
inline constexpr int kChunkSize = 16 / sizeof(T);
template <class T>
inline constexpr int kSlabSize = kSlabBytes / sizeof(T);
template <class T>
using Chunk = Packed<T, kChunkSize<T>>;

template <class T>
struct Slab {
  Chunk<T> rows[4];

  // `first` is this lane's first element, and `pitch` the distance between rows of w_hh. In memory,
  // k is contiguous for the backward pass, and m for the forward pass.
  template <Pass kPass>
  __device__ static Slab load(const T* first, int64_t pitch, bool inside) {
    Slab slab = {};
    if (!inside) return slab;
    if constexpr (kPass == Pass::kBackward) {
#pragma unroll
      for (int m = 0; m < 4; ++m) slab.rows[m] = Chunk<T>::load(first + m * pitch);
    } else {
      Packed<T, 4> columns[kChunkSize<T>];
#pragma unroll
      for (int k = 0; k < kChunkSize<T>; ++k) columns[k] = Packed<T, 4>::load(first + k * pitch);
#pragma unroll
      for (int m = 0; m < 4; ++m) {
#pragma unroll
        for (int w = 0; w < 4; ++w) {
          if constexpr (sizeof(T) == 4) {
            slab.rows[m].words[w] = columns[w].words[m];
          } else {
            slab.rows[m].words[w] =
                __byte_perm(columns[2 * w].words[m / 2], columns[2 * w + 1].words[m / 2],
                            m % 2 ? 0x7632 : 0x5410);
          }
        }
      }
    }
    return slab;
  }
};

// A slab as the A operands of four mma instructions: [pair of m][half of the chunk].
template <class T>
struct Fragments {
  Chunk<T> a[2][2];

  Fragments() = default;

  // Rounds the weights for mma, unless the product needs all their bits.
  __device__ Fragments(const Slab<T>& slab, bool is_exact) {
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      const auto row = [&](int m) { return is_exact ? slab.rows[m] : round_for_mma(slab.rows[m]); };
      const auto even = row(2 * pair), odd = row(2 * pair + 1);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        a[pair][half] = {{even.words[2 * half], odd.words[2 * half], even.words[2 * half + 1],
                          odd.words[2 * half + 1]}};
      }
    }
  }
};

// A panel times one tile of batch rows, on tensor cores. With kChains = 2 the halves of a chunk are
// summed apart, which hides more of an mma's latency for eight more registers.
template <int kChains>
class PanelSums {
 public:
  template <class T>
  __device__ void add(const Fragments<T>& weights, const Chunk<T>& operand) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int pair = 0; pair < 2; ++pair) {
        mma<T>(d_[pair][half % kChains], weights.a[pair][half].words, operand.words[2 * half],
               operand.words[2 * half + 1]);
      }
    }
  }

  // This lane's four sums for row 2q + odd.
  __device__ Packed<float, 4> row(int odd) const {
    return Packed<float, 4>::from([&](int m) {
      const auto& d = d_[m / 2];
      const int i = m % 2 * 2 + odd;
      return kChains == 1 ? d[0][i] : d[0][i] + d[kChains - 1][i];
    });
  }

 private:
  float d_[2][kChains][4] = {};
};

// PanelSums for three TF32 products. With kChains = 2 the two cross products are summed apart.
template <int kChains>
class Tf32x3PanelSums {
 public:
  __device__ void add(Fragments<float> weights, const Chunk<float>& operand) {
    // Otherwise the compiler would keep the weights' low pieces, and there are no registers for
    // them.
    compute_now(weights);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int half = i / 2, pair = i % 2;
      tf32x3_mma(main_[pair], cross_[pair][0], cross_[pair][kChains - 1], weights.a[pair][half],
                 operand, half);
    }
  }

  __device__ Packed<float, 4> row(int odd) const {
    return Packed<float, 4>::from([&](int m) {
      const auto& cross = cross_[m / 2];
      const int i = m % 2 * 2 + odd;
      return join_tf32x3_mma(main_[m / 2][i],
                             kChains == 1 ? cross[0][i] : cross[0][i] + cross[kChains - 1][i]);
    });
  }

 private:
  float main_[2][4] = {}, cross_[2][kChains][4] = {};
};

// Adds up a value over the four lanes of a group, each of which took its own chunks of k.
__device__ __forceinline__ float sum_in_group(float own) {
  const float pair = own + __shfl_xor_sync(~0u, own, 1);
  return pair + __shfl_xor_sync(~0u, pair, 2);
}

// PanelSums by FMA, for rows 0 and 1. Tensor cores take as long for those as for eight rows, and
// three TF32 products then take longer than this.
class FmaPanelSums {
 public:
  static_assert(kFmaRows == 2);
  struct Operand {
    Chunk<float> rows[kFmaRows];
  };

  __device__ void add(const Fragments<float>& weights, const Operand& operand) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int k = i / 4, m = i % 4;
      const float weight = weights.a[m / 2][k / 2][k % 2 * 2 + m % 2];
#pragma unroll
      for (int row = 0; row < kFmaRows; ++row) {
        sums_[row][m] = fmaf(weight, operand.rows[row][k], sums_[row][m]);
      }
    }
  }

  // The whole warp must call this.
  __device__ Packed<float, 4> row(int odd) const {
    return Packed<float, 4>::from([&](int m) { return sum_in_group(sums_[odd][m]); });
  }

 private:
  float sums_[kFmaRows][4] = {};
};

}  // namespace jaxgpu::rnn
