// The passes before a product: survey each line's exponents, then round, split and transpose.
//
// Both read a dense operand of either layout and any alignment, in squares of 64 lines by 64 values
// of k. One launch serves both operands, since a small product is bound by launches.
#include "common/launch.cuh"
#include "common/memory.cuh"
#include "common/split.cuh"
#include "gemm/formats.cuh"
#include "gemm/kernels.h"
#include "gemm/layout.h"

namespace jaxgpu::gemm {
namespace {

constexpr int kSide = 64;
constexpr int kThreads = 256;
constexpr int kValues = kSide * kSide / kThreads;  // A thread's, all in flight at once.
constexpr int kGatherers = kThreads / kSide;       // Threads that share a line's survey.

// A block's piece of work: a strip of 64 lines of one matrix, and one part of their depth.
struct Work {
  const Packing& packing;
  int matrix, first_line, part;

  __device__ bool skipped() const { return packing.done && packing.done[matrix]; }

  // The survey is [matrices, parts, lines].
  __device__ ExponentRange* survey(int part) const {
    const Operand& from = packing.from;
    return static_cast<ExponentRange*>(packing.survey) + first_line +
           (int64_t{matrix} * survey_parts(from.depth) + part) * from.lines;
  }
};

struct Jobs {
  Packing packings[2];
  int64_t first_blocks;  // That serve the first packing.
  int parts;

  // Neighbouring blocks read neighbouring memory.
  __device__ Work work(uint32_t block) const {
    const bool second = block >= first_blocks;
    if (second) block -= first_blocks;
    const Packing& packing = packings[second];
    const uint32_t strips = ceil_div(packing.from.lines, kSide);
    const int matrix = block / (strips * parts), rest = block % (strips * parts);
    const int strip = packing.from.k_major ? rest / parts : rest % strips;
    const int part = packing.from.k_major ? rest % parts : rest / strips;
    return {packing, matrix, strip * kSide, part};
  }
};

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
      values[i] = i / 4 * 16 < rows_left && i % 4 < columns_left ? float(__ldg(value)) : 0.f;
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

__global__ void __launch_bounds__(kThreads) survey_kernel(const __grid_constant__ Jobs jobs) {
  __shared__ ExponentRange found[kSide][kSide + 1];
  const Work work = jobs.work(blockIdx.x);
  const Operand& from = work.packing.from;
  if (work.skipped()) return;

  ExponentRange ranges[kValues] = {};
  const int squares = ceil_div(from.depth, kSide);
  for (int square = work.part; square < squares; square += jobs.parts) {
    float values[kValues];
    load_square<float>(work, square * kSide, values);
#pragma unroll
    for (int i = 0; i < kValues; ++i) ranges[i].include(ExponentRange::of(values[i]));
  }

  lay_out(from, ranges, found);
  __syncthreads();
  if (threadIdx.x < min(kSide, from.lines - work.first_line)) {
    ExponentRange range = {};
#pragma unroll 16
    for (int k = 0; k < kSide; ++k) range.include(found[threadIdx.x][k]);
    work.survey(work.part)[threadIdx.x] = range;
  }
}

template <class Source, class F>
__global__ void __launch_bounds__(kThreads) pack_kernel(const __grid_constant__ Jobs jobs) {
  using T = typename F::T;
  constexpr int kChunk = 16 / sizeof(T), kChunks = kSide / kChunk;
  __shared__ float square[kSide][kSide + 1];
  __shared__ ExponentRange ranges[kGatherers][kSide];

  // Backwards, so as to start with what the survey left in L2.
  const Work work = jobs.work(gridDim.x - 1 - blockIdx.x);
  const Operand &from = work.packing.from, &to = work.packing.to;
  if (work.skipped()) return;
  const int first_k = work.part * kSide, lines = min(kSide, from.lines - work.first_line);

  // Load, and gather the survey's parts meanwhile.
  float values[kValues];
  load_square<Source>(work, first_k, values);
  if constexpr (F::kSplit) {
    const int line = threadIdx.x % kSide, gatherer = threadIdx.x / kSide;
    const int parts = line < lines ? survey_parts(from.depth) : 0;
    const ExponentRange* found = work.survey(gatherer) + line;
    ExponentRange range = {};
#pragma unroll
    for (int part = 0; part < kMaxSurveyParts; part += kGatherers) {
      range.include(gatherer + part < parts ? found[part * int64_t{from.lines}] : ExponentRange{});
    }
    ranges[gatherer][line] = range;
  }
  lay_out(from, values, square);
  __syncthreads();

  // Convert, and store 16 bytes at a time. The last chunk of a line ends in zeros.
  std::byte* matrix = const_cast<std::byte*>(to.matrix(work.matrix));
#pragma unroll
  for (int i = 0; i < kSide * kChunks / kThreads; ++i) {
    const int line = (i * kThreads + threadIdx.x) / kChunks, k = threadIdx.x % kChunks * kChunk;
    if (line >= lines || first_k + k >= from.depth) continue;
    std::byte* chunk = matrix + (work.first_line + line) * to.pitch + (first_k + k) * sizeof(T);
    if constexpr (F::kSplit) {
      ExponentRange range = {};
#pragma unroll
      for (const auto& part : ranges) range.include(part[line]);
      const LineScale scale(range, F::kScaled);
      const float factor = scale.inverse_root();
      const Pieces<T, kChunk> pieces([&](int j) { return square[line][k + j] * factor * factor; });
      pieces.high.store(chunk);
      pieces.low.store(chunk + to.plane_stride);
      if (first_k + k == 0) {
        const_cast<LineScale*>(to.scales(work.matrix))[work.first_line + line] = scale;
      }
    } else {
      Packed<T, kChunk>::from([&](int j) { return square[line][k + j]; }).store(chunk);
    }
  }
  if (work.packing.sealed && work.first_line + first_k + threadIdx.x == 0) {
    Packed<float, 4>{{kSeal}}.store(matrix + to.batch_stride - kSealBytes);
  }
}

__global__ void copy_kernel(const uint8_t* done, const uint16_t* from, uint16_t* to, int64_t size,
                            int blocks_per_matrix) {
  const int64_t matrix = blockIdx.x / blocks_per_matrix;
  if (done[matrix]) return;
  const int64_t first = blockIdx.x % blocks_per_matrix * kThreads + threadIdx.x;
#pragma unroll 8
  for (int64_t i = first; i < size; i += blocks_per_matrix * kThreads) {
    to[matrix * size + i] = __ldg(from + matrix * size + i);
  }
}

template <class Kernel>
Status launch_jobs(Kernel kernel, const std::vector<Packing>& packings, int parts,
                   cudaStream_t stream) {
  const auto blocks = [&](const Packing& packing) {
    return packing.from.batches * ceil_div(packing.from.lines, kSide) * parts;
  };
  const Jobs jobs = {{packings.front(), packings.back()}, blocks(packings.front()), parts};
  const int64_t total = jobs.first_blocks + (packings.size() == 2 ? blocks(packings.back()) : 0);
  return launch(kernel, {total, kThreads}, stream, jobs);
}

}  // namespace

Status run_packing(const std::vector<Packing>& packings, Mode mode, cudaStream_t stream) {
  if (packings.empty()) return {};
  const Operand& from = packings.front().from;
  if (is_split(mode)) {
    JAXGPU_TRY(launch_jobs(survey_kernel, packings, survey_parts(from.depth), stream));
  }
  return with_format(mode, [&](auto format) {
    using F = decltype(format);
    auto kernel = pack_kernel<float, F>;
    if constexpr (!F::kSplit) {
      if (from.type == piece_type(mode)) kernel = pack_kernel<typename F::T, F>;
    }
    return launch_jobs(kernel, packings, ceil_div(from.depth, kSide), stream);
  });
}

Status run_copy_unless(const uint8_t* done, const Operand& from, void* to, cudaStream_t stream) {
  const int64_t size = from.batch_stride / sizeof(uint16_t);
  const int blocks_per_matrix = std::min<int64_t>(ceil_div(size, 8 * kThreads), 1024);
  return launch(copy_kernel, {int64_t{from.batches} * blocks_per_matrix, kThreads}, stream, done,
                reinterpret_cast<const uint16_t*>(from.data), static_cast<uint16_t*>(to), size,
                blocks_per_matrix);
}

}  // namespace jaxgpu::gemm
