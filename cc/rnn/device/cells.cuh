// One unit's arithmetic for one step, in float32. Every kernel takes a cell as a type parameter.
//
// A step's derivative comes in two parts. `linearize` needs only what the forward pass saved, so it
// can run while the gradient is still on its way; `pull_back` is the few products that remain.
#pragma once

#include "common/device/packed.cuh"
#include "rnn/device/problem.h"

namespace jaxgpu::rnn {

struct State {
  float h = 0, c = 0;
};

// What is compiled in beside the kind of cell. A step is so short that testing at run time for what
// a call lacks would be a large part of it.
template <class Math_, bool kMayReset_, bool kMayClip_, bool kMaySave_, bool kIsFolded_>
struct Options {
  using Math = Math_;
  static constexpr bool kMayReset = kMayReset_, kMayClip = kMayClip_, kMaySave = kMaySave_;
  static constexpr bool kIsFolded = kIsFolded_;  // The sums hold the input projection too.
};

template <CellKind kCell, class Options>
struct CellTraits : Options {
  static constexpr CellKind kKind = kCell;
  static constexpr int kGates = gate_count(kCell);
  static constexpr int kSlots = slot_count(kCell);
  static constexpr bool kHasC = kCell == CellKind::kLstm;

  // Gate g of x @ w_ih is added to slot g. This returns the slot for a gate of h @ w_hh.
  __device__ static constexpr int recurrent_slot(int gate) {
    return gate == kGates - 1 ? kSlots - 1 : gate;
  }
};

// Slots: i, f, g, o.
template <class Options>
struct Lstm : CellTraits<CellKind::kLstm, Options> {
  using Math = typename Options::Math;

  struct Jacobian {
    float c_to_h, o_to_h, i_to_c, f_to_c, g_to_c, c_to_c;
  };

  __device__ static State step(const Problem& problem, const float (&pre)[4], State before) {
    const Gates gates(problem, pre, before.c);
    return {gates.o * gates.tanh_c, gates.c};
  }

  __device__ static Jacobian linearize(const Problem& problem, const float (&pre)[4],
                                       State before) {
    const auto [i, f, g, o, c, tanh_c, clipped] = Gates(problem, pre, before.c);
    const float open = clipped ? 0.f : 1.f;
    return {o * (1 - tanh_c * tanh_c),     tanh_c * o * (1 - o),   open * g * i * (1 - i),
            open * before.c * f * (1 - f), open * i * (1 - g * g), open * f};
  }

  // Returns the gradient of the state before the step, less what passes through w_hh.
  __device__ static State pull_back(const Jacobian& j, State d, float (&d_pre)[4]) {
    const float d_c = d.c + d.h * j.c_to_h;
    d_pre[0] = d_c * j.i_to_c;
    d_pre[1] = d_c * j.f_to_c;
    d_pre[2] = d_c * j.g_to_c;
    d_pre[3] = d.h * j.o_to_h;
    return {0.f, d_c * j.c_to_c};
  }

 private:
  struct Gates {
    float i, f, g, o, c, tanh_c;
    bool clipped;

    __device__ Gates(const Problem& problem, const float (&pre)[4], float c_before) {
      i = Math::sigmoid(pre[0]);
      f = Math::sigmoid(pre[1]);
      g = Math::tanh(pre[2]);
      o = Math::sigmoid(pre[3]);
      c = f * c_before + i * g;
      // Not fminf and fmaxf, which would hide a NaN.
      clipped = Options::kMayClip && fabsf(c) > problem.cell_clip;
      if (clipped) c = copysignf(problem.cell_clip, c);
      tanh_c = Math::tanh(c);
    }
  };
};

// Slots: r, z, the input half of n, the recurrent half of n.
template <class Options>
struct Gru : CellTraits<CellKind::kGru, Options> {
  using Math = typename Options::Math;

  struct Jacobian {
    float slot_to_h[4], h_to_h;
  };

  __device__ static State step(const Problem&, const float (&pre)[4], State before) {
    const auto [r, z, n] = Gates(pre);
    return {(1 - z) * n + z * before.h};
  }

  __device__ static Jacobian linearize(const Problem&, const float (&pre)[4], State before) {
    const auto [r, z, n] = Gates(pre);
    const float n_to_h = (1 - z) * (1 - n * n);
    return {{n_to_h * pre[3] * r * (1 - r), (before.h - n) * z * (1 - z), n_to_h, n_to_h * r}, z};
  }

  __device__ static State pull_back(const Jacobian& j, State d, float (&d_pre)[4]) {
#pragma unroll
    for (int slot = 0; slot < 4; ++slot) d_pre[slot] = d.h * j.slot_to_h[slot];
    return {d.h * j.h_to_h};
  }

 private:
  struct Gates {
    float r, z, n;

    __device__ explicit Gates(const float (&pre)[4])
        : r(Math::sigmoid(pre[0])), z(Math::sigmoid(pre[1])), n(Math::tanh(pre[2] + r * pre[3])) {}
  };
};

// Serves tanh and relu alike: a select is cheaper than a second copy of every kernel.
template <class Options>
struct Elman : CellTraits<CellKind::kTanh, Options> {
  using Math = typename Options::Math;

  struct Jacobian {
    float slope;
  };

  __device__ static State step(const Problem& problem, const float (&pre)[1], State) {
    if (problem.cell == CellKind::kRelu) return {pre[0] <= 0 ? 0.f : pre[0]};  // Keeps a NaN.
    return {Math::tanh(pre[0])};
  }

  __device__ static Jacobian linearize(const Problem& problem, const float (&pre)[1], State) {
    if (problem.cell == CellKind::kRelu) return {pre[0] > 0 ? 1.f : 0.f};
    const float h = Math::tanh(pre[0]);
    return {1 - h * h};
  }

  __device__ static State pull_back(const Jacobian& j, State d, float (&d_pre)[1]) {
    d_pre[0] = d.h * j.slope;
    return {};
  }
};

}  // namespace jaxgpu::rnn
