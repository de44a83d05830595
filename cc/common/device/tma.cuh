// Hopper's tensor copies, for four-dimensional arrays and the 128-byte swizzle.
#pragma once

#include "common/device/tensor_map.h"

namespace jaxgpu::sm90 {

// Where a byte of a box lies in shared memory.
__device__ __forceinline__ uint32_t swizzled(int row, int byte) {
  return row * 128 + (byte ^ row % 8 * 16);
}

// Loads the box at `at`, and counts its bytes on `barrier`.
__device__ __forceinline__ void load_box(uint32_t to, const TensorMap& map, int4 at,
                                         uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2,%3,%4,%5}], [%6];" ::"r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier)
      : "memory");
}

// The same, into both blocks of a cluster of two.
__device__ __forceinline__ void load_box_for_both(uint32_t to, const TensorMap& map, int4 at,
                                                  uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2,%3,%4,%5}], [%6], %7;" ::"r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier), "h"(uint16_t{0b11})
      : "memory");
}

// An im2col load: walks on from the pixel at `at`, and loads the pixel at offset (x, y) from each.
__device__ __forceinline__ void load_pixels(uint32_t to, const TensorMap& map, int4 at, uint16_t x,
                                            uint16_t y, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2,%3,%4,%5}], [%6], {%7,%8};" ::"r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier), "h"(x), "h"(y)
      : "memory");
}

// Lets the copy engine, and wgmma, see the writes to shared memory that this thread can see.
__device__ __forceinline__ void fence_for_copy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// The same for global memory.
__device__ __forceinline__ void fence_global_for_copy() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

// Stores a box, less whatever lies past an edge.
__device__ __forceinline__ void store_box(const TensorMap& map, int4 at, uint32_t from) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1,%2,%3,%4}], [%5];"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(from)
      : "memory");
}

// Waits until all but the last kPending of this thread's stores have been read from shared memory.
template <int kPending>
__device__ __forceinline__ void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

}  // namespace jaxgpu::sm90
