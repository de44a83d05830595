// The wide kernel: one launch runs the whole time loop, with w_hh spread over the whole chip.
//
// As in the resident kernel, a block has multiplier warps and cell warps. Its team trades the
// operand through L2, so blocks wait for each other, and the launch is cooperative: CUDA starts it
// only when all of them can run at once. A *job* is a few rows of one layer, and a team runs its
// jobs one at a time.
#pragma once

#include "common/device/activation.cuh"
#include "rnn/device/on_chip/handover.cuh"
#include "rnn/device/on_chip/stack.cuh"
#include "rnn/device/on_chip/wide_weights.cuh"

namespace jaxgpu::rnn::wide {

constexpr int kMultiplierThreads = kMultiplierWarps * kWarpSize;

template <class Cell_, class T_, Pass kPass_, int kTiles, int kThreadUnits_>
struct Layout {
  using Cell = Cell_;
  using T = T_;
  using Ring = wide::Ring<kTiles>;
  static constexpr Pass kPass = kPass_;
  static constexpr int kThreadUnits = kThreadUnits_, kStepsAhead = 1;
  static constexpr Budget kBudget = budget(kPass, Cell::kGates, kDType<T>, kTiles, kInstructions);
  static constexpr int kSumPitch = kBudget.sum_pitch();
  static_assert(kBudget.registers <= kUnmovedRegisters);
  static_assert(kBudget.held_slabs > 0);
};

struct Launch : Assignment {
  __device__ int team() const { return blockIdx.x / geometry.blocks; }
  __device__ int rank() const { return blockIdx.x % geometry.blocks; }

  template <class L>
  __device__ int cell_threads() const {
    return schedule.rows * kUnits / L::kThreadUnits;
  }

  template <class L>
  __device__ typename L::Ring ring() const {
    return {rings, ring_slots, team(), schedule.rows, geometry};
  }

  // Calls visit(corner, span) for each of the team's jobs. A team's jobs are consecutive, so that
  // they mostly share their weights.
  template <class Args, class Visit>
  __device__ void for_each_job(const Args& args, Visit visit) const {
    const int64_t end = jobs * (team() + 1) / schedule.teams;
#pragma unroll 1
    for (int64_t job = jobs * team() / schedule.teams; job < end; ++job) {
      const Place corner = {static_cast<int>(job / layer_jobs),
                            static_cast<int>(job % layer_jobs) * schedule.rows, rank() * kUnits};
      visit(corner, span_of(args, corner, schedule.rows));
    }
  }
};

// Shared memory: the weights' scales, two barriers, the sums as [split][row][m], then the weights.
extern __shared__ __align__(128) uint8_t shared[];

__device__ float* sums_area() { return reinterpret_cast<float*>(shared + Geometry::kHeadBytes); }

// Each event happens once per round.
enum Event { kSumsWritten, kSumsRead };

template <class L>
__device__ Handover handover(const Launch& launch, Event event) {
  return {shared_address(shared) + Geometry::kScaleBytes + 8 * event,
          kMultiplierThreads + launch.cell_threads<L>()};
}

template <class L>
class Multiplier {
  using T = typename L::T;
  static constexpr int kPanels = L::kBudget.panels, kTiles = L::kBudget.tiles;
  static constexpr int kBatch = L::kBudget.batch_slabs;
  static constexpr int kChains = kPanels == 1 ? 2 : 1;  // To hide an mma's latency.
  // The slabs that a warp waits for at a time. Scaled ones need their whole batch's largest scale.
  static constexpr int kAwaited = kIsScaled<T> ? kBatch : kBatch % 4 ? 3 : 4;
  static_assert(kBatch % kAwaited == 0);

  struct Sums {
    float values[kPanels][kTiles][kChains][4];
    // If scaled, the largest root of a scale so far in the lane's operand row.
    uint32_t roots[kTiles];
  };

 public:
  __device__ Multiplier(const Launch& launch, int warp)
      : launch_(launch),
        g_(launch.geometry),
        ring_(launch.ring<L>()),
        weights_(g_, reinterpret_cast<uint32_t*>(shared),
                 shared + Geometry::kHeadBytes + g_.sum_bytes),
        split_(warp % g_.splits),
        first_row_(warp / g_.splits * kTiles * kTileRows) {}

  template <class Args>
  __device__ void run(const Args& args) {
    int loaded = -1;
    uint32_t round = 0;
    launch_.for_each_job(args, [&](Place corner, Span span) {
      if (span.steps > 0 && corner.layer != loaded) {
        weights_.load(weights_of<L>(args, corner.layer), args.problem.pitch, launch_.rank(),
                      split_);
        loaded = corner.layer;
      }
#pragma unroll 1
      for (int step = 0; step < span.steps; ++step) multiply(round++);
    });
  }

 private:
  __device__ void multiply(uint32_t round) const {
    const std::byte* slot = ring_.slot(round);
    Sums sums = {};
    add_batch<true>(slot, split_, sums);
#pragma unroll 1
    for (int slab = split_ + kBatch * g_.splits; slab < g_.slabs; slab += kBatch * g_.splits) {
      add_batch<false>(slot, slab, sums);
    }
    store(sums);
    handover<L>(launch_, kSumsWritten).signal();
    // The fence is slow, so it goes here, where it overlaps the cells' work.
    if (ring_.starts_a_period(round - 1)) fence_acquire();
    handover<L>(launch_, kSumsRead).await(round % 2);  // Polling any sooner would only crowd L2.
  }

  // Waits for the operand of this warp's next slabs, and multiplies it.
  template <bool kFirst>
  __device__ __forceinline__ void add_batch(const std::byte* slot, int first_slab,
                                            Sums& sums) const {
    const auto slab = [&](int i) { return first_slab + i * g_.splits; };
    const int row = first_row_ + lane_group(), k = 8 * lane_in_group();
    const std::byte *values = slot + ring_.offset(row, k),
                    *scales = slot + ring_.scale_offset(row, k);
    Parcel<T, kTiles> parcels[kBatch] = {};
    const auto poll = [&](int first, auto is_wanted) {
#pragma unroll
      for (int i = first; i < kBatch; ++i) {
        parcels[i].poll(is_wanted(i), values + slab(i) * ring_.slab_bytes(),
                        scales + slab(i) * ring_.slab_scale_bytes());
      }
    };
    const auto await = [&](int first) {
      const auto is_missing = [&](int i) { return parcels[i].is_missing(); };
      const auto lacks_any = [&] {
        bool missing = false;
#pragma unroll
        for (int i = 0; i < kAwaited; ++i) missing |= is_missing(first + i);
        return __any_sync(~0u, missing);
      };
      while (lacks_any()) poll(first, is_missing);
    };

    // The first slabs are multiplied while later ones are still on their way. A branch before the
    // first wait would spoil that, since ptxas would then wait for all the loads together.
    poll(0, [&](int i) { return slab(i) < g_.slabs; });
    await(0);
    if constexpr (kIsScaled<T>) share_scale<kFirst>(parcels, sums);

#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (slab(i) >= g_.slabs) break;
      if (i > 0 && i % kAwaited == 0) await(i);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const bool is_held = kFirst && i < L::kBudget.held_slabs;
        const Piece<T> piece = is_held ? weights_.held(i, panel) : weights_.fetch(slab(i), panel);
        piece.multiply(parcels[i], sums.values[panel]);
      }
    }
  }

  // Fetches a value of row 2q + odd. Lane 4g + q has row g of the operand, but the sums of rows 2q
  // and 2q + 1.
  __device__ static float for_sums(float of_row, int odd) {
    return __shfl_sync(~0u, of_row, 4 * (2 * lane_in_group() + odd));
  }

  // Brings each row's parcels, and its sums so far, to the largest scale among them.
  template <bool kFirst>
  __device__ static void share_scale(Parcel<T, kTiles> (&parcels)[kBatch], Sums& sums) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const uint32_t before = sums.roots[tile];
      uint32_t& root = sums.roots[tile];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) root = max(root, parcels[i].roots[tile]);
      root = max(root, __shfl_xor_sync(~0u, root, 2));  // Lanes 2i and 2i + 1 already agree.

      // Roots are powers of two, so subtracting their bits divides them.
      const float inverse = __uint_as_float(2 * __float_as_uint(1.f) - root);
      const auto ratio = [&](uint32_t own) { return __uint_as_float(own) * inverse; };
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        // Multiply by the ratio twice, since its square would reach zero in float16 before the
        // values do.
        const float factor = ratio(parcels[i].roots[tile]);
        const uint32_t both = float16::pair(factor, factor);
#pragma unroll
        for (uint32_t& word : parcels[i].values[tile].words) {
          word = float16::multiply_pairs(float16::multiply_pairs(word, both), both);
        }
      }
      if constexpr (!kFirst) {
        const float factor = ratio(before) * ratio(before);
        const float factors[2] = {for_sums(factor, 0), for_sums(factor, 1)};
#pragma unroll
        for (int i = 0; i < kPanels * kChains * 4; ++i) {
          sums.values[i / 4 / kChains][tile][i / 4 % kChains][i % 4] *= factors[i % 2];
        }
      }
    }
  }

  __device__ void store(const Sums& sums) const {
    const int row = split_ * launch_.schedule.rows + first_row_ + 2 * lane_in_group();
    float* to = sums_area() + row * L::kSumPitch + 2 * lane_group();
    float of_weights[kPanels][2];
#pragma unroll
    for (int i = 0; kIsScaled<T> && i < 2 * kPanels; ++i)
      of_weights[i / 2][i % 2] = weights_.root(i / 2, i % 2);

#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const int tile = i / 2, odd = i % 2;
      const float of_row = kIsScaled<T> ? for_sums(__uint_as_float(sums.roots[tile]), odd) : 1;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const auto& chains = sums.values[panel][tile];
        const auto pair = Packed<float, 2>::from([&](int m) {
          float sum = chains[0][2 * m + odd];
          if constexpr (kChains == 2) sum += chains[1][2 * m + odd];
          const float root = kIsScaled<T> ? of_row * of_weights[panel][m] : 1;
          return sum * root * root;
        });
        pair.store(to + (tile * kTileRows + odd) * L::kSumPitch + panel * kUnits);
      }
    }
  }

  const Launch& launch_;
  const Geometry& g_;
  typename L::Ring ring_;
  Weights<L> weights_;
  int split_, first_row_;
};

// A cell thread's end of the exchange, for one job.
template <class L>
class CellPort {
  using T = typename L::T;
  static constexpr int kSent = operand_count(L::kPass, L::Cell::kGates);
  static constexpr int V = L::kThreadUnits;
  using Words = Packed<Narrow<T>, V>;

 public:
  __device__ CellPort(const Launch& launch, uint32_t first_round, int steps, int row, int unit)
      : launch_(launch),
        ring_(launch.ring<L>()),
        first_round_(first_round),
        steps_(steps),
        sums_(sums_area() + row * L::kSumPitch + unit),
        row_(row),
        k_(launch.rank() * kSent * kUnits + unit) {}

  // Nobody would read the operand after the last step, and its slot belongs to the next job.
  __device__ void send_operand(int step, int gate, const Packed<T, V>& values) const {
    if (step == steps_) return;
    if constexpr (kIsScaled<T>) {
      uint32_t largest = magnitude_bits(values[0]);
#pragma unroll
      for (int i = 1; i < V; ++i) largest = max(largest, magnitude_bits(values[i]));
#pragma unroll
      for (int lanes = 1; lanes < kUnits / V; lanes *= 2) {
        largest = max(largest, __shfl_xor_sync(~0u, largest, lanes));
      }
      const LineScale scale = scale_for(largest);
      const float factor = scale.inverse_root();
      const auto narrow = Words::from([&](int i) { return values[i] * factor * factor; });
      put(step, gate, narrow, __float_as_uint(scale.root()));
    } else {
      put(step, gate, values, 0);
    }
  }

  __device__ void operand_sent(int step) const {
    if (step > 0) handover<L>(launch_, kSumsRead).signal();
    if (step == steps_) return;
    Words empty;
#pragma unroll
    for (uint32_t& word : empty.words) word = kEmpty;
#pragma unroll
    for (int gate = 0; gate < kSent; ++gate) put(step - 2, gate, empty, kEmpty);
    if (ring_.starts_a_period(first_round_ + step)) fence_release();
  }

  __device__ void await_sums(int step) const {
    handover<L>(launch_, kSumsWritten).await((first_round_ + step) % 2);
  }

  // Adds the splits as a tree, always in the same order.
  __device__ Packed<float, V> read_sums(int, int panel) const {
    using Part = Packed<float, V>;
    const auto add = [](Part a, Part b) { return Part::from([&](int i) { return a[i] + b[i]; }); };
    const auto part = [&](int split) {
      if (split >= launch_.geometry.splits) return Part{};
      return Part::load(sums_ + split * launch_.schedule.rows * L::kSumPitch + panel * kUnits);
    };
    const auto four = [&](int i) {
      return add(add(part(i), part(i + 1)), add(part(i + 2), part(i + 3)));
    };
    return add(four(0), four(4));
  }

 private:
  __device__ void put(int step, int gate, const Words& values, uint32_t root) const {
    std::byte* slot = ring_.slot(first_round_ + step);
    const int k = k_ + gate * kUnits;
    post(values.words, slot + ring_.offset(row_, k));
    if (kIsScaled<T> && k % kUnits == 0) post({root}, slot + ring_.scale_offset(row_, k));
  }

  const Launch& launch_;
  typename L::Ring ring_;
  uint32_t first_round_;
  int steps_;
  const float* sums_;
  int row_, k_;
};

template <class L, class Args>
__global__ void __launch_bounds__(on_chip_threads(kInstructions), 1)
    wide_kernel(const __grid_constant__ Args args, const __grid_constant__ Launch launch) {
  const int warp = __shfl_sync(~0u, threadIdx.x / kWarpSize, 0);  // Tells ptxas that it is uniform.
  if (threadIdx.x == 0) {
    handover<L>(launch, kSumsWritten).set_up(kMultiplierThreads);
    handover<L>(launch, kSumsRead).set_up(launch.cell_threads<L>());
  }
  __syncthreads();
  if (warp < kMultiplierWarps) {
    sm90::grow_registers<L::kBudget.registers>();
    Multiplier<L>(launch, warp).run(args);
  } else {
    sm90::shrink_registers<256 - L::kBudget.registers>();
    if ((warp - kMultiplierWarps) * kWarpSize >= launch.cell_threads<L>()) return;
    const int row = (threadIdx.x - kMultiplierThreads) * L::kThreadUnits / kUnits;
    const int unit = threadIdx.x * L::kThreadUnits % kUnits;
    uint32_t round = 0;
    launch.for_each_job(args, [&](Place corner, Span span) {
      const Place place = {corner.layer, corner.row + row, corner.unit + unit};
      run_cells<L>(args, place, span, CellPort<L>(launch, round, span.steps, row, unit));
      round += span.steps;
    });
  }
}

}  // namespace jaxgpu::rnn::wide
