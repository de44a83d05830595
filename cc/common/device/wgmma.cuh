// Hopper's warpgroup products, with both operands in shared memory under the 128-byte swizzle.
#pragma once

#include "common/device/packed.cuh"

namespace jaxgpu::sm90 {

// Describes 64 or more lines by 32 bytes of k, within a panel that holds 128 bytes of each line.
//
// A k-major panel has one 128-byte row for each line. A line-major panel is for 16-bit types only,
// and has 64 rows of k for each 64 lines. Either way the swizzle repeats every 8 rows, and the
// panel starts on such a repeat.
template <bool kKMajor>
class Descriptor {
 public:
  __device__ explicit Descriptor(uint32_t panel)
      : low_((panel & 0x3ffff) / 16 | kNext64Lines / 16 << 16) {}

  // The same lines in the panel that is `bytes` further on, at their step-th 32 bytes of k.
  __device__ Descriptor at(int bytes, int step) const {
    Descriptor moved = *this;
    moved.low_ += (bytes + step * (kKMajor ? 32 : 2048)) / 16;
    return moved;
  }

  __device__ uint64_t word() const { return low_ | kNext8Rows / 16 << 32 | kSwizzle128 << 62; }

 private:
  static constexpr uint32_t kNext64Lines = kKMajor ? 16 : 8192;
  static constexpr uint64_t kNext8Rows = 1024, kSwizzle128 = 1;
  uint32_t low_;
};

// Comes before products whose sums other instructions have touched.
__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all but the last kPending groups.
template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The compiler does not know that products are asynchronous. This stops it from moving a use of
// their sums to the other side of a wait or a fence.
template <int N>
__device__ __forceinline__ void pin(float (&sums)[N]) {
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

// The parts of the instruction that depend on the types, and on the layouts.
template <class T>
inline constexpr char kWgmmaTypes[] = "k8.f32.tf32.tf32";
template <>
inline constexpr char kWgmmaTypes<float16>[] = "k16.f32.f16.f16";
template <>
inline constexpr char kWgmmaTypes<bfloat16>[] = "k16.f32.bf16.bf16";

template <class T, bool kA, bool kB>
inline constexpr char kWgmmaLayouts[] = {',', kA ? '0' : '1', ',', kB ? '0' : '1', 0};
template <>
inline constexpr char kWgmmaLayouts<float, true, true>[] = " ";

// clang-format off
#define JAXGPU_NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define JAXGPU_NAMES_24 JAXGPU_NAMES_16 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define JAXGPU_NAMES_32 JAXGPU_NAMES_24 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define JAXGPU_NAMES_48 JAXGPU_NAMES_32 \
  ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define JAXGPU_NAMES_64 JAXGPU_NAMES_48 \
  ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define JAXGPU_NAMES_96 JAXGPU_NAMES_64 \
  ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79" \
  ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define JAXGPU_NAMES_128 JAXGPU_NAMES_96 \
  ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111" \
  ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define JAXGPU_4_SUMS(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define JAXGPU_16_SUMS(i) \
  JAXGPU_4_SUMS(i), JAXGPU_4_SUMS(i + 4), JAXGPU_4_SUMS(i + 8), JAXGPU_4_SUMS(i + 12)
#define JAXGPU_SUMS_16 JAXGPU_16_SUMS(0)
#define JAXGPU_SUMS_24 JAXGPU_SUMS_16, JAXGPU_4_SUMS(16), JAXGPU_4_SUMS(20)
#define JAXGPU_SUMS_32 JAXGPU_SUMS_16, JAXGPU_16_SUMS(16)
#define JAXGPU_SUMS_48 JAXGPU_SUMS_32, JAXGPU_16_SUMS(32)
#define JAXGPU_SUMS_64 JAXGPU_SUMS_48, JAXGPU_16_SUMS(48)
#define JAXGPU_SUMS_96 JAXGPU_SUMS_64, JAXGPU_16_SUMS(64), JAXGPU_16_SUMS(80)
#define JAXGPU_SUMS_128 JAXGPU_SUMS_96, JAXGPU_16_SUMS(96), JAXGPU_16_SUMS(112)

// The five operands after the sums are numbered i0 to i4.
#define JAXGPU_WGMMA(columns, i0, i1, i2, i3, i4)                                                \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #i2 ", 0; "                                    \
               "wgmma.mma_async.sync.aligned.m64n" #columns "%" #i3 " {" JAXGPU_NAMES_##i0 "}, " \
               "%" #i0 ", %" #i1 ", p, 1, 1%" #i4 "; }"                                          \
               : JAXGPU_SUMS_##i0                                                                \
               : "l"(a.word()), "l"(b.word()), "r"(int{add}), "C"(kWgmmaTypes<T>),               \
                 "C"(kWgmmaLayouts<T, kA, kB>))
// clang-format on

// Starts d = a b, or d += a b, for 64 rows and 2N columns. float operands multiply as TF32.
template <class T, int N, bool kA, bool kB>
__device__ __forceinline__ void wgmma(float (&d)[N], Descriptor<kA> a, Descriptor<kB> b, bool add) {
  if constexpr (N == 16) {
    JAXGPU_WGMMA(32, 16, 17, 18, 19, 20);
  } else if constexpr (N == 24) {
    JAXGPU_WGMMA(48, 24, 25, 26, 27, 28);
  } else if constexpr (N == 32) {
    JAXGPU_WGMMA(64, 32, 33, 34, 35, 36);
  } else if constexpr (N == 48) {
    JAXGPU_WGMMA(96, 48, 49, 50, 51, 52);
  } else if constexpr (N == 64) {
    JAXGPU_WGMMA(128, 64, 65, 66, 67, 68);
  } else if constexpr (N == 96) {
    JAXGPU_WGMMA(192, 96, 97, 98, 99, 100);
  } else {
    static_assert(N == 128);
    JAXGPU_WGMMA(256, 128, 129, 130, 131, 132);
  }
}

}  // namespace jaxgpu::sm90
