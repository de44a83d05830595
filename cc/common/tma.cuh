// Hopper's tensor copies, for four-dimensional arrays and the 128-byte swizzle.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>
#include <cuda_runtime.h>

#include <array>
#include <cstdint>

#include "common/dtype.h"
#include "common/status.h"

namespace jaxgpu::sm90 {

struct TensorShape {
  std::array<int64_t, 4> sizes;    // The contiguous axis first.
  std::array<int64_t, 3> strides;  // Of the other axes, in bytes: multiples of 16.
  int box_rows;                    // A copy moves this many rows of 128 bytes.
};

// With `as_tf32`, loads round float32 to the nearest TF32. Past an edge they give zeros.
inline Status describe_tensor(CUtensorMap* map, const void* data, DType type, bool as_tf32,
                              const TensorShape& shape) {
  struct Encoder {
    void* function = nullptr;
    cudaError_t error = cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                                         cudaEnableDefault);
  };
  static const Encoder encoder;
  JAXGPU_TRY(cuda_status(encoder.error, "looking up cuTensorMapEncodeTiled"));
  if (!encoder.function) return cuda_status(cudaErrorSymbolNotFound, "describing a tensor");

  cuuint64_t sizes[4], strides[3];
  std::copy(shape.sizes.begin(), shape.sizes.end(), sizes);
  std::copy(shape.strides.begin(), shape.strides.end(), strides);
  const cuuint32_t box[4] = {128u / size_of(type), cuuint32_t(shape.box_rows), 1, 1};
  const cuuint32_t steps[4] = {1, 1, 1, 1};
  const auto element = size_of(type) == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                       : as_tf32          ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                                          : CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
  const CUresult result = reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(encoder.function)(
      map, element, 4, const_cast<void*>(data), sizes, strides, box, steps,
      CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result == CUDA_SUCCESS) return {};
  return {Status::Code::kInternal, concat("CUDA failed while describing a tensor: ", int{result})};
}

// Where a byte of a box lies in shared memory.
__device__ __forceinline__ uint32_t swizzled(int row, int byte) {
  return row * 128 + (byte ^ row % 8 * 16);
}

// Loads the box at `at`, and counts its bytes on `barrier`.
__device__ __forceinline__ void load_box(uint32_t to, const CUtensorMap& map, int4 at,
                                         uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2,%3,%4,%5}], [%6];" ::"r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier)
      : "memory");
}

// The same, into both blocks of a cluster of two.
__device__ __forceinline__ void load_box_for_both(uint32_t to, const CUtensorMap& map, int4 at,
                                                  uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2,%3,%4,%5}], [%6], %7;" ::"r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier), "h"(uint16_t{0b11})
      : "memory");
}

// Lets the copy engine see this thread's writes to shared memory.
__device__ __forceinline__ void fence_for_copy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Stores a box, less whatever lies past an edge.
__device__ __forceinline__ void store_box(const CUtensorMap& map, int4 at, uint32_t from) {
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
