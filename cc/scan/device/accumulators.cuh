// The three ways in which a warp multiplies a fragment of weights by a granule of the operand.
//
// A granule is 16 values of k for each row, as [row][16]. A fragment is the weights of 16 columns
// for those values. Lane 4g + t has columns g and g + 8, and k = 4t to 4t + 3. That is not mma's
// own order of k, but a sum has no order, and so a lane reads its part of a row in one load.
//
// `finish` calls `write(exists, row, quad)` for pairs of rows, which count from the lane's
// `first_row`. A quad has both rows of column g, and then both of column g + 8.
#pragma once

#include "common/device/mma.cuh"
#include "common/device/pieces.cuh"
#include "scan/device/team.cuh"

namespace jaxgpu::scan {

inline constexpr int kGranule = 16;

template <class T>
struct Fragment {
  using Vector = Packed<T, 16 / sizeof(T)>;  // One operand of an mma.
  static constexpr int kVectors = sizeof(T) / 2;
  Vector vectors[kVectors];

  // The weight of column g + 8 * half, at the lane's own k from 0 to 3.
  __device__ float at(int half, int k) const {
    return kVectors == 2 ? vectors[k / 2 % kVectors][k % 2 * 2 + half]
                         : vectors[0][(k / 2 * 2 + half) * 2 + k % 2];
  }
};

// A lane's part of `kCount` rows, which are `kStride` apart.
template <class T, int kCount, int kStride>
struct Rows {
  Packed<T, 4> parts[kCount];

  // The byte offset, within a granule, of the lane's part of a row.
  __device__ static int offset(int row) {
    return (row * kGranule + 4 * lane_in_group()) * sizeof(T);
  }

  __device__ static Rows load(int first, bool exists) {
    Rows rows = {};
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      if (exists)
        rows.parts[n] = shared_at<Packed<T, 4>>(first + n * kStride * kGranule * int{sizeof(T)});
    }
    return rows;
  }
};

// The base of MmaSums and Tf32x3Sums. With fewer than eight rows, mma's other rows repeat them.
template <class T, int kRows>
struct OnTensorCores {
  static constexpr int kRowTiles = ceil_div(kRows, 8);
  using Operand = Rows<T, kRowTiles, 8>;

  __device__ static int operand_offset() { return Operand::offset(lane_group() % kRows); }
  __device__ static int first_row() { return 2 * lane_in_group(); }

  template <class Sum, class Write>
  __device__ static void for_each(Sum sum, Write write) {
#pragma unroll
    for (int n = 0; n < kRowTiles; ++n) {
      const auto quad = Packed<float, 4>::from([&](int i) { return sum(n, i); });
      write(kRows >= 8 || first_row() < kRows, 8 * n, quad);
    }
  }
};

// An mma waits for the previous one on the same sums, so a warp with few tiles keeps several
// independent chains of sums.
template <class T, int kRows, int kChains>
class MmaSums : public OnTensorCores<T, kRows> {
  using Base = OnTensorCores<T, kRows>;

 public:
  __device__ void add(const Fragment<T>& a, const typename Base::Operand& b, int round) {
#pragma unroll
    for (int n = 0; n < Base::kRowTiles; ++n) {
#pragma unroll
      for (int h = 0; h < a.kVectors; ++h) {
        const auto& words = b.parts[n].words;
        mma<T>(sums_[n][(round * a.kVectors + h) % kChains], a.vectors[h].words, words[2 * h],
               words[2 * h + 1]);
      }
    }
  }

  template <class Write>
  __device__ void finish(Write write) const {
    const auto sum = [&](int n, int i) {
      float total = sums_[n][0][i];
#pragma unroll
      for (int chain = 1; chain < kChains; ++chain) total += sums_[n][chain][i];
      return total;
    };
    Base::for_each(sum, write);
  }

 private:
  float sums_[Base::kRowTiles][kChains][4] = {};
};

// Tensor cores truncate as they add, so each granule's main product is added outside them.
template <class T, int kRows, int>
class Tf32x3Sums : public OnTensorCores<T, kRows> {
  using Base = OnTensorCores<T, kRows>;

 public:
  __device__ void add(const Fragment<T>& a, const typename Base::Operand& b, int) {
#pragma unroll
    for (int n = 0; n < Base::kRowTiles; ++n) {
      float product[4] = {}, cross[4] = {};
#pragma unroll
      for (int h = 0; h < 2; ++h) tf32x3_mma(product, cross, cross, a.vectors[h], b.parts[n], h);
#pragma unroll
      for (int i = 0; i < 4; ++i) main_[n][i] += product[i], cross_[n][i] += cross[i];
    }
  }

  template <class Write>
  __device__ void finish(Write write) const {
    Base::for_each([&](int n, int i) { return join_tf32x3_mma(main_[n][i], cross_[n][i]); }, write);
  }

 private:
  float main_[Base::kRowTiles][4] = {}, cross_[Base::kRowTiles][4] = {};
};

template <class T, int kRows, int>
class FmaSums {
 public:
  using Operand = Rows<T, kRows, 1>;

  __device__ static int operand_offset() { return Operand::offset(0); }
  __device__ static int first_row() { return 0; }

  __device__ void add(const Fragment<T>& a, const Operand& b, int) {
#pragma unroll
    for (int k = 0; k < 4; ++k) {
#pragma unroll
      for (int i = 0; i < 2 * kRows; ++i)
        sums_[i] = fmaf(a.at(i % 2, k), b.parts[i / 2][k], sums_[i]);
    }
  }

  template <class Write>
  __device__ void finish(Write write) const {
#pragma unroll
    for (int row = 0; row < kRows; row += 2) {
      const auto quad = Packed<float, 4>::from([&](int i) {
        float sum = sums_[2 * std::min(row + i % 2, kRows - 1) + i / 2];
        sum += __shfl_xor_sync(~0u, sum, 1);
        return sum + __shfl_xor_sync(~0u, sum, 2);
      });
      write(lane_in_group() == row / 2 % 4, row, quad);
    }
  }

 private:
  float sums_[2 * kRows] = {};
};

}  // namespace jaxgpu::scan
