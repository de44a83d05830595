// Copies rows, or zeros, to every row of an array. It moves bits and never looks at their type.
//
// The result is one run of chunks, the widest that rows are aligned to, and a block takes a stretch
// of it whatever the rows' width. So its stores are dense for rows of two bytes or of two million.
#include <algorithm>
#include <type_traits>

#include "common/launch.cuh"
#include "tokens/kernels.h"
#include "tokens/starts.cuh"

namespace jaxgpu::tokens {
namespace {

constexpr int kThreads = 256;

// A small copy is bound by latency, so it is spread thinly until it has this many blocks.
constexpr int kEnoughBlocks = 512;

// The loads that a thread has in flight.
template <class Chunk>
constexpr int kMostLoads = sizeof(Chunk) >= 8 ? 4 : 8;

template <class Chunk, class Map>
__global__ void __launch_bounds__(kThreads)
    gather_kernel(Map map, bool expand, const Chunk* __restrict__ from, Chunk* __restrict__ to,
                  int64_t chunks, Axis row_chunks, int block_chunks) {
  constexpr int kLoads = kMostLoads<Chunk>;
  const int64_t first = int64_t{blockIdx.x} * block_chunks;
  const int count = std::min<int64_t>(block_chunks, chunks - first);
  const int first_row = static_cast<uint64_t>(first) / static_cast<uint32_t>(row_chunks.size);
  const int first_column = first - int64_t{first_row} * row_chunks.size;

  // Look each row up once. The stretch touches no more rows than it has chunks.
  __shared__ int sources[kThreads * kLoads];
  const int last = row_chunks.divide(first_column + count - 1).quotient;
#pragma unroll 1
  for (int row = threadIdx.x; row <= last; row += kThreads) {
    sources[row] = expand ? map.compact_row(first_row + row) : map.padded_row(first_row + row);
  }
  __syncthreads();

  Chunk values[kLoads] = {};
#pragma unroll
  for (int load = 0; load < kLoads; ++load) {
    const int chunk = load * kThreads + threadIdx.x;
    const auto [row, column] = row_chunks.divide(first_column + chunk);
    const int source = chunk < count ? sources[row] : kNoRow;
    if (source != kNoRow) values[load] = from[int64_t{source} * row_chunks.size + column];
  }
#pragma unroll
  for (int load = 0; load < kLoads; ++load) {
    const int chunk = load * kThreads + threadIdx.x;
    if (chunk < count) to[first + chunk] = values[load];
  }
}

template <class Map>
Status gather(const Map& map, const Copy& copy, cudaStream_t stream) {
  const int64_t rows = copy.expand ? map.padded_rows() : map.compact_rows();
  const int64_t row_bytes = int64_t{copy.width} * size_of(copy.type);
  if (rows == 0 || row_bytes == 0) return {};
  if constexpr (std::is_same_v<Map, Concatenation>) JAXGPU_TRY(run_starts(map, stream));

  const auto in_chunks_of = [&](auto chunk) {
    using Chunk = decltype(chunk);
    const int64_t row_chunks = row_bytes / sizeof(Chunk), chunks = rows * row_chunks;
    const int block_chunks =
        kThreads * std::min<int64_t>(ceil_div(chunks, kThreads * kEnoughBlocks), kMostLoads<Chunk>);
    return launch(gather_kernel<Chunk, Map>, {ceil_div(chunks, block_chunks), kThreads}, stream,
                  map, copy.expand, static_cast<const Chunk*>(copy.from),
                  static_cast<Chunk*>(copy.to), chunks, Axis(row_chunks), block_chunks);
  };
  if (row_bytes % 16 == 0) return in_chunks_of(uint4{});
  if (row_bytes % 8 == 0) return in_chunks_of(uint2{});
  if (row_bytes % 4 == 0) return in_chunks_of(uint32_t{});
  return in_chunks_of(uint16_t{});
}

}  // namespace

Status run_gather(const Selection& map, const Copy& copy, cudaStream_t stream) {
  return gather(map, copy, stream);
}

Status run_gather(const Concatenation& map, const Copy& copy, cudaStream_t stream) {
  return gather(map, copy, stream);
}

}  // namespace jaxgpu::tokens
