// What the survey and the packing share.
//
// Both read a dense operand of either layout and any alignment, in squares of 64 lines by 64 values
// of k. One launch serves both operands, since a small product is bound by launches.
#pragma once

#include "common/device/memory.cuh"
#include "common/device/pieces.cuh"
#include "gemm/device/formats.cuh"
#include "gemm/device/launches.h"
#include "gemm/device/layout.h"

namespace jaxgpu::gemm {

constexpr int kSide = kSquareSide;
constexpr int kValues = kSide * kSide / kThreads;  // Values that a thread has in flight at once.

// A block's piece of work: a strip of 64 lines of one matrix, and one part of their depth.
struct Work {
  const Packing& packing;
  int matrix, first_line, part;

  __device__ bool skipped() const { return packing.done && packing.done[matrix]; }
};

// The survey is [matrices, words, lines].
__device__ ExponentRange& survey_word(const Packing& packing, int matrix, int word, int line) {
  const Operand& from = packing.from;
  const int64_t row = int64_t{matrix} * survey_words(from.depth) + word;
  return static_cast<ExponentRange*>(packing.survey)[row * from.lines + line];
}

// A line's scale, from a finished survey. Each group of four lanes must ask for the same line.
template <class F>
__device__ LineScale scale_of_line(const Packing& packing, int matrix, int line) {
  const int words = line < packing.from.lines ? survey_words(packing.from.depth) : 0;
  const ExponentRange* first = &survey_word(packing, matrix, lane_in_group(), line);
  ExponentRange range = {};
#pragma unroll
  for (int i = 0; i < kMaxSurveyParts; i += 4) {
    const bool exists = lane_in_group() + i < words;
    range.include(exists ? first[i * int64_t{packing.from.lines}] : ExponentRange{});
  }
  range.include(range.of_lane(1));
  range.include(range.of_lane(2));
  return LineScale(range, F::kScaled);
}

// Neighbouring blocks read neighbouring memory.
__device__ Work find_work(const Jobs& jobs, uint32_t block) {
  const bool second = block >= jobs.first_blocks;
  if (second) block -= jobs.first_blocks;
  const Packing& packing = jobs.packings[second];
  const uint32_t strips = ceil_div(packing.from.lines, kSide);
  const int matrix = block / (strips * jobs.parts), rest = block % (strips * jobs.parts);
  const int strip = packing.from.k_major ? rest / jobs.parts : rest % strips;
  const int part = packing.from.k_major ? rest % jobs.parts : rest / strips;
  return {packing, matrix, strip * kSide, part};
}

// Where a thread's i-th value lies in the square as it is stored: four in each of four rows.
__device__ int row(int i) { return threadIdx.x / 16 + i / 4 * 16; }
__device__ int column(int i) { return threadIdx.x % 16 * 4 + i % 4; }

// What lies past an edge reads as zero.
template <class T>
__device__ void load_square(const Work& work, int first_k, float (&values)[kValues]) {
  const Operand& from = work.packing.from;
  const int first_row = (from.k_major ? work.first_line : first_k) + row(0);
  const int first_column = (from.k_major ? first_k : work.first_line) + column(0);
  const int rows_left = (from.k_major ? from.lines : from.depth) - first_row;
  const int columns_left = (from.k_major ? from.depth : from.lines) - first_column;
  const std::byte* source =
      from.matrix(work.matrix) + first_row * from.pitch + first_column * sizeof(T);

  if (from.pitch % sizeof(Packed<T, 4>) == 0) {
    Packed<T, 4> fours[kValues / 4] = {};
#pragma unroll
    for (int i = 0; i < kValues / 4; ++i) {
      load_if(16 * i < rows_left && columns_left > 0, fours[i], source + 16 * i * from.pitch);
    }
#pragma unroll
    for (int i = 0; i < kValues; ++i) values[i] = fours[i / 4][i % 4];
  } else {
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      const T* value = reinterpret_cast<const T*>(source + i / 4 * 16 * from.pitch) + i % 4;
      values[i] =
          i / 4 * 16 < rows_left && i % 4 < columns_left ? float(load_constant(value)) : 0.f;
    }
  }
}

// Stores a thread's values as [line][k], whichever way they were loaded.
template <class Value>
__device__ void lay_out(const Operand& from, const Value (&values)[kValues],
                        Value (&square)[kSide][kSide + 1]) {
#pragma unroll
  for (int i = 0; i < kValues; ++i) {
    (from.k_major ? square[row(i)][column(i)] : square[column(i)][row(i)]) = values[i];
  }
}

}  // namespace jaxgpu::gemm
