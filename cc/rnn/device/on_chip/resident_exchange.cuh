// The links within a block and within a cluster, by which the resident kernel's two kinds of warp
// hand each other data.
//
// In every round, cell warps send a tile's operand to the multiplier warps, which send sums back.
// Each transfer has a `Handover` in the receiver's block, which that block's own senders signal. A
// store that crosses the cluster counts its bytes on the same mbarrier, so a block waits only for
// another block's data, and never for its threads.
//
// Two stages are enough. To send in round r + 2, a warp needs round r + 1's reply from every block
// that it sends to, and each of them sent that only after all its warps had read round r.
#pragma once

#include "rnn/device/on_chip/handover.cuh"
#include "rnn/device/on_chip/resident_tiling.h"
#include "rnn/device/slab.cuh"

namespace jaxgpu::rnn {

// A tiling's geometry for one cell, dtype and pass, as constants that device code can use.
template <class Cell_, class T_, Pass kPass_, int kTiling, Arithmetic kArithmetic>
struct Layout {
  using Cell = Cell_;
  using T = T_;
  static constexpr Pass kPass = kPass_;
  static constexpr bool kIsExact = kArithmetic != Arithmetic::kTensorCore;
  static constexpr bool kByFma = kArithmetic == Arithmetic::kFma;
  static constexpr int kUnits = kTilings[kTiling].units;
  static constexpr int kThreadUnits = kTilings[kTiling].thread_units, kStepsAhead = 1;
  static constexpr Geometry kGeometry = geometry(kTilings[kTiling], kPass, Cell::kGates, sizeof(T));
  static constexpr int kBlocks = kGeometry.blocks;
  static constexpr bool kClustered = kBlocks > 1;

  // Registers per thread. Where warps can trade registers, a multiplier and a cell thread have 256
  // between them. When the weights need many, a cell thread gets only kLeanCellRegisters.
  static constexpr int kWeightRegisters = 16 * kGeometry.warp_panels * kGeometry.held_slabs;
  static constexpr int kLeanCellRegisters =
      (kThreadUnits == 2 ? 88 : 96) + (kPass == Pass::kBackward ? 8 : 0);
  static constexpr int kMultiplierRegisters =
      kInstructions.can_move_registers()
          ? std::clamp(kWeightRegisters + (kIsExact ? 72 : 48), 128, 256 - kLeanCellRegisters)
          : kUnmovedRegisters;
  static constexpr int kCellRegisters = 256 - kMultiplierRegisters;
};

// One tile in one round.
struct Turn {
  int tile;
  int round;
};

// The stages and their barriers. A stage is two mbarriers, the operand as [slab][row][64 bytes],
// and the sums as [part][row][m].
template <class L>
class Exchange {
 protected:
  using T = typename L::T;
  static constexpr Geometry kG = L::kGeometry;
  static constexpr int kOperandStart = Geometry::kBarrierBytes;
  static constexpr int kSumsStart = kOperandStart + kG.operand_bytes;
  static constexpr int kStageBytes = kSumsStart + kG.sum_bytes;
  static_assert(kStageBytes % 128 == 0);

 public:
  // Collective: every thread of the cluster must get here.
  __device__ Exchange(uint32_t stages, const Schedule& schedule)
      : stages_(keep_in_register(stages)),
        threads_((kG.multipliers + schedule.tile_warps) * kWarpSize),
        remote_bytes_(L::kBlocks * schedule.rows * L::kUnits *
                      (kG.remote_operand ? sizeof(T) : sizeof(float))) {
    for (int i = 0; threadIdx.x == 0 && i < 2 * schedule.tiles; ++i) {
      handover({i / 2, i % 2}, kOperand).set_up(schedule.tile_warps * kWarpSize);
      handover({i / 2, i % 2}, kSums).set_up(kG.multipliers * kWarpSize);
    }
    if constexpr (L::kClustered) {
      sm90::mbarrier_init_fence();
      sm90::cluster_sync();
    } else {
      __syncthreads();
    }
  }

  // Collective: no block may leave while a store to or from it is in flight.
  __device__ void close() const {
    if constexpr (L::kClustered) sm90::cluster_sync();
  }

 protected:
  enum Parcel { kOperand, kSums };

  __device__ static constexpr bool is_remote(Parcel parcel) {
    return parcel == kOperand ? kG.remote_operand : kG.remote_sums;
  }

  __device__ static int stage(Turn turn) {
    return (2 * turn.tile + (turn.round & 1)) * kStageBytes;
  }
  __device__ uint32_t mbarrier(Turn turn, Parcel parcel) const {
    return stages_ + stage(turn) + 8 * parcel;
  }
  __device__ Handover handover(Turn turn, Parcel parcel) const {
    return {mbarrier(turn, parcel), threads_};
  }

  __device__ static constexpr int operand_offset(int row, int k) {
    return kOperandStart + (k / kSlabSize<T> * kTileRows + row) * kSlabBytes +
           k % kSlabSize<T> * sizeof(T);
  }

  __device__ static constexpr int sum_offset(int part, int row, int m) {
    return kSumsStart + ((part * kTileRows + row) * kG.sum_pitch + m) * sizeof(float);
  }

  // One of the senders, the leader, says how many bytes the cluster owes this block.
  template <Parcel kParcel>
  __device__ void signal(Turn turn, bool leader) const {
    if constexpr (is_remote(kParcel)) {
      sm90::mbarrier_arrive_expecting(mbarrier(turn, kParcel), leader ? remote_bytes_ : 0);
    } else {
      handover(turn, kParcel).signal();
    }
  }

  template <Parcel kParcel>
  __device__ void await(Turn turn) const {
    handover(turn, kParcel).await(turn.round >> 1 & 1);
  }

  uint32_t stages_;
  int threads_, remote_bytes_;
};

// A cell thread's end of the link. `row` is its row of the tile, and `unit` its first unit in the
// block.
template <class L>
class CellPort : Exchange<L> {
  using Base = Exchange<L>;
  using Base::kG;
  using typename Base::T;
  static constexpr int V = L::kThreadUnits;

 public:
  __device__ CellPort(const Base& exchange, int rank, int tile, int row, int unit)
      : Base(exchange), tile_(tile), leader_(row == 0 && unit == 0) {
    const int k = unit + (L::kPass == Pass::kForward ? rank * L::kUnits : 0);
    operand_ = keep_in_register(this->stages_ + Base::operand_offset(row, k));
    sums_ = keep_in_register(this->stages_ + Base::sum_offset(0, row, unit));
  }

  // Going forward the operand is h, and `gate` is 0.
  __device__ void send_operand(int round, int gate, const Packed<T, V>& values) const {
    const Turn turn = {tile_, round};
    const uint32_t to = operand_ + Base::stage(turn) +
                        (Base::operand_offset(0, gate * L::kUnits) - Base::kOperandStart);
    const auto rounded = L::kIsExact ? values : round_for_mma(values);
    if constexpr (kG.remote_operand) {
#pragma unroll
      for (int block = 0; block < L::kBlocks; ++block) {
        sm90::send_if(true, rounded, block, to, this->mbarrier(turn, Base::kOperand));
      }
    } else {
      store_shared_if(true, rounded, to);
    }
  }

  __device__ void operand_sent(int round) const {
    this->template signal<Base::kOperand>({tile_, round}, leader_);
  }

  __device__ void await_sums(int round) const { this->template await<Base::kSums>({tile_, round}); }

  // Adds the parts as a tree, always in the same order. Going back, `gate` is 0.
  template <int kParts = kG.sum_parts>
  __device__ Packed<float, V> read_sums(int round, int gate, int first_part = 0) const {
    if constexpr (kParts == 1) {
      const int offset = Base::sum_offset(first_part, 0, gate * L::kUnits) - Base::kSumsStart;
      return load_shared<float, V>(sums_ + Base::stage({tile_, round}) + offset);
    } else {
      const auto a = read_sums<kParts / 2>(round, gate, first_part);
      const auto b = read_sums<kParts - kParts / 2>(round, gate, first_part + kParts / 2);
      return Packed<float, V>::from([&](int i) { return a[i] + b[i]; });
    }
  }

 private:
  int tile_;
  bool leader_;
  uint32_t operand_, sums_;
};

// A multiplier thread's end of the link. Slabs and panels are counted from the warp's first.
template <class L>
class MultiplierPort : Exchange<L> {
  using Base = Exchange<L>;
  using Base::kG;
  using typename Base::T;

 public:
  __device__ MultiplierPort(const Base& exchange, int rank, int rows, int first_panel, int split)
      : Base(exchange), rows_(rows), first_m_(first_panel * kPanelSize) {
    const int k = split * kG.warp_slabs * kSlabSize<T> + lane_in_group() * kChunkSize<T>;
    const int m = (kG.remote_sums ? first_m_ % L::kUnits : first_m_) + 4 * lane_group();
    const int row = L::kByFma ? 0 : lane_group();
    operand_ = keep_in_register(this->stages_ + Base::operand_offset(row, k));
    sums_ = keep_in_register(
        this->stages_ + Base::sum_offset(kG.remote_sums ? rank : split, 2 * lane_in_group(), m));
  }

  __device__ void await_operand(Turn turn) const { this->template await<Base::kOperand>(turn); }

  // Rows that the tile lacks hold garbage, which reaches only their own sums. Those are not sent.
  __device__ auto read_operand(Turn turn, int slab) const {
    const auto read = [&](int row) {
      return load_shared<T, kChunkSize<T>>(operand_ + Base::stage(turn) +
                                           (slab * kTileRows + row) * kSlabBytes);
    };
    if constexpr (L::kByFma) {
      return FmaPanelSums::Operand{{read(0), read(1)}};
    } else {
      return read(0);
    }
  }

  template <class Sums>
  __device__ void send_sums(Turn turn, int panel, const Sums& sums) const {
    const int m = panel * kPanelSize;
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      const bool wanted = 2 * lane_in_group() + odd < rows_;
      const uint32_t to = sums_ + Base::stage(turn) + odd * kG.sum_pitch * sizeof(float);
      if constexpr (kG.remote_sums) {
        const int owner = (first_m_ + m) / L::kUnits;
        sm90::send_if(wanted, sums.row(odd), owner, to, this->mbarrier(turn, Base::kSums));
      } else {
        store_shared_if(wanted, sums.row(odd), to + m * sizeof(float));
      }
    }
  }

  __device__ void sums_sent(Turn turn) const {
    this->template signal<Base::kSums>(turn, threadIdx.x == 0);
  }

 private:
  int rows_, first_m_;
  uint32_t operand_, sums_;
};

}  // namespace jaxgpu::rnn
