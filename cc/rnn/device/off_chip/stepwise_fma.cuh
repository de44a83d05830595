// The stepwise kernel's product by FMA, for sm_75 and for "ieee". Each warp takes one panel and
// every few slabs of k, straight from global memory.
#pragma once

#include "common/device/activation.cuh"
#include "rnn/device/off_chip/stepwise.cuh"
#include "rnn/device/slab.cuh"

namespace jaxgpu::rnn::stepwise {

template <class Cell_, class T_, Pass kPass_>
struct FmaProduct {
  using Cell = Cell_;
  using T = T_;
  static constexpr Pass kPass = kPass_;
  static constexpr Geometry kGeometry =
      geometry({Arithmetic::kFma, kLeastRows}, kPass, Cell::kGates, kInstructions);
  static_assert(kGeometry.units == kPanelSize);

  template <int kTerms, class Await>
  __device__ static void compute(const Factors<T> (&terms)[kTerms], uint8_t* shared,
                                 Await await_operand) {
    await_operand();
    const int warp = threadIdx.x / kWarpSize;
    const int panel = warp % kGeometry.panels, split = warp / kGeometry.panels;
    if (split < kGeometry.splits) {
      Sums sums = {};
#pragma unroll
      for (const Factors<T>& f : terms) add(f, panel, split, sums);
      store(sums, reinterpret_cast<float*>(shared) + split * kLeastRows * kGeometry.sum_pitch() +
                      panel * kPanelSize);
    }
    __syncthreads();
  }

 private:
  using Sums = float[kLeastRows][4];

  __device__ static void add(const Factors<T>& f, int panel, int split, Sums& sums) {
    constexpr bool kForward = kPass == Pass::kForward;
    const int unit = 4 * lane_group();
    const T* weights =
        f.weights + (kForward ? panel * f.gate_pitch + unit : int64_t{unit} * f.weight_pitch);
    const int64_t k_stride = kForward ? f.weight_pitch : 1;

#pragma unroll 1
    for (int k = split * kSlabSize<T> + lane_in_group() * kChunkSize<T>; k < f.depth;
         k += kGeometry.splits * kSlabSize<T>) {
      const auto slab =
          Slab<T>::template load<kPass>(weights + k * k_stride, f.weight_pitch, unit < f.units);
#pragma unroll
      for (int row = 0; row < kLeastRows; ++row) {
        Chunk<T> values = {};
        if (row < f.rows) values = Chunk<T>::load(f.operand + row * f.operand_pitch + k);
#pragma unroll
        for (int i = 0; i < 4 * kChunkSize<T>; ++i) {
          sums[row][i % 4] = fmaf(slab.rows[i % 4][i / 4], values[i / 4], sums[row][i % 4]);
        }
      }
    }
  }

  __device__ static void store(const Sums& sums, float* to) {
#pragma unroll
    for (int row = 0; row < kLeastRows; ++row) {
      const auto total = Packed<float, 4>::from([&](int m) { return sum_in_group(sums[row][m]); });
      if (lane_in_group() == row % 4)
        total.store(to + row * kGeometry.sum_pitch() + 4 * lane_group());
    }
  }
};

}  // namespace jaxgpu::rnn::stepwise
