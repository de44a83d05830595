// The Hopper product's producer.
#pragma once

#include "gemm/device/gatherer.cuh"
#include "gemm/device/sm90_ring.cuh"

namespace jaxgpu::gemm {

// Calls copy(address, coordinates) for each TMA box in one half of a panel.
template <bool kKMajor, int kLines, class Copy>
__device__ void for_each_box(uint32_t panel, int half, int line, int k, int plane, int matrix,
                             Copy copy) {
  const int skipped = half * half_panel_rows(kKMajor, kLines);
  panel += skipped * kBlockBytes;
  if constexpr (kKMajor) {
    copy(panel, int4{k, line + skipped, plane, matrix});
  } else {
#pragma unroll
    for (int i = 0; i < kLines; i += 64) {
      copy(panel + i * kBlockBytes, int4{line + i, k + skipped, plane, matrix});
    }
  }
}

// One thread calls the four `request_` functions. `request_b` must come first, since it tells the
// barrier how many bytes the stage will receive.
template <class V>
__device__ void request_b(const WgmmaArgs& args, const Ring<V>& ring, Corner tile, int k) {
  const auto load = [&](uint32_t to, int4 at) { sm90::load_box(to, args.b, at, ring.full()); };
  const auto share = [&](uint32_t to, int4 at) {
    sm90::load_box_for_both(to, args.b, at, ring.full());
  };

  sm90::mbarrier_arrive_expecting(ring.full(), V::kStageBytes - (V::kGathers ? V::kBStart : 0));
#pragma unroll
  for (int plane = 0; plane < V::F::kPlanes; ++plane) {
    const auto request = [&](int half, auto copy) {
      for_each_box<V::kBKMajor, V::kColumns>(ring.stage() + V::kBStart + plane * V::kBPlaneBytes,
                                             half, tile.column, k, plane,
                                             args.product.b.index(tile.batch), copy);
    };
    if (args.schedule.cluster == 2) {
      request(blockIdx.x % 2, share);
    } else {
      request(0, load);
      request(1, load);
    }
  }
}

template <class V>
__device__ void request_a(const WgmmaArgs& args, const Ring<V>& ring, Corner tile, int k) {
  const auto load = [&](uint32_t to, int4 at) { sm90::load_box(to, args.a, at, ring.full()); };
#pragma unroll
  for (int i = 0; i < 2 * V::F::kPlanes; ++i) {
    const int plane = i / 2, half = i % 2;
    for_each_box<V::kAKMajor, V::kRows>(ring.stage() + plane * V::kAPlaneBytes, half, tile.row, k,
                                        plane, args.product.a.index(tile.batch), load);
  }
}

// Rows past the last get other pixels, or zeros. Their results are never stored.
template <class V>
__device__ void request_patches(const WgmmaArgs& args, const Ring<V>& ring, Corner tile, int k) {
  const Patches& patches = args.product.patches;
  const int row = min(tile.row, args.product.m() - 1);
  const Patches::Place origin = patches.origin(row), tap = patches.tap(k);
#pragma unroll
  for (int plane = 0; plane < V::F::kPlanes; ++plane) {
    const int image = plane * patches.images() + patches.image_of(row);
    sm90::load_pixels(ring.stage() + plane * V::kAPlaneBytes, args.a,
                      {tap.channel, origin.x, origin.y, image}, tap.x, tap.y, ring.full());
  }
}

// Like `request_patches`, but transposed: each 64 rows are channels of one tap. A k past the last
// is multiplied by zeros in B.
template <class V>
__device__ void request_taps(const WgmmaArgs& args, const Ring<V>& ring, Corner tile, int k) {
  const Patches& patches = args.product.patches;
  const Patches::Place origin = patches.origin(k);
#pragma unroll
  for (int i = 0; i < V::kRows; i += 64) {
    const Patches::Place tap = patches.tap(min(tile.row + i, args.product.m() - 64));
#pragma unroll
    for (int plane = 0; plane < V::F::kPlanes; ++plane) {
      const int image = plane * patches.images() + patches.image_of(k);
      sm90::load_pixels(ring.stage() + plane * V::kAPlaneBytes + i * kBlockBytes, args.a,
                        {tap.channel, origin.x, origin.y, image}, tap.x, tap.y, ring.full());
    }
  }
}

// Calls visit(k) for each stage of a tile, once the ring has room for it.
template <class V, class Visit>
__device__ void for_each_free_stage(const Product& p, Ring<V>& ring, Corner tile, Visit visit) {
  const int end = tile.first_k(p) + tile.depth(p);
  for (int k = tile.first_k(p); k < end; k += V::kStageDepth, ring.advance()) {
    ring.wait_until_empty();
    visit(k);
  }
}

// All of the block's first warpgroup calls this.
template <class V>
__device__ void produce(const WgmmaArgs& args, Ring<V> ring, int warp) {
  const Product& p = args.product;
  if constexpr (V::kGathers) {
    constexpr int kWarpRows = V::kRows / 4;
    using WarpGatherer =
        Gatherer<typename V::F, kWarpRows, kBlockBytes, V::kMovesRegisters ? 16 : 64>;
    WarpGatherer gatherer(p, ring.end() + warp * WarpGatherer::kTableBytes);
    for_each_tile<V>(args, [&](Corner tile) {
      gatherer.start(tile.batch, tile.row + warp * kWarpRows);
      for_each_free_stage(p, ring, tile, [&](int k) {
        // The warps take turns to request B, since that takes as long as much of the gathering.
        if (threadIdx.x == k / V::kStageDepth % 4 * kWarpSize) request_b(args, ring, tile, k);
        __syncwarp();
        const uint32_t rows = ring.stage() + warp * kWarpRows * kBlockBytes;
        gatherer.fetch(k, [&](int plane, int row, int byte) {
          return rows + plane * V::kAPlaneBytes + sm90::swizzled(row, byte);
        });
        if (!gatherer.is_asynchronous()) return sm90::mbarrier_arrive(ring.full());
        arrive_after_copies(ring.full());
      });
    });
    wait_for_all_copies();
  } else if (threadIdx.x == 0) {
    for_each_tile<V>(args, [&](Corner tile) {
      for_each_free_stage(p, ring, tile, [&](int k) {
        request_b(args, ring, tile, k);
        if (!p.gathers) return request_a(args, ring, tile, k);
        V::kAKMajor ? request_patches(args, ring, tile, k) : request_taps(args, ring, tile, k);
      });
    });
  }
  __syncwarp();
}

}  // namespace jaxgpu::gemm
