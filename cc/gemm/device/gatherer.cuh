// Loads a convolution's A into shared memory, for either tensor-core kernel.
#pragma once

#include "common/device/copies.cuh"
#include "gemm/device/problem.h"

namespace jaxgpu::gemm {

// One warp's share of the work: in each stage, kLineBytes of each of kRows rows.
//
// A lane keeps to one k, so it finds its tap once a stage. It reads the rows' origins from a table
// in shared memory, which the warp fills once a tile. Neighbouring taps read much the same pixels,
// so loads go through L1. Values that cp.async cannot move take up to kRegisters at a time.
template <class F, int kRows, int kLineBytes, int kRegisters = 16>
class Gatherer {
  using T = typename F::T;
  using Place = Patches::Place;
  static_assert(kRows <= kWarpSize);

 public:
  static constexpr int kTableBytes = kRows * sizeof(Place);

  __device__ Gatherer(const Product& product, uint32_t table)
      : p_(product), origins_(static_cast<Place*>(__cvta_shared_to_generic(table))) {}

  __device__ void start(int batch, int first_row) {
    images_ = p_.a.matrix(batch);
    __syncwarp();
    if (lane() < kRows) origins_[lane()] = p_.patches.origin(first_row + lane());
    __syncwarp();
  }

  // Whether `fetch` uses cp.async, which cannot move less than 4 bytes.
  __device__ bool is_asynchronous() const { return pixel_bytes() % 4 == 0; }

  // `to(plane, row, byte)` is a shared-memory address. A piece must not straddle two pixels.
  template <class To>
  __device__ void fetch(int first_k, To to) const {
    if (pixel_bytes() % 16 == 0) return copy_pieces<16>(first_k, to);
    if (pixel_bytes() % 8 == 0) return copy_pieces<8>(first_k, to);
    if constexpr (sizeof(T) == 2) {
      if (!is_asynchronous()) return load_pairs(first_k, to);
    }
    copy_pieces<4>(first_k, to);
  }

 private:
  __device__ static int lane() { return threadIdx.x % kWarpSize; }
  __device__ uint32_t pixel_bytes() const { return p_.patches.channels() * sizeof(T); }

  __device__ const T* source(int plane, const Place& origin, const Place& tap) const {
    return p_.patches.address<T>(images_ + plane * p_.a.plane_stride, origin, tap);
  }

  template <int kBytes, class To>
  __device__ void copy_pieces(int first_k, To to) const {
    constexpr int kAcross = kLineBytes / kBytes, kDown = kWarpSize / kAcross;
    constexpr int kBatch = std::min(kRows / kDown, 8);  // The table is read ahead of the copies.
    const int byte = lane() % kAcross * kBytes;
    const Place tap = p_.patches.tap(first_k + byte / sizeof(T));
#pragma unroll 1
    for (int done = 0; done < kRows; done += kBatch * kDown) {
      const int first = done + lane() / kAcross;
      Place origins[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) origins[i] = origins_[first + i * kDown];
#pragma unroll
      for (int i = 0; i < kBatch * F::kPlanes; ++i) {
        const int j = i / F::kPlanes, plane = i % F::kPlanes;
        copy_or_zero<kBytes, true>(p_.patches.is_inside(origins[j], tap),
                                   to(plane, first + j * kDown, byte),
                                   source(plane, origins[j], tap));
      }
    }
  }

  // For an odd number of 16-bit channels: by way of registers, one value at a time.
  template <class To>
  __device__ void load_pairs(int first_k, To to) const {
    constexpr int kAcross = kLineBytes / 4, kDown = kWarpSize / kAcross;
    constexpr int kBatch = std::min(kRegisters / 2 / F::kPlanes, kRows / kDown);
    const int k = lane() % kAcross * 2;
    const Place taps[2] = {p_.patches.tap(first_k + k), p_.patches.tap(first_k + k + 1)};
#pragma unroll 1
    for (int done = 0; done < kRows; done += kBatch * kDown) {
      const int first = done + lane() / kAcross;
      uint32_t values[kBatch * F::kPlanes][2];
#pragma unroll
      for (int i = 0; i < 2 * kBatch * F::kPlanes; ++i) {
        const Place origin = origins_[first + i / 2 / F::kPlanes * kDown], &tap = taps[i % 2];
        values[i / 2][i % 2] = load_half_or_zero(p_.patches.is_inside(origin, tap),
                                                 source(i / 2 % F::kPlanes, origin, tap));
      }
#pragma unroll
      for (int i = 0; i < kBatch * F::kPlanes; ++i) {
        const uint32_t address = to(i % F::kPlanes, first + i / F::kPlanes * kDown, 2 * k);
        *static_cast<uint32_t*>(__cvta_shared_to_generic(address)) = values[i][0] | values[i][1]
                                                                                        << 16;
      }
    }
  }

  const Product& p_;
  Place* origins_;
  const std::byte* images_;
};

}  // namespace jaxgpu::gemm
