#include "tokens/launch.h"

#include "tokens/device/launches.h"

namespace jaxgpu::tokens {
namespace {

// A small copy is bound by latency, so it is spread thinly until it has this many blocks.
constexpr int kEnoughBlocks = 512;

template <class Map>
Status gather(const Map& map, const char* map_type, const Copy& copy, Queue& queue) {
  const int64_t rows = copy.expand ? map.padded_rows() : map.compact_rows();
  const int64_t row_bytes = int64_t{copy.width} * size_of(copy.type);
  if (rows == 0 || row_bytes == 0) return {};
  if constexpr (std::is_same_v<Map, Concatenation>) {
    const int threads =
        std::min<int64_t>(round_up(map.batch.size + 1, kWarpSize), kMostScanThreads);
    JAXGPU_TRY(queue.launch({"tokens/device/starts.cuh", "tokens::starts_kernel"},
                            {map.groups, threads}, map));
  }

  const auto [chunk_bytes, chunk_type] = row_bytes % 16 == 0  ? std::pair(16, "uint4")
                                         : row_bytes % 8 == 0 ? std::pair(8, "uint2")
                                         : row_bytes % 4 == 0 ? std::pair(4, "uint32_t")
                                                              : std::pair(2, "uint16_t");
  const int64_t row_chunks = row_bytes / chunk_bytes, chunks = rows * row_chunks;
  const int64_t wanted_loads = ceil_div(chunks, kGatherThreads * kEnoughBlocks);
  const int block_chunks =
      kGatherThreads * std::min<int64_t>(wanted_loads, most_loads(chunk_bytes));
  const std::string name = instance("tokens::gather_kernel", chunk_type, map_type);
  return queue.launch({"tokens/device/gather.cuh", name},
                      {ceil_div(chunks, block_chunks), kGatherThreads}, map, copy.expand, copy.from,
                      copy.to, chunks, Axis(row_chunks), block_chunks);
}

// How the threads of either LayerNorm kernel hold a row.
class RowLayout {
 public:
  explicit RowLayout(const LayerNorm& norm) : norm_(norm) {
    // A thread makes as many loads as keep the backward pass within 128 registers, which is all
    // that the largest crew allows a thread.
    const int vector = 16 / size_of(norm.type), loads = size_of(norm.type) == 2 ? 3 : 4;
    if (norm.width % vector != 0 || norm.width > kMostCrewThreads * vector * loads) return;
    vector_ = vector;
    loads_ = loads;
    may_loop_ = false;
  }

  CrewSize crew() const { return {norm_.width, vector_ * loads_}; }

  std::string instance_of(const char* kernel) const {
    const std::string layout = instance("jaxgpu::tokens::Layout", vector_, loads_, may_loop_);
    return instance(kernel, norm_.type, norm_.parameter_type(), layout);
  }

 private:
  const LayerNorm& norm_;
  // These defaults serve any row. If a row has several segments, every sweep reads them again.
  int vector_ = 1, loads_ = 4;
  bool may_loop_ = true;
};

Status run_sum_of_parts(const LayerNorm& norm, const Gradients& gradients, Queue& queue) {
  const int64_t tiles = ceil_div(norm.width, kColumns), blocks = 2 * tiles * norm.groups;
  if (blocks == 0 || !(gradients.d_scale || gradients.d_bias)) return {};
  const std::string name = instance("tokens::sum_of_parts_kernel", norm.parameter_type());
  return queue.launch({"tokens/device/sum_of_parts.cuh", name}, {blocks, kSumThreads}, gradients,
                      norm.parts(), norm.width, Divisor(tiles));
}

}  // namespace

Status run_gather(const Selection& map, const Copy& copy, Queue& queue) {
  return gather(map, "jaxgpu::tokens::Selection", copy, queue);
}

Status run_gather(const Concatenation& map, const Copy& copy, Queue& queue) {
  return gather(map, "jaxgpu::tokens::Concatenation", copy, queue);
}

Status run_layer_norm(const LayerNorm& norm, const void* bias, void* y, Queue& queue) {
  const int rows = norm.selection.compact_rows();
  if (rows == 0 || norm.width == 0) return {};
  const RowLayout layout(norm);
  const CrewSize size = layout.crew();
  const std::string name = layout.instance_of("tokens::layer_norm_kernel");
  return queue.launch({"tokens/device/layer_norm_forward.cuh", name},
                      {ceil_div(rows, size.block_crews()), size.block_threads()}, norm, size,
                      1.0f / norm.width, bias, y);
}

Status run_layer_norm_backward(const LayerNorm& norm, const void* d_y, const Gradients& gradients,
                               Queue& queue) {
  const RowLayout layout(norm);
  const CrewSize size = layout.crew();
  const int rows = norm.selection.padded_rows();
  const bool has_zeros = gradients.d_x && rows > norm.selection.compact_rows();
  const int64_t zero_blocks = has_zeros ? ceil_div(rows, size.block_crews() * kZeroTurns) : 0;
  const int64_t blocks = int64_t{norm.groups} * norm.parts() + zero_blocks;
  if (blocks > 0 && norm.width > 0) {
    const std::string name = layout.instance_of("tokens::layer_norm_backward_kernel");
    JAXGPU_TRY(queue.launch({"tokens/device/layer_norm_backward.cuh", name},
                            {blocks, size.block_threads()}, norm, size, 1.0f / norm.width,
                            Axis(norm.parts()), d_y, gradients));
  }
  return run_sum_of_parts(norm, gradients, queue);
}

}  // namespace jaxgpu::tokens
