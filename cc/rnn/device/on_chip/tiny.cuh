// The tiny kernel, for up to 32 units on any GPU: a warp runs one row's whole time loop.
//
// Each lane owns a unit, and keeps its weights in registers as float32. With no other warp to hand
// anything to, a step is a broadcast through shared memory, a few FMAs and the cell.
#pragma once

#include "common/device/activation.cuh"
#include "rnn/device/on_chip/stack.cuh"

namespace jaxgpu::rnn::tiny {

// The pitch is compiled in, since a branch would keep the compiler from filling the cell's idle
// cycles with the step's other work.
template <class Cell_, class T_, Pass kPass_, int kPitch_>
struct Layout {
  using Cell = Cell_;
  using T = T_;
  static constexpr Pass kPass = kPass_;
  static constexpr int kPitch = kPitch_, kThreadUnits = 1;
  // A forward step is shorter than a load from L2.
  static constexpr int kStepsAhead = kPass == Pass::kForward ? 4 : 1;
};

// The cell loop's port, and the product behind it.
template <class L>
class Port {
  using T = typename L::T;
  static constexpr bool kForward = L::kPass == Pass::kForward;
  static constexpr int kGates = L::Cell::kGates, kSent = operand_count(L::kPass, kGates);
  static constexpr int kPitch = L::kPitch;

 public:
  // Two stages, so that one barrier a step is enough.
  struct alignas(16) Stages {
    float values[2][kSent][kWarpSize];
  };

  __device__ Port(const T* w_hh, Stages& stages) : stages_(stages) {
#pragma unroll
    for (int i = 0; i < kGates * kPitch; ++i) {
      const int gate = i / kPitch, other = i % kPitch;
      const int row = kForward ? other : lane(), column = kForward ? lane() : other;
      Packed<T, 1> weight = {};
      load_if(lane() < kPitch, weight, w_hh + (row * kGates + gate) * kPitch + column);
      weights_[gate][other] = weight[0];
    }
  }

  __device__ void send_operand(int round, int gate, const Packed<T, 1>& value) {
    stages_.values[round & 1][gate][lane()] = value[0];
  }

  // Starts to read the first gate's values at once, so that the loop's other work hides the
  // latency.
  __device__ void operand_sent(int round) {
    __syncwarp();
#pragma unroll
    for (int first = 0; first < kPitch; first += 4) early_[first / 4] = read(round, 0, first);
  }

  __device__ void await_sums(int round) {
    float chains[kGates][kChains] = {};
#pragma unroll
    for (int first = 0; first < kPitch; first += 4) {
#pragma unroll
      for (int gate = 0; gate < kGates; ++gate) {
        const auto four = gate % kSent == 0 ? early_[first / 4] : read(round, gate, first);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          float& sum = chains[gate][i % kChains];
          sum = fmaf(weights_[gate][first + i], four[i], sum);
        }
      }
    }
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate) sums_[gate] = total<kChains>(chains[gate]);
  }

  // Going back, the gates add up to one sum.
  __device__ Packed<float, 1> read_sums(int, int gate) const {
    return Packed<float, 1>::from([&](int) { return total<kSent>(sums_ + gate); });
  }

 private:
  // Four chains in all hide an FMA's latency. With two for each gate, one gate can also end early,
  // and its activation overlaps the other gates' FMAs.
  static constexpr int kChains = std::max<int>(ceil_div(4, kGates), kForward ? 2 : 1);

  __device__ static int lane() { return threadIdx.x % kWarpSize; }

  __device__ Packed<float, 4> read(int round, int gate, int first) const {
    return Packed<float, 4>::load(&stages_.values[round & 1][gate][first]);
  }

  template <int N>
  __device__ static float total(const float* terms) {
    if constexpr (N == 1)
      return terms[0];
    else
      return total<N / 2>(terms) + total<N - N / 2>(terms + N / 2);
  }

  Stages& stages_;
  Packed<float, 4> early_[kPitch / 4];
  float weights_[kGates][kPitch], sums_[kGates];
};

// A block is one warp, so that rows spread over the multiprocessors.
template <class L, class Args>
__global__ void __launch_bounds__(kWarpSize, 1) tiny_kernel(const __grid_constant__ Args args) {
  __shared__ typename Port<L>::Stages stages;
  const Problem& problem = args.problem;
  const Place place = {static_cast<int>(blockIdx.x / problem.batch), blockIdx.x % problem.batch,
                       static_cast<int>(threadIdx.x)};
  Port<L> port(weights_of<L>(args, place.layer), stages);
  run_cells<L>(args, place, span_of(args, place, 1), port);
}

}  // namespace jaxgpu::rnn::tiny
