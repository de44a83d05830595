// What a product keeps in its workspace, from shapes alone. jaxgpu/ffi/gemm.py has the same sums.
#pragma once

#include "gemm/problem.h"

namespace jaxgpu::gemm {

// A packed line's length: whole 16-byte chunks, and whole cache lines once that wastes little.
constexpr int64_t packed_depth(int64_t depth) { return round_up(depth, depth < 1024 ? 8 : 64); }

// Short lines go faster by FMA than by splitting, and their padding would outgrow the workspace.
constexpr Mode effective_mode(Mode mode, int64_t depth) {
  const bool is_short = depth < 48 || 16 * packed_depth(depth) > 17 * depth;
  return depth == 0 || (mode == Mode::kHighest && is_short) ? Mode::kIeee : mode;
}

// Tensor-core kernels read 16-byte chunks, and can transpose only 16-bit values on the way.
constexpr bool needs_packing(const Operand& operand, Mode mode) {
  if (mode == Mode::kIeee) return false;
  return is_split(mode) || operand.type != piece_type(mode) || operand.pitch % 16 != 0 ||
         (!operand.k_major && size_of(operand.type) == 4);
}

// Each matrix becomes [planes, lines, packed_depth], then its scales, then the seal if it has one.
constexpr Operand packed_layout(Operand operand, Mode mode, bool sealed) {
  operand.data = nullptr;
  operand.type = piece_type(mode);
  operand.k_major = true;
  operand.pitch = packed_depth(operand.depth) * size_of(operand.type);
  operand.plane_stride = operand.pitch * operand.lines;
  operand.scales_offset = operand.plane_stride * plane_count(mode);
  const int64_t scale_bytes = is_split(mode) ? round_up(int64_t{4} * operand.lines, 16) : 0;
  operand.batch_stride = operand.scales_offset + scale_bytes + (sealed ? kSealBytes : 0);
  return operand;
}

// Before it is split, each line is surveyed in this many parts, with a 4-byte result for each.
inline constexpr int kMaxSurveyParts = 32;
constexpr int survey_parts(int64_t depth) {
  return std::min(ceil_div(depth, 256), int64_t{kMaxSurveyParts});
}

constexpr int64_t survey_bytes(const Operand& operand, Mode mode) {
  if (!is_split(mode)) return 0;
  return int64_t{4} * operand.batches * operand.lines * survey_parts(operand.depth);
}

// Splitting K must not depend on M. So it is done only where the partial sums are small beside A,
// and cost little even if there were tiles enough without it.
constexpr Splits splits_for(Mode mode, int64_t n, int64_t k) {
  if (mode == Mode::kIeee) return {1, static_cast<int>(k)};
  const int64_t wanted = std::clamp<int64_t>(k / (8 * std::max<int64_t>(n, 128)), 1, 64);
  const int64_t depth = round_up(ceil_div(k, wanted), 64);
  return {static_cast<int>(ceil_div(k, depth)), static_cast<int>(depth)};
}

}  // namespace jaxgpu::gemm
