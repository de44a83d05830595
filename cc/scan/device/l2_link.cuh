// The link through L2. Every word is posted beside the number of its step, in one 64-bit access,
// and readers poll the words themselves. So there is no flag, no fence and no barrier between
// blocks. Posts always have two slots, which is enough for the reason in parcel.cuh.
#pragma once

#include "scan/device/parcel.cuh"

namespace jaxgpu::scan {

template <class Team, int kTeamBytes>
class L2Link {
 public:
  __device__ explicit L2Link(const Arguments& a)
      : posts_(static_cast<std::byte*>(a.posts) +
               int64_t{kTeamBytes} * (blockIdx.x / Team::kBlocks)) {}

  __device__ void close() const {}

  template <class... Parcels>
  __device__ void send(int, int step) const {
    (send_one<Parcels>(step), ...);
  }

  // `place` is in the receiver's inbox, in an even step.
  template <class P>
  __device__ void scatter(int, int step, bool exists, int receiver, int place,
                          const Packed<float, 4>& piece) const {
    if (!exists) return;
    const uint32_t quad = uint32_t(place - P::own(0)) / sizeof(piece);
    Post* to = post<P>(step, P::me(), receiver, quad / 8 * 16 + quad % 8);
    write(to, step, piece.words[0], piece.words[1]);
    write(to + 8, step, piece.words[2], piece.words[3]);
  }

  template <class... Parcels>
  __device__ void receive(int, int step) const {
    collect<Parcels...>(step);
    __syncthreads();
  }

 private:
  using Pair = Packed<float, 2>;
  struct Post {
    uint64_t first, second;
  };
  // The most loads that a thread has in flight for one parcel.
  static constexpr int kMostInFlight = 8;

  __device__ static uint32_t tag(int step) { return step + 1; }

  template <class P>
  static constexpr uint32_t kPairs = P::kChunkBytes / sizeof(Pair);

  // Eight scattered pieces post their first halves side by side, and then their second halves. So
  // every store fills whole sectors.
  template <class P>
  __device__ static uint32_t pair_in(uint32_t post) {
    return P::kIsScattered ? post / 16 * 16 + post % 8 * 2 + post / 8 % 2 : post;
  }

  // A parcel's posts are [slot][sender's rank][receiver, if chunks differ][pair].
  template <class P>
  __device__ Post* post(int step, int sender, int receiver, int pair) const {
    constexpr int kChunks = P::kIsScattered ? P::kReach : 1;
    const int rank = (step & 1) * Team::kBlocks + P::first_rank() + sender;
    const int chunk = rank * kChunks + (P::kIsScattered ? receiver : 0);
    return reinterpret_cast<Post*>(posts_ + P::kPosts) + (chunk * kPairs<P> + pair);
  }

  __device__ static void write(Post* to, int step, uint32_t first, uint32_t second) {
    const uint64_t high = uint64_t{tag(step)} << 32;
    asm volatile("st.relaxed.gpu.global.v2.b64 [%0], {%1,%2};" ::"l"(to), "l"(high | first),
                 "l"(high | second)
                 : "memory");
  }

  template <class P>
  __device__ void send_one(int step) const {
    if constexpr (!P::kIsScattered) {
#pragma unroll 4
      for (uint32_t first = 0; first < kPairs<P>; first += Team::kThreads) {
        const uint32_t i = first + threadIdx.x;
        if (i >= kPairs<P>) break;
        const Pair pair = shared_at<Pair>(P::own(step) + i * sizeof(Pair));
        write(post<P>(step, P::me(), 0, i), step, pair.words[0], pair.words[1]);
      }
    }
  }

  // The loads that a thread has in flight for one parcel.
  template <class P>
  struct Batch {
    static constexpr uint32_t kAll = kPairs<P> * P::kSenders;
    static constexpr int kSize = std::min<int>(ceil_div(kAll, Team::kThreads), kMostInFlight);
    Post posts[kSize];
  };

  // A thread with nothing left to fetch asks for the last post again.
  template <class P>
  __device__ Batch<P> fetch(int step, uint32_t first) const {
    Batch<P> batch;
#pragma unroll
    for (int n = 0; n < batch.kSize; ++n) {
      const uint32_t i = std::min(first + n * Team::kThreads + threadIdx.x, batch.kAll - 1);
      const Post* from = post<P>(step, P::partner(i / kPairs<P>), P::me(), i % kPairs<P>);
      asm volatile("ld.relaxed.gpu.global.v2.b64 {%0,%1}, [%2];"
                   : "=l"(batch.posts[n].first), "=l"(batch.posts[n].second)
                   : "l"(from)
                   : "memory");
    }
    return batch;
  }

  template <class P>
  __device__ void deliver(Batch<P> batch, int step, uint32_t first) const {
    const auto has_arrived = [&] {
      bool all = true;
#pragma unroll
      for (const Post& p : batch.posts)
        all &= p.first >> 32 == tag(step) & p.second >> 32 == tag(step);
      return all;
    };
    while (!has_arrived()) batch = fetch<P>(step, first);
#pragma unroll
    for (int n = 0; n < batch.kSize; ++n) {
      const uint32_t i = first + n * Team::kThreads + threadIdx.x;
      const int to =
          P::chunk(step, P::partner(i / kPairs<P>)) + pair_in<P>(i % kPairs<P>) * sizeof(Pair);
      const Post& p = batch.posts[n];
      if (i < batch.kAll) shared_at<Pair>(to) = {uint32_t(p.first), uint32_t(p.second)};
    }
  }

  // The first loads of all parcels are in flight together. A warp skips a parcel it has no part in.
  template <class P, class... Rest>
  __device__ void collect(int step) const {
    constexpr uint32_t kAll = Batch<P>::kAll, kStride = Batch<P>::kSize * Team::kThreads;
    const bool takes_part = threadIdx.x < round_up(kAll, kWarpSize);
    Batch<P> batch;
    if (takes_part) batch = fetch<P>(step, 0);
    if constexpr (sizeof...(Rest) > 0) collect<Rest...>(step);
    if (takes_part) deliver<P>(batch, step, 0);
#pragma unroll 1
    for (uint32_t first = kStride; first < kAll; first += kStride) {
      deliver<P>(fetch<P>(step, first), step, first);
    }
  }

  std::byte* posts_;
};

}  // namespace jaxgpu::scan
