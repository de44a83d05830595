// The Hopper product's consumers: each warpgroup multiplies 64 rows of a tile, and stores them.
#pragma once

#include "common/device/wgmma.cuh"
#include "gemm/device/sm90_ring.cuh"

namespace jaxgpu::gemm {

template <class V>
class Consumer {
  using T = typename V::T;
  using Sums = Strip<V::kColumns>;

 public:
  // `warp` counts from the first consumer's first.
  __device__ Consumer(const WgmmaArgs& args, Ring<V> ring, uint32_t shared, int warp)
      : args_(args), ring_(ring), warp_(warp), buffer_(shared + warp * 2 * kOutputBufferBytes) {}

  __device__ void run() {
    const Product& p = args_.product;
    for_each_tile<V>(args_, [&](Corner corner) {
      Sums strip = {};
      sm90::pin(strip.sums);
      const int stages = ceil_div(corner.depth(p), V::kStageDepth);
      if constexpr (V::F::kTwoPieces) {
        multiply_pieces(strip.sums, stages);
      } else {
        multiply(strip.sums, stages);
      }

      corner.row += 16 * warp_;
      if (corner.row >= p.m()) return;
      strip.template finish<typename V::F>(p, corner);
      with_result_type<typename V::F>(p, [&](auto out) {
        if (args_.has_c_map) return store_by_tma<decltype(out)>(strip, corner);
        strip.template store<decltype(out)>(p, corner);
      });
    });
    if (lane() == 0) sm90::wait_for_stores<0>();
  }

 private:
  __device__ static int lane() { return threadIdx.x % kWarpSize; }

  __device__ auto a(int plane, int step) const {
    const uint32_t panel = ring_.stage() + warp_ / 4 * kGroupRows * kBlockBytes;
    return sm90::Descriptor<V::kAKMajor>(panel).at(plane * V::kAPlaneBytes, step);
  }
  __device__ auto b(int plane, int step) const {
    const int panel = V::kBStart + plane * V::kBPlaneBytes;
    return sm90::Descriptor<V::kBKMajor>(ring_.stage()).at(panel, step);
  }

  __device__ void wait_for_stage() const {
    ring_.wait_until_full();
    if constexpr (V::kGathers) sm90::fence_for_copy();
  }

  // Frees a stage in every block of the cluster: lane r arrives on block r's barrier.
  __device__ void release_if(bool condition, uint32_t empty) const {
    sm90::mbarrier_arrive_in_block_if(condition && lane() < args_.schedule.cluster, empty, lane());
  }

  // One stage's products stay in flight while the next one's are issued.
  __device__ void multiply(float (&sums)[Sums::kSize], int stages) {
    uint32_t previous = 0;
    for (int stage = 0; stage < stages; ++stage) {
      wait_for_stage();
      sm90::wgmma_fence();
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        sm90::wgmma<T>(sums, a(0, step), b(0, step), true);
      }
      sm90::wgmma_commit();
      sm90::wgmma_wait<1>();
      release_if(stage > 0, previous);
      previous = ring_.empty();
      ring_.advance();
    }
    sm90::wgmma_wait<0>();
    sm90::pin(sums);
    release_if(true, previous);
  }

  // Tensor cores truncate their sums, so the main product is summed there only in short runs. Each
  // run is added to the total while the cross products, which are too small for truncation to
  // matter, keep the tensor cores busy.
  __device__ void multiply_pieces(float (&total)[Sums::kSize], int stages) {
    float part[Sums::kSize], cross[Sums::kSize] = {};
    sm90::pin(cross);

    uint32_t previous = 0;
    for (int stage = 0; stage < stages; ++stage) {
      wait_for_stage();
#pragma unroll
      for (int first = 0; first < kSteps; first += V::kRun) {
        sm90::wgmma_fence();
#pragma unroll
        for (int step = first; step < first + V::kRun; ++step) {
          sm90::wgmma<T>(part, a(0, step), b(0, step), step > first);
        }
        sm90::wgmma_commit();
#pragma unroll
        for (int step = first; step < first + V::kRun; ++step) {
          sm90::wgmma<T>(cross, a(0, step), b(1, step), true);
          sm90::wgmma<T>(cross, a(1, step), b(0, step), true);
        }
        sm90::wgmma_commit();
        sm90::wgmma_wait<1>();
        sm90::pin(part);
        if (first == 0) release_if(stage > 0, previous);
#pragma unroll
        for (int i = 0; i < Sums::kSize; ++i) total[i] += part[i];
        sm90::pin(total);
      }
      previous = ring_.empty();
      ring_.advance();
    }
    sm90::wgmma_wait<0>();
    sm90::pin(cross);
    release_if(true, previous);
#pragma unroll
    for (int i = 0; i < Sums::kSize; ++i) total[i] = join_sums(total[i], cross[i]);
  }

  // Each warp sends its own 16 rows, 128 bytes of them at a time, so warps never wait for each
  // other.
  template <class Out>
  __device__ void store_by_tma(const Sums& strip, Corner corner) {
    constexpr int kBoxColumns = kBlockBytes / sizeof(Out);
#pragma unroll
    for (int first = 0; first < V::kColumns; first += kBoxColumns) {
      if (lane() == 0) sm90::wait_for_stores<1>();
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kBoxColumns / 4; ++i) {
        const int j = i / 2, h = i % 2;
        store_shared_if(true, strip.template pair<Out>(first / 8 + j, h),
                        buffer_ + sm90::swizzled(Sums::row(h), Sums::column(j) * sizeof(Out)));
      }
      sm90::fence_for_copy();
      __syncwarp();
      if (lane() == 0) {
        const int4 at = {corner.column + first, corner.row, corner.c_matrix(args_.product), 0};
        sm90::store_box(args_.c, at, buffer_);
      }
      buffer_ += second_buffer_ ? -kOutputBufferBytes : kOutputBufferBytes;
      second_buffer_ = !second_buffer_;
    }
  }

  const WgmmaArgs& args_;
  Ring<V> ring_;
  int warp_;
  uint32_t buffer_;
  bool second_buffer_ = false;
};

}  // namespace jaxgpu::gemm
