// A batch of matrix products C = A B, as the kernels see it.
//
// A *line* is a row of A or a column of B: K values that meet in one sum. Everything that decides
// the order of a sum depends on N and K alone, which keeps a row's bits independent of the others.
#pragma once

#include "common/device/dtype.h"
#include "common/device/integer.h"
#include "gemm/device/patches.h"

namespace jaxgpu {
class LineScale;
}

namespace jaxgpu::gemm {

// 16-bit operands take the mode that is named after their type.
enum class Mode { kHighest, kIeee, kTf32x3, kFp16x3, kTf32, kFp16, kBf16 };

constexpr bool is_scaled(Mode mode) { return mode == Mode::kHighest || mode == Mode::kFp16x3; }
constexpr bool has_two_pieces(Mode mode) { return is_scaled(mode) || mode == Mode::kTf32x3; }
constexpr int plane_count(Mode mode) { return has_two_pieces(mode) ? 2 : 1; }

// What the tensor cores are given. float32 stands for TF32.
constexpr DType piece_type(Mode mode) {
  if (is_scaled(mode) || mode == Mode::kFp16) return DType::kFloat16;
  return mode == Mode::kBf16 ? DType::kBFloat16 : DType::kFloat32;
}

// An operand in memory. Strides are in bytes.
struct Operand {
  const std::byte* data;
  DType type;
  int batches;  // 1 if the whole batch shares it.
  int lines, depth;
  bool k_major;   // Whether a line is contiguous, as in [lines, K], or strided, as in [K, lines].
  int64_t pitch;  // From one row of the stored matrix to the next.
  int64_t batch_stride;

  // For a packed operand in two pieces: the offsets of its low pieces and of its lines' LineScales.
  int64_t plane_stride = 0, scales_offset = 0;

  static Operand dense(const void* data, DType type, int batches, int lines, int depth,
                       bool k_major) {
    const int64_t size = size_of(type);
    return {static_cast<const std::byte*>(data),
            type,
            batches,
            lines,
            depth,
            k_major,
            (k_major ? depth : lines) * size,
            size * lines * depth};
  }

  // A convolution's A. Each matrix is a dense batch of images, and has a scale for each image.
  // Transposed, it has a scale for each channel.
  static Operand images(const void* data, DType type, int batches, const Patches& patches,
                        bool transposed) {
    Operand operand = transposed
                          ? dense(data, type, batches, patches.depth(), patches.rows(), false)
                          : dense(data, type, batches, patches.rows(), patches.depth(), true);
    operand.pitch = 0;
    operand.batch_stride = patches.images() * patches.image_values() * size_of(type);
    return operand;
  }

  int index(int batch) const { return batches == 1 ? 0 : batch; }
  const std::byte* matrix(int batch) const { return data + index(batch) * batch_stride; }
  const LineScale* scales(int batch) const {
    return reinterpret_cast<const LineScale*>(matrix(batch) + scales_offset);
  }
};

// A prepared B ends in this word, its *seal*. A B that another back end prepared holds no pieces,
// and has no seal.
inline constexpr uint32_t kSeal = 0x6a677031;
inline constexpr int kSealBytes = 16;

// Whether a prepared B may be used. If not, the result is NaN.
struct Readiness {
  const uint8_t* flags = nullptr;    // One for each matrix of B; optional.
  const std::byte* seals = nullptr;  // Optional.
  int64_t seal_stride = 0;

  bool holds(int64_t matrix) const {
    return (!flags || flags[matrix]) &&
           (!seals || *reinterpret_cast<const uint32_t*>(seals + matrix * seal_stride) == kSeal);
  }
};

// K is cut into `count` runs of `depth`, whose sums are added afterwards.
struct Splits {
  int count, depth;
};
// A split's depth is a multiple of this, so it is whole stages of any kernel.
inline constexpr int kSplitUnit = 64;

// How a kernel finds an operand. One that TMA gathers counts as kKMajor or kLineMajor.
enum class Source { kKMajor, kLineMajor, kGathered };

struct Product {
  Mode mode;
  int batch;
  Operand a, b;
  Readiness ready;
  Splits splits;
  void* c;  // [batch, splits.count, M, N]
  DType c_type;
  bool gathers;  // Whether this is a convolution.
  Patches patches;
  bool is_thin;        // A thin product runs by FMA on every GPU.
  bool has_vast_pass;  // Whether sm90_vast.cuh makes the results whose lines are both vast.

  bool is_empty() const { return batch == 0 || m() == 0 || n() == 0; }
  int m() const { return a.lines; }
  int n() const { return b.lines; }
  int k() const { return a.depth; }

  // In a filter's gradient, A is the patches transposed: a line is a tap, and k counts pixels.
  bool has_taps_as_rows() const { return gathers && !a.k_major; }
  Patches::Place line_place(int i) const { return a.k_major ? patches.origin(i) : patches.tap(i); }
  Patches::Place k_place(int k) const { return a.k_major ? patches.tap(k) : patches.origin(k); }

  // Which of A's scales a row has. A patch has its image's, and a tap its channel's.
  int scale_of(int row) const {
    return has_taps_as_rows() ? patches.channel_of(row) : patches.image_of(row);
  }
};

}  // namespace jaxgpu::gemm
