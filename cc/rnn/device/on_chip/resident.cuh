// The resident kernel: one launch runs the whole time loop, with w_hh held on chip.
//
// A cluster owns a few batch rows of one layer, and each of its blocks some of the units. Clusters
// never wait for each other, so there may be any number. On a GPU without clusters, one block owns
// all the units. A block has two kinds of warp:
//
//   multipliers   keep the weights in registers, and do nothing but the recurrent product;
//   cells         keep the state, apply the gates, and do all the traffic with global memory.
//
// A step is bound by latency, so each kind does its other work while it waits for the other kind.
// This file has the multipliers, which are the same in both passes, and the kernel around them.
#pragma once

#include "common/device/activation.cuh"
#include "rnn/device/on_chip/resident_exchange.cuh"
#include "rnn/device/on_chip/stack.cuh"

namespace jaxgpu::rnn {

template <class L>
class Multiplier {
  using T = typename L::T;
  static constexpr Geometry kG = L::kGeometry;
  static constexpr int kSpilledSlabs = kG.warp_slabs - kG.held_slabs;
  static constexpr int kFragmentBytes = kWarpSize * sizeof(Chunk<T>);
  static constexpr int kSpareRegisters = L::kMultiplierRegisters - L::kWeightRegisters;
  static constexpr int kChains =
      kSpareRegisters >= (L::kIsExact ? 56 : 40) && kSpilledSlabs == 0 ? 2 : 1;
  using ExactSums = std::conditional_t<L::kByFma, FmaPanelSums, Tf32x3PanelSums<kChains>>;
  using Sums = std::conditional_t<L::kIsExact, ExactSums, PanelSums<kChains>>;

 public:
  // Loads this warp's weights, to registers as far as they go and then to `spill_area`.
  __device__ Multiplier(const Problem& problem, const T* w_hh, int rank, int warp,
                        uint32_t spill_area)
      : first_panel_(kG.splits > 1 ? warp % kG.panels : warp),
        split_(kG.splits > 1 ? warp / kG.panels : 0),
        spill_area_(keep_in_register(spill_area + warp * kSpilledSlabs * 4 * kFragmentBytes +
                                     threadIdx.x % kWarpSize * sizeof(Chunk<T>))) {
#pragma unroll
    for (int p = 0; p < kG.warp_panels; ++p) {
      if (!has_panel(p)) continue;
#pragma unroll 4
      for (int s = 0; s < kSpilledSlabs; ++s) {
        const Fragments<T> fragments = load(problem, w_hh, rank, p, kG.held_slabs + s);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          store_shared_if(true, fragments.a[i / 2][i % 2], spilled(p, s, i));
        }
      }
    }
#pragma unroll
    for (int p = 0; p < kG.warp_panels; ++p) {
#pragma unroll
      for (int s = 0; s < kG.held_slabs; ++s) held_[p][s] = load(problem, w_hh, rank, p, s);
    }
  }

  __device__ void run(const Exchange<L>& exchange, int rank, const Schedule& schedule,
                      int steps) const {
    const MultiplierPort<L> port(exchange, rank, schedule.rows, first_panel_, split_);
    Turn turn = {0, 0};
    const auto next_turn = [&] {
      const bool has_more = most_tiles(kInstructions) > 1 && turn.tile + 1 < schedule.tiles;
      turn = has_more ? Turn{turn.tile + 1, turn.round} : Turn{0, turn.round + 1};
    };
#pragma unroll 1
    for (; steps > turn.round; next_turn()) {
      port.await_operand(turn);
#pragma unroll
      for (int p = 0; p < kG.warp_panels; ++p) {
        if (has_panel(p)) port.send_sums(turn, p * kMultiplierWarps, multiply(port, turn, p));
      }
      port.sums_sent(turn);
    }
    // Cell warps send one operand too many, which spares their loop a branch. Wait for that one
    // too.
    for (; turn.round == steps; next_turn()) port.await_operand(turn);
  }

 private:
  __device__ int panel(int p) const { return first_panel_ + p * kMultiplierWarps; }
  __device__ bool has_panel(int p) const {
    return p == 0 || kG.panels % kMultiplierWarps == 0 || panel(p) < kG.panels;
  }

  __device__ Fragments<T> load(const Problem& problem, const T* w_hh, int rank, int p,
                               int s) const {
    const int m = panel(p) * kPanelSize + 4 * lane_group();
    const int k = (split_ * kG.warp_slabs + s) * kSlabSize<T> + lane_in_group() * kChunkSize<T>;
    // A row of w_hh is any unit of the layer; a column is one of this block's gates.
    const int row = L::kPass == Pass::kForward ? k : m;
    const int column = L::kPass == Pass::kForward ? m : k;
    const int gate = column / L::kUnits, unit = rank * L::kUnits + column % L::kUnits;
    const int pitch = L::Cell::kGates * problem.pitch;
    const bool inside = has_panel(p) && row < problem.pitch && unit < problem.pitch;
    return Fragments<T>(Slab<T>::template load<L::kPass>(
                            w_hh + (row * pitch + gate * problem.pitch + unit), pitch, inside),
                        L::kIsExact);
  }

  // Each lane reads back only what it wrote, so this needs no barrier.
  __device__ uint32_t spilled(int p, int s, int fragment) const {
    return spill_area_ +
           ((p * kMultiplierWarps * kSpilledSlabs + s) * 4 + fragment) * kFragmentBytes;
  }

  // Held and spilled slabs take turns, to keep tensor cores and shared memory busy together.
  __device__ Sums multiply(const MultiplierPort<L>& port, Turn turn, int p) const {
    static_assert(kSpilledSlabs <= kG.held_slabs);
    Sums sums;
#pragma unroll
    for (int s = 0; s < kG.held_slabs; ++s) {
      sums.add(held_[p][s], port.read_operand(turn, s));
      if (s >= kSpilledSlabs) continue;
      Fragments<T> fragments;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        fragments.a[i / 2][i % 2] = load_shared<T, kChunkSize<T>>(spilled(p, s, i));
      }
      sums.add(fragments, port.read_operand(turn, kG.held_slabs + s));
    }
    return sums;
  }

  int first_panel_, split_;
  uint32_t spill_area_;
  Fragments<T> held_[kG.warp_panels][kG.held_slabs];
};

template <class L, class Args>
__global__ void __launch_bounds__(on_chip_threads(kInstructions), 1)
    resident_kernel(const __grid_constant__ Args args, const Schedule schedule) {
  extern __shared__ __align__(128) uint8_t shared[];
  const uint32_t spill_area = shared_address(shared);
  const Problem& problem = args.problem;

  const int cluster = blockIdx.x / L::kBlocks, rank = blockIdx.x % L::kBlocks;
  const int clusters_per_layer = schedule.clusters_per_layer(problem);
  const int layer = cluster / clusters_per_layer;
  const int warp = __shfl_sync(~0u, threadIdx.x / kWarpSize, 0);  // Tells ptxas that it is uniform.
  const int rows = schedule.tiles * schedule.rows;
  const Place corner = {layer, cluster % clusters_per_layer * int64_t{rows}, rank * L::kUnits};
  const Span span = span_of(args, corner, rows);

  const Exchange<L> exchange(spill_area + L::kGeometry.spill_bytes, schedule);
  if (warp < kMultiplierWarps) {
    sm90::grow_registers<L::kMultiplierRegisters>();
    if (warp < L::kGeometry.multipliers) {
      Multiplier<L>(problem, weights_of<L>(args, layer), rank, warp, spill_area)
          .run(exchange, rank, schedule, span.steps);
    }
  } else {
    sm90::shrink_registers<L::kCellRegisters>();
    const int tile = (warp - kMultiplierWarps) / schedule.tile_warps;
    if (tile < schedule.tiles) {
      const int thread = threadIdx.x - (kMultiplierWarps + tile * schedule.tile_warps) * kWarpSize;
      const int row = thread * L::kThreadUnits / L::kUnits;
      const int unit = thread * L::kThreadUnits % L::kUnits;
      const Place place = {layer, corner.row + tile * schedule.rows + row, corner.unit + unit};
      run_cells<L>(args, place, span, CellPort<L>(exchange, rank, tile, row, unit));
    }
  }
  exchange.close();
}

}  // namespace jaxgpu::rnn
