// What the token kernels are asked to do.
#pragma once

#include "common/device/dtype.h"
#include "common/device/integer.h"
#include "tokens/device/rows.h"

namespace jaxgpu::tokens {

// A copy between a map's two arrays: from the padded one to the compact one, or back if `expand`.
struct Copy {
  DType type;
  int width;  // D
  bool expand;
  const void* from;
  void* to;
};

// A LayerNorm of the chosen rows of x. The sequences form equal groups, each with its own scale and
// bias.
struct LayerNorm {
  DType type;
  bool float32_parameters;  // Otherwise scale and bias are of x's type.
  int groups;
  Axis group_rows;  // The chosen rows of one group.
  int width;
  Selection selection;
  float epsilon;
  const void* x;
  const void* scale;

  DType parameter_type() const { return float32_parameters ? DType::kFloat32 : type; }

  // How many blocks share a group's backward pass. It fixes the order of the sums and the size of
  // the workspace, so it follows from the shapes alone.
  int parts() const {
    constexpr int64_t kLeastRows = 4, kMostParts = 512;
    return static_cast<int>(std::min(ceil_div(group_rows.size, kLeastRows), kMostParts));
  }
  int64_t parts_bytes() const { return int64_t{groups} * parts() * 2 * width * sizeof(float); }
};

// Gradients that are not wanted are null.
struct Gradients {
  void* d_x;
  void* d_scale;
  void* d_bias;
  float* parts;  // [groups, parts, 2, D]: each block's terms of d_scale and d_bias.
};

}  // namespace jaxgpu::tokens
