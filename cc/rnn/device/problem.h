// The recurrence as the kernels see it. The weight gradients are ordinary matrix products, and
// happen outside. So does the input projection, unless it is *folded* into each step's product.
#pragma once

#include "common/device/dtype.h"
#include "common/device/integer.h"

namespace jaxgpu::rnn {

enum class CellKind { kLstm, kGru, kTanh, kRelu, kGenerated };

// Going forward, the product maps one vector to G, one for each gate. Going back, it maps G to one.
// A generated cell has the pass that its product's shape implies, whatever it computes.
enum class Pass { kForward, kBackward };

// How many vectors go into the product, and how many come out of it.
constexpr int operand_count(Pass pass, int gates) { return pass == Pass::kForward ? 1 : gates; }
constexpr int sum_count(Pass pass, int gates) { return pass == Pass::kForward ? gates : 1; }

// How the recurrent product is taken. kTf32x3 is three TF32 products, and is for float32 alone.
enum class Arithmetic { kTensorCore, kTf32x3, kFma };

// The number of gates, each of which is a block of columns in a stock cell's weights.
constexpr int gate_count(CellKind cell) {
  return cell == CellKind::kLstm ? 4 : cell == CellKind::kGru ? 3 : 1;
}

// A unit has one *slot* for each pre-activation. A GRU keeps the two halves of its third gate
// apart.
constexpr int slot_count(CellKind cell) { return cell == CellKind::kGru ? 4 : gate_count(cell); }

// Arrays hold `hidden` units padded to a multiple of this, so that every row is 16-byte aligned.
inline constexpr int kUnitAlignment = 8;

inline constexpr int kMostGates = 4;

// What the host knows of a cell that jaxgpu/_scan wrote. Every field but `gates` is per unit.
struct GeneratedCell {
  int gates;
  int carried;       // Words that must be kept across the product.
  int registers;     // Words that a thread holds at once.
  int instructions;  // Instructions in one step.
  int bytes;         // Bytes that one step reads and writes.
};

struct Problem {
  CellKind cell;
  DType dtype;
  int groups;      // N: independent layers, each with its own weights and batch.
  int directions;  // R: 1, or 2 when a second set of weights runs in reverse.
  int steps;       // T
  int batch;       // B
  int hidden;      // The real units. The rest of `pitch` is padding, and is written as zero.
  int pitch;       // H
  bool time_major;
  bool reverse;
  float cell_clip;  // Infinity for none.
  GeneratedCell generated = {};
  int stages = 1;  // In a stack, the number of layers plus the feeds between them.
  int inputs = 0;  // D, a multiple of kUnitAlignment, if the projection is folded.
  bool has_resets = false, saves = false;  // `saves` says whether the call writes residuals.

  constexpr bool is_generated() const { return cell == CellKind::kGenerated; }
  constexpr int gates() const { return is_generated() ? generated.gates : gate_count(cell); }

  // The number of sets of recurrent weights. The kernels call each one a layer.
  int64_t layers() const { return int64_t{groups} * directions * stages; }
};

// Below, G = gate_count, S = slot_count, and "..." is [N, T, B] or [N, B, T]. `void` stands for
// the problem's dtype. An optional input that is null reads as zero, or as no mask.

template <class Float>
struct States {
  Float* h;  // [N, R, B, H]
  Float* c;  // The same; LSTM only.
};

struct Masks {
  const int32_t* lengths;  // [N, B], optional
  const uint8_t* resets;   // [...], optional
};

// The forward pass saves enough to redo any step alone, so the backward pass needs no state or y.
template <class Void, class Float>
struct Residuals {
  Void* preactivations;  // [..., R, H, S]
  Void* h_before;        // [..., R, H]; zero in padding, since it is a factor of w_hh's gradient.
  Float* c_before;       // [..., R, H]; LSTM only. It has no bound, so it is never narrowed.
};

// The two biases as a layer stores them. Adding them beforehand would cost a call of a single step
// one more launch.
struct GateBiases {
  const void *input, *recurrent;  // [N, R, G, H]
  bool is_float32;                // Otherwise they have the problem's dtype.
};

struct ForwardArgs {
  static constexpr Pass kPass = Pass::kForward;

  Problem problem;
  const void* projection;  // [..., R, G, H]: x @ w_ih
  const void *x, *w_ih;    // [..., D] and [N, D, R, G, H], in place of `projection`
  const void* w_hh;        // [N, R, H, G, H]
  const float* bias;       // [N, R, S, H], optional
  GateBiases gate_biases;  // optional, in place of `bias`
  Masks masks;
  States<const float> initial;      // optional
  States<const float> reset_state;  // optional
  // [N, R, B, H], optional: the h that the first step multiplies, after any reset. It spares the
  // stepwise kernel a round and a barrier, which are half the time of a single-step call.
  const void* first_h;

  void* y;                           // [..., R, H]
  States<float> final;               // May be the same buffers as `initial`.
  Residuals<void, float> residuals;  // Null for inference.

  bool is_fed;  // Whether another stage of a stack writes the projection.
};

struct BackwardArgs {
  static constexpr Pass kPass = Pass::kBackward;

  Problem problem;
  const void* w_hh;
  Masks masks;
  Residuals<const void, const float> residuals;
  const void* d_y;              // optional
  States<const float> d_final;  // optional

  void* d_projection;  // [..., R, G, H]
  void* d_recurrent;   // The gradient of h @ w_hh. GRU only: otherwise it equals d_projection.
  float* d_bias;       // [N, R, B, S, H], optional. Summed over time; the caller sums the batch.
  States<float> d_initial;
  States<float> d_reset_state;  // optional

  bool is_fed;  // Whether another stage of a stack writes d_y.
};

// The product between two layers of a stack, each of one direction. See feed_strand.cuh.
template <Pass kPass_>
struct FeedArgs {
  static constexpr Pass kPass = kPass_;

  Problem problem;
  const void* w_hh;  // The upper layer's w_ih.
  Masks masks;
  const void* dropout;  // [..., H], optional: a factor for each value of the lower layer's y.
  void *from, *to;      // Forward, y to the projection. Backward, d_projection to d_y.
};

inline constexpr int kMostLayers = 8;  // jaxgpu/ffi/rnn.py repeats this.

// Layers and feeds are in the order that they run, so the backward pass has the top layer first.
template <class Args>
struct StackArgs {
  static constexpr Pass kPass = Args::kPass;

  Problem problem;
  Args layers[kMostLayers];
  FeedArgs<kPass> feeds[kMostLayers - 1];
};

// A generated cell reads and writes arrays of its own. jaxgpu/ffi/scan.py repeats kMostBuffers.
template <Pass kPass_>
struct GeneratedArgs {
  static constexpr Pass kPass = kPass_;
  static constexpr size_t kMostBuffers = 64;

  Problem problem;
  const void* w_hh;
  Masks masks;        // Always null: the cell applies its own masks.
  uint32_t* carried;  // [words, N, B, H], for the kernels that keep no state on chip.
  void* buffers[kMostBuffers];
};

}  // namespace jaxgpu::rnn
