// The streaming kernel's forward pass. wgmma needs k contiguous for TF32, and for panels of under
// 64 units, so the weights are first transposed.
#include "rnn/sm90_streaming.cuh"

namespace jaxgpu::rnn::streaming {
namespace {

constexpr int kSide = 64, kTransposeThreads = 256;

// [layer][k][m] to [layer][m][k], a square a block. Both sizes are multiples of 8.
template <class Word>
__global__ void __launch_bounds__(kTransposeThreads)
    transpose_kernel(const Word* from, Word* to, int depth, int m) {
  constexpr int kRun = 16 / sizeof(Word), kRuns = kSide / kRun;
  struct alignas(16) Run {
    Word words[kRun];
  };
  __shared__ Word square[kSide][kSide + 4 / sizeof(Word)];

  const uint32_t across = ceil_div(m, kSide), down = ceil_div(depth, kSide);
  const int first_m = blockIdx.x % across * kSide, first_k = blockIdx.x / across % down * kSide;
  const int64_t layer = blockIdx.x / across / down * (int64_t{depth} * m);
  const int column = threadIdx.x % kRuns * kRun;

#pragma unroll
  for (int i = 0; i < kSide; i += kTransposeThreads / kRuns) {
    const int row = i + threadIdx.x / kRuns;
    if (first_k + row >= depth || first_m + column >= m) continue;
    const Run run =
        *reinterpret_cast<const Run*>(from + layer + int64_t{first_k + row} * m + first_m + column);
#pragma unroll
    for (int j = 0; j < kRun; ++j) square[column + j][row] = run.words[j];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kSide; i += kTransposeThreads / kRuns) {
    const int row = i + threadIdx.x / kRuns;
    if (first_m + row >= m || first_k + column >= depth) continue;
    Run run;
#pragma unroll
    for (int j = 0; j < kRun; ++j) run.words[j] = square[row][column + j];
    *reinterpret_cast<Run*>(to + layer + int64_t{first_m + row} * depth + first_k + column) = run;
  }
}

template <class Word>
Status transpose(const Problem& p, const void* from, void* to, cudaStream_t stream) {
  const int m = gate_count(p.cell) * p.pitch;
  const int64_t squares = p.layers() * ceil_div(m, kSide) * ceil_div(p.pitch, kSide);
  return launch(transpose_kernel<Word>, {squares, kTransposeThreads}, stream,
                static_cast<const Word*>(from), static_cast<Word*>(to), p.pitch, m);
}

}  // namespace

Status run(const ForwardArgs& args, const Schedule& schedule, void* scratch, const Device& device,
           cudaStream_t stream) {
  const Problem& p = args.problem;
  JAXGPU_TRY(size_of(p.dtype) == 2 ? transpose<uint16_t>(p, args.w_hh, scratch, stream)
                                   : transpose<uint32_t>(p, args.w_hh, scratch, stream));
  const void* h = ScratchBytes(p, Pass::kForward).h_in(scratch);
  return launch_tasks(args, schedule, {scratch, h}, scratch, nullptr, device, stream);
}

}  // namespace jaxgpu::rnn::streaming
