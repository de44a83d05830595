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
  int box_rows;                    // A copy moves this many rows of 128 bytes,
  int box_planes = 1;              // from each of this many places along the third axis.
};

// Looks a function up in the driver, which we do not link against.
template <class Function>
class DriverCall {
 public:
  explicit DriverCall(const char* name)
      : error_(cudaGetDriverEntryPointByVersion(name, &function_, 12000, cudaEnableDefault)) {}

  template <class... Args>
  Status operator()(Args... args) const {
    JAXGPU_TRY(cuda_status(error_, "looking up the driver's tensor maps"));
    if (!function_) return cuda_status(cudaErrorSymbolNotFound, "describing a tensor");
    const CUresult result = reinterpret_cast<Function>(function_)(args...);
    if (result == CUDA_SUCCESS) return {};
    return {Status::Code::kInternal,
            concat("CUDA failed while describing a tensor: ", int{result})};
  }

 private:
  void* function_ = nullptr;
  cudaError_t error_;
};

// `box` is the arguments that say what one copy moves.
template <class Function, class... Box>
Status encode(const DriverCall<Function>& call, CUtensorMap* map, const void* data, DType type,
              bool as_tf32, const TensorShape& shape, Box... box) {
  cuuint64_t sizes[4], strides[3];
  std::copy(shape.sizes.begin(), shape.sizes.end(), sizes);
  std::copy(shape.strides.begin(), shape.strides.end(), strides);
  const auto element = size_of(type) == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                       : as_tf32          ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                                          : CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
  return call(map, element, 4, const_cast<void*>(data), sizes, strides, box...,
              CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
              CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

// With `as_tf32`, loads round float32 to the nearest TF32. Past an edge they give zeros.
inline Status describe_tensor(CUtensorMap* map, const void* data, DType type, bool as_tf32,
                              const TensorShape& shape) {
  static const DriverCall<PFN_cuTensorMapEncodeTiled_v12000> call("cuTensorMapEncodeTiled");
  const cuuint32_t box[4] = {128u / size_of(type), cuuint32_t(shape.box_rows),
                             cuuint32_t(shape.box_planes), 1};
  const cuuint32_t steps[4] = {1, 1, 1, 1};
  return encode(call, map, data, type, as_tf32, shape, box, steps);
}

// The pixels at which a filter starts, across and then down each of a tensor's images.
struct PixelWalk {
  int first[2];  // From the first pixel.
  int last[2];   // From the last pixel.
  cuuint32_t strides[2];
};

// The same for images, [C, W, H, N]. A copy's rows are the next pixels of the walk.
inline Status describe_images(CUtensorMap* map, const void* data, DType type, bool as_tf32,
                              const TensorShape& shape, const PixelWalk& walk) {
  static const DriverCall<PFN_cuTensorMapEncodeIm2col_v12000> call("cuTensorMapEncodeIm2col");
  const cuuint32_t steps[4] = {1, walk.strides[0], walk.strides[1], 1};
  return encode(call, map, data, type, as_tf32, shape, walk.first, walk.last, 128 / size_of(type),
                shape.box_rows, steps);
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

// Walks on from the pixel at `at`, and loads what lies (x, y) further on than each.
__device__ __forceinline__ void load_pixels(uint32_t to, const CUtensorMap& map, int4 at,
                                            uint16_t x, uint16_t y, uint32_t barrier) {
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
