// The link within a cluster. A block stores its chunks straight into the others' inboxes, and each
// store counts its bytes on the receiver's mbarrier.
#pragma once

#include "common/device/sm90.cuh"
#include "scan/device/parcel.cuh"

namespace jaxgpu::scan {

// Shared memory starts with two mbarriers for each exchange, which even and odd steps take in turn.
template <class Team, int kClusterBlocks, int kExchanges>
class ClusterLink {
 public:
  __device__ explicit ClusterLink(const Arguments&) {
    for (int i = threadIdx.x; i < 2 * kExchanges; i += Team::kThreads) {
      sm90::mbarrier_init(address(8 * i), 1);
    }
    sm90::mbarrier_init_fence();
    sm90::cluster_sync();
  }

  // No block may leave while a store to or from it is in flight.
  __device__ void close() const { sm90::cluster_sync(); }

  // Threads copy a chunk in pieces of 16 bytes. A route says where one piece goes in an even step.
  template <class P>
  struct Route {
    static constexpr uint32_t kPieces = P::kChunkBytes / 16;
    static constexpr uint32_t kAll = P::kIsScattered ? 0 : kPieces * P::kSenders;
    int place, block;

    template <bool kPin>
    __device__ static Route of(uint32_t piece) {
      if constexpr (P::kIsScattered) return {};
      return {pinned<kPin>(P::own(0) + piece % kPieces * 16),
              pinned<kPin>(first_block<P>() + P::partner(piece / kPieces))};
    }
  };

  // Each route is that of the thread's first piece.
  template <class... Parcels>
  __device__ void send(int exchange, int step, const Route<Parcels>&... routes) const {
    const uint32_t barrier = mbarrier(exchange, step);
    (send_one(routes, barrier, step), ...);
    if (threadIdx.x == Team::kThreads - 1) {
      sm90::mbarrier_arrive_expecting(barrier, ((Parcels::kSenders * Parcels::kChunkBytes) + ...));
    }
  }

  // `place` is in the receiver's inbox, in an even step.
  template <class P>
  __device__ void scatter(int exchange, int step, bool exists, int receiver, int place,
                          const Packed<float, 4>& piece) const {
    sm90::send_if(exists, piece, first_block<P>() + receiver, address(place + P::slot(step)),
                  mbarrier(exchange, step));
  }

  template <class... Parcels>
  __device__ void receive(int exchange, int step) const {
    sm90::mbarrier_wait(mbarrier(exchange, step), step >> 1 & 1);
  }

 private:
  __device__ static uint32_t address(int offset) {
    return shared_address(&shared_at<std::byte>(0)) + offset;
  }
  template <class P>
  __device__ static int first_block() {
    return P::kReach == kClusterBlocks ? 0 : P::first_rank() % kClusterBlocks;
  }
  __device__ static uint32_t mbarrier(int exchange, int step) {
    return address(16 * exchange + 8 * (step & 1));
  }

  template <class P>
  __device__ static void send_one(const Route<P>& first, uint32_t barrier, int step) {
#pragma unroll 4
    for (int start = 0; start < int{first.kAll}; start += Team::kThreads) {
      const uint32_t i = start + threadIdx.x;
      const Route<P> route = start == 0 ? first : Route<P>::template of<false>(i);
      const int place = route.place + P::slot(step);
      const auto piece = shared_at<Packed<float, 4>>(place);
      sm90::send_if(i < first.kAll, piece, route.block, address(place), barrier);
    }
  }
};

}  // namespace jaxgpu::scan
