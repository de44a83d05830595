// The stepwise kernel: one launch a step, with the weights streamed from L2. It serves any size on
// any GPU, by mma.sync or, for sm_75 and the float32-accurate modes, by FMA.
//
// A block owns 32 units of 16 rows. Its warps share out the product, leave partial sums in shared
// memory, and then each thread takes two units of one row through the cell.
#include "common/activation.cuh"
#include "common/launch.cuh"
#include "rnn/backward_strand.cuh"
#include "rnn/forward_strand.cuh"
#include "rnn/kernels.h"
#include "rnn/slab.cuh"

namespace jaxgpu::rnn {
namespace {

constexpr int kWarps = 8;
constexpr int kRows = 2 * kTileRows;
constexpr int V = 2;
static_assert(kRows * kPanelSize == kWarps * kWarpSize * V);

// A product takes slabs of weights, and operand(row): this lane's chunk of that batch row.

template <class T>
class TensorCoreProduct {
 public:
  static constexpr int kUnroll = 4;

  template <class Operand>
  __device__ void add(const Slab<T>& slab, Operand operand) {
    const Fragments<T> weights(slab);
#pragma unroll
    for (int tile = 0; tile < kRows / kTileRows; ++tile) {
      tiles_[tile].add(weights, round_for_mma(operand(tile * kTileRows + lane_group())));
    }
  }

  __device__ void store(float* to, int pitch) const {
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) {
      const int row = i / 2 * kTileRows + 2 * lane_chunk() + i % 2;
      tiles_[i / 2].row(i % 2).store(to + row * pitch + 4 * lane_group());
    }
  }

 private:
  PanelSums<1> tiles_[kRows / kTileRows];
};

template <class T>
class FmaProduct {
 public:
  static constexpr int kUnroll = 1;

  template <class Operand>
  __device__ void add(const Slab<T>& slab, Operand operand) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const Chunk<T> values = operand(row);
#pragma unroll
      for (int i = 0; i < 4 * kChunkSize<T>; ++i) {
        sums_[row][i % 4] = fmaf(slab.rows[i % 4][i / 4], values[i / 4], sums_[row][i % 4]);
      }
    }
  }

  // The four lanes of a group each summed their own chunks.
  __device__ void store(float* to, int pitch) const {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const auto total = Packed<float, 4>::from([&](int m) {
        const float pair = sums_[row][m] + __shfl_xor_sync(~0u, sums_[row][m], 1);
        return pair + __shfl_xor_sync(~0u, pair, 2);
      });
      if (lane_chunk() == row % 4) total.store(to + row * pitch + 4 * lane_group());
    }
  }

 private:
  float sums_[kRows][4] = {};
};

// The corner of a block's rectangle of rows and units.
__device__ Place block_corner(const Problem& problem) {
  const int across = ceil_div(problem.pitch, kPanelSize), down = ceil_div(problem.batch, kRows);
  const int block = blockIdx.x;
  return {block / across / down, block / across % down * int64_t{kRows},
          block % across * kPanelSize};
}

Grid grid_for(const Problem& problem) {
  return {problem.layers() * ceil_div(problem.batch, kRows) * ceil_div(problem.pitch, kPanelSize),
          kWarps * kWarpSize};
}

__device__ int thread_row() { return threadIdx.x * V / kPanelSize; }
__device__ int thread_unit() { return threadIdx.x * V % kPanelSize; }

__device__ Place thread_place(Place corner) {
  return {corner.layer, corner.row + thread_row(), corner.unit + thread_unit()};
}

// A block's part of the recurrent product: one panel a gate going forward, one in all going back.
template <class Cell, class T, template <class> class Product, Pass kPass>
class BlockProduct {
  static constexpr bool kForward = kPass == Pass::kForward;
  static constexpr int kPanels = kForward ? Cell::kGates : 1;
  static constexpr int kSplits = kWarps / kPanels;
  static constexpr int kPitch = kPanels * kPanelSize + 4;

 public:
  // Collective. `operand(row, k)` is a chunk of one of the block's rows.
  template <class Operand>
  __device__ void compute(const Problem& problem, const void* w_hh, Place corner, Operand operand) {
    const int warp = threadIdx.x / kWarpSize, panel = warp % kPanels, split = warp / kPanels;
    if (split < kSplits) {
      const int pitch = Cell::kGates * problem.pitch;
      const int depth = kForward ? problem.pitch : pitch;
      const int unit = corner.unit + 4 * lane_group();
      const T* weights = static_cast<const T*>(w_hh) +
                         int64_t{corner.layer} * problem.pitch * pitch +
                         (kForward ? panel * problem.pitch + unit : int64_t{unit} * pitch);
      const int64_t k_stride = kForward ? pitch : 1;
      const int rows = problem.batch - corner.row;

      Product<T> product;
#pragma unroll(Product<T>::kUnroll)
      for (int first = split * kSlabSize<T>; first < depth; first += kSplits * kSlabSize<T>) {
        const int k = first + lane_chunk() * kChunkSize<T>;
        const auto slab = Slab<T>::template load<kPass>(weights + k * k_stride, pitch,
                                                        k < depth && unit < problem.pitch);
        product.add(slab, [&](int row) {
          Chunk<T> chunk = {};
          if (k < depth && row < rows) chunk = operand(row, k);
          return chunk;
        });
      }
      product.store(&sums_[split][0][panel * kPanelSize], kPitch);
    }
    __syncthreads();
  }

  // Calls add(panel, sums) with each part of this thread's sums.
  template <class Add>
  __device__ void read(Add add) const {
#pragma unroll
    for (int i = 0; i < kSplits * kPanels; ++i) {
      const int panel = i % kPanels, split = i / kPanels;
      add(panel,
          Packed<float, V>::load(&sums_[split][thread_row()][panel * kPanelSize + thread_unit()]));
    }
  }

 private:
  alignas(16) float sums_[kSplits][kRows][kPitch];
};

// Rows of T that lie `pitch` apart.
template <class T>
__device__ auto stored_rows(const T* first, int64_t pitch) {
  return [=](int row, int k) { return Chunk<T>::load(first + row * pitch + k); };
}

// Collective. The h that the first step starts from, read where the caller has it.
template <class T>
__device__ auto starting_rows(const ForwardArgs& args, Place corner) {
  __shared__ const float* rows[kRows];  // Null for zero.
  if (threadIdx.x < kRows) {
    const Place place = {corner.layer, corner.row + threadIdx.x, 0};
    const Cursor cursor(args.problem, args.masks, place, Pass::kForward, 0);
    const float* h = cursor.reset_before(0) ? args.reset_state.h : args.initial.h;
    rows[threadIdx.x] = h ? h + cursor.state_offset() : nullptr;
  }
  __syncthreads();
  return [](int row, int k) {
    Packed<float, kChunkSize<T>> h = {};
    load_if(rows[row] != nullptr, h, rows[row] + k);
    return Chunk<T>::from([&](int i) { return h[i]; });
  };
}

// Round r takes step r if there is one, and leaves h for the next. So a single step is one launch.
template <class Cell, class T, template <class> class Product, bool kFirst>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    forward_round(const __grid_constant__ ForwardArgs args, const T* h_in, T* h_out, int round) {
  __shared__ BlockProduct<Cell, T, Product, Pass::kForward> product;
  using Strand = ForwardStrand<Cell, T, V>;
  const Problem& problem = args.problem;
  const Place corner = block_corner(problem), place = thread_place(corner);

  Strand strand(args, place, round);
  typename Strand::Inputs inputs = {};
  strand.fetch(inputs, 0);
  if constexpr (kFirst) {
    strand.start();
    if (problem.steps == 0) return strand.store_state();
    product.compute(problem, args.w_hh, corner, starting_rows<T>(args, corner));
  } else {
    strand.resume();
    const int64_t first_row = corner.layer * int64_t{problem.batch} + corner.row;
    product.compute(problem, args.w_hh, corner,
                    stored_rows(h_in + first_row * problem.pitch, problem.pitch));
  }
  strand.begin(inputs);
  product.read([&](int gate, const auto& sums) { strand.add_recurrent(gate, sums); });
  strand.step();
  strand.finish();
  strand.store_state();
  if (strand.cursor().inside()) {
    strand.h().store(h_out + strand.cursor().state_offset() + place.unit);
  }
}

// Round r multiplies the gradients that round r - 1 wrote, then takes step r if there is one.
template <class Cell, class T, template <class> class Product>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    backward_round(const __grid_constant__ BackwardArgs args, int round) {
  __shared__ BlockProduct<Cell, T, Product, Pass::kBackward> product;
  using Strand = BackwardStrand<Cell, T, V>;
  const Problem& problem = args.problem;
  const Place corner = block_corner(problem);

  Strand strand(args, thread_place(corner), round);
  typename Strand::Inputs inputs = {};
  strand.fetch(inputs, 0);
  if (round == 0) {
    strand.start();
  } else {
    strand.resume();
    const void* d_recurrent = Cell::kSlots == Cell::kGates ? args.d_projection : args.d_recurrent;
    const Cursor last(problem, {}, corner, Pass::kBackward, round - 1);
    const int64_t row_pitch = int64_t{problem.time_major ? 1 : problem.steps} * problem.directions *
                              Cell::kGates * problem.pitch;
    product.compute(problem, args.w_hh, corner,
                    stored_rows(last.track<const T>(d_recurrent, Cell::kGates, 0).at(), row_pitch));
    product.read([&](int, const auto& sums) { strand.add_recurrent(sums); });
    strand.close_step();
  }
  if (round < problem.steps) {
    strand.begin(inputs);
    strand.step();
    strand.finish();
  }
  strand.store_state();
}

template <class Math, template <class> class Product>
Status run_rounds(const ForwardArgs& args, const StepwiseScratch& scratch, cudaStream_t stream) {
  return with_types<Math>(args.problem, [&](auto cell, auto element) {
    using T = decltype(element);
    for (int round = 0; round < std::max(args.problem.steps, 1); ++round) {
      const auto kernel = round == 0 ? forward_round<decltype(cell), T, Product, true>
                                     : forward_round<decltype(cell), T, Product, false>;
      JAXGPU_TRY(launch(kernel, grid_for(args.problem), stream, args,
                        static_cast<const T*>(scratch.h[1 - round % 2]),
                        static_cast<T*>(scratch.h[round % 2]), round));
    }
    return Status{};
  });
}

template <class Math, template <class> class Product>
Status run_rounds(const BackwardArgs& args, cudaStream_t stream) {
  return with_types<Math>(args.problem, [&](auto cell, auto element) {
    for (int round = 0; round <= args.problem.steps; ++round) {
      JAXGPU_TRY(launch(backward_round<decltype(cell), decltype(element), Product>,
                        grid_for(args.problem), stream, args, round));
    }
    return Status{};
  });
}

}  // namespace

Status run_stepwise(const ForwardArgs& args, const StepwiseScratch& scratch, Arithmetic arithmetic,
                    cudaStream_t stream) {
  return arithmetic == Arithmetic::kFma
             ? run_rounds<ExactMath, FmaProduct>(args, scratch, stream)
             : run_rounds<FastMath, TensorCoreProduct>(args, scratch, stream);
}

Status run_stepwise(const BackwardArgs& args, Arithmetic arithmetic, cudaStream_t stream) {
  return arithmetic == Arithmetic::kFma ? run_rounds<ExactMath, FmaProduct>(args, stream)
                                        : run_rounds<FastMath, TensorCoreProduct>(args, stream);
}

}  // namespace jaxgpu::rnn
