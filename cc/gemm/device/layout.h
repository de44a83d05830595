// What a product keeps in its workspace, from shapes alone. jaxgpu/ffi/ repeats these sizes.
#pragma once

#include "gemm/device/problem.h"

namespace jaxgpu::gemm {

// A packed line's length: whole 16-byte chunks, and whole cache lines once that wastes little.
constexpr int64_t packed_depth(int64_t depth) { return round_up(depth, depth < 1024 ? 8 : 64); }

// Short lines go faster by FMA than in two pieces, and their padding would outgrow the workspace.
constexpr Mode effective_mode(Mode mode, int64_t depth) {
  const bool is_short = depth < 48 || 16 * packed_depth(depth) > 17 * depth;
  return depth == 0 || (mode == Mode::kHighest && is_short) ? Mode::kIeee : mode;
}

// Tensor-core kernels read 16-byte chunks, and can transpose only 16-bit values on the way.
constexpr bool needs_packing(const Operand& operand, Mode mode) {
  if (mode == Mode::kIeee) return false;
  return has_two_pieces(mode) || operand.type != piece_type(mode) || operand.pitch % 16 != 0 ||
         (!operand.k_major && size_of(operand.type) == 4);
}

constexpr int64_t scale_bytes(Mode mode, int64_t scales) {
  return has_two_pieces(mode) ? round_up(4 * scales, 16) : 0;
}

// Each matrix becomes [planes, lines, packed_depth], then its scales, then the seal if it has one.
constexpr Operand packed_layout(Operand operand, Mode mode, bool sealed) {
  operand.data = nullptr;
  operand.type = piece_type(mode);
  operand.k_major = true;
  operand.pitch = packed_depth(operand.depth) * size_of(operand.type);
  operand.plane_stride = operand.pitch * operand.lines;
  operand.scales_offset = operand.plane_stride * plane_count(mode);
  operand.batch_stride =
      operand.scales_offset + scale_bytes(mode, operand.lines) + (sealed ? kSealBytes : 0);
  return operand;
}

// Before it is cut into pieces, each line is surveyed in this many parts, with a 4-byte result for
// each.
inline constexpr int kMaxSurveyParts = 32;
constexpr int survey_parts(int64_t depth) {
  return std::min(ceil_div(depth, 256), int64_t{kMaxSurveyParts});
}

// Longer lines need more blocks than that. The blocks fold their results into two words by atomics.
constexpr bool is_surveyed_atomically(int64_t depth) { return depth > 16384; }
constexpr int survey_blocks(int64_t depth) {
  return is_surveyed_atomically(depth) ? std::min<int64_t>(depth / 256, 512) : survey_parts(depth);
}
constexpr int survey_words(int64_t depth) {
  return is_surveyed_atomically(depth) ? 2 : survey_parts(depth);
}

constexpr int64_t survey_bytes(const Operand& operand, Mode mode) {
  if (!has_two_pieces(mode)) return 0;
  return int64_t{4} * operand.batches * operand.lines * survey_parts(operand.depth);
}

// Whether Hopper's copy engine can gather A, which is faster than any threads. Each stage must lie
// within one tap, and the geometry must fit the few bits that a tensor map has for it.
inline bool suits_tma(const Product& p) {
  const auto fits = [](const Sweep& s) {
    return s.inputs > 0 && (s.stride <= 8 || s.outputs == 1) && (s.taps - 1) * s.dilation < 256 &&
           std::max<int64_t>(std::abs(s.before), std::abs(s.overhang())) < 128;
  };
  const int64_t pixel_bytes = int64_t{p.patches.channels()} * size_of(piece_type(p.mode));
  return p.a.batches == 1 && pixel_bytes % 128 == 0 && fits(p.patches.down()) &&
         fits(p.patches.across());
}

inline bool gathers_by_threads(const Product& p) { return p.gathers && !suits_tma(p); }

// The copy engine rounds to TF32 on the way, and so does the mma kernel. cp.async cannot.
inline bool images_need_packing(const Product& p) {
  if (p.mode == Mode::kIeee || p.a.type != DType::kFloat32) return false;
  return p.mode != Mode::kTf32 || !suits_tma(p);
}

// Each matrix becomes [planes, images, values], then the images' scales.
inline Operand packed_image_layout(Operand images, const Patches& patches, Mode mode) {
  images.data = nullptr;
  images.type = piece_type(mode);
  images.plane_stride =
      round_up(patches.images() * patches.image_values() * size_of(images.type), 16);
  images.scales_offset = images.plane_stride * plane_count(mode);
  images.batch_stride = images.scales_offset + scale_bytes(mode, patches.images());
  return images;
}

// For a filter's gradient, the images are one matrix whose lines are the channels.
inline Operand channels_as_lines(const Operand& images, const Patches& patches) {
  const int pixels = patches.images() * patches.down().inputs * patches.across().inputs;
  return Operand::dense(images.data, images.type, images.batches, patches.channels(), pixels,
                        false);
}

// Each matrix becomes [planes, K, lines], then its scales. Its rows must be whole chunks.
constexpr Operand packed_layout_as_it_lies(Operand operand, Mode mode) {
  operand.data = nullptr;
  operand.type = piece_type(mode);
  operand.pitch = int64_t{operand.lines} * size_of(operand.type);
  operand.plane_stride = operand.pitch * operand.depth;
  operand.scales_offset = operand.plane_stride * plane_count(mode);
  operand.batch_stride = operand.scales_offset + scale_bytes(mode, operand.lines);
  return operand;
}

// The layout for a B that is multiplied unpacked: only its scales are stored.
constexpr Operand scales_alone(Operand operand, Mode mode) {
  operand.data = nullptr;
  operand.batch_stride = scale_bytes(mode, operand.lines);
  return operand;
}

// An image is read in runs of this many values, and surveyed in parts of whole runs.
inline constexpr int kImageRun = 4096;
constexpr int image_parts(int64_t values) {
  return std::clamp<int64_t>(ceil_div(values, kImageRun), 1, 1024);
}

inline int64_t image_survey_bytes(const Operand& images, const Patches& patches, Mode mode) {
  if (!has_two_pieces(mode)) return 0;
  return int64_t{4} * images.batches * patches.images() * image_parts(patches.image_values());
}

// For a stored program that does not say how to split K.
constexpr int default_splits(Mode mode, int64_t n, int64_t k) {
  if (effective_mode(mode, k) == Mode::kIeee) return 1;
  return std::clamp<int64_t>(k / (8 * std::max<int64_t>(n, 128)), 1, 64);
}

// At most `wanted` runs, each of whole stages.
constexpr Splits splits_of(int64_t k, int wanted) {
  if (k == 0) return {1, 0};
  const int64_t depth = round_up(ceil_div(k, wanted), kSplitUnit);
  return {static_cast<int>(ceil_div(k, depth)), static_cast<int>(depth)};
}

// A thin B may be many matrices side by side, and then its partial sums could dwarf the operands.
// So a thin product is made in bands of rows, whose partial sums take turns in this many bytes.
constexpr int64_t thin_partial_bytes(int64_t rows, int64_t row_bytes) {
  return std::min(rows * row_bytes, std::max(int64_t{1} << 27, 128 * row_bytes));
}

}  // namespace jaxgpu::gemm
