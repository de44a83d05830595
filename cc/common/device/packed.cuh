// Short vectors of float16, bfloat16 or float32, held as they lie in memory.
#pragma once

#include "common/device/floats.cuh"

namespace jaxgpu {

template <class To, class From>
__device__ __forceinline__ To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// Holds raw words rather than elements, so that no instruction touches a load's registers, and so
// waits for the load, until an element is asked for. Addresses must be aligned to the vector's
// size, or to 16.
template <class T, int N>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Packed {
  static constexpr bool kIsShort = N * sizeof(T) == 2;
  static_assert(kIsShort || N * sizeof(T) % 4 == 0);
  static constexpr int kWords = kIsShort ? 1 : N * sizeof(T) / 4;

  std::conditional_t<kIsShort, uint16_t, uint32_t> words[kWords];

  __device__ static Packed load(const void* from) { return *static_cast<const Packed*>(from); }
  __device__ void store(void* to) const { *static_cast<Packed*>(to) = *this; }

  // Rounds element(0), ..., element(N - 1) to nearest.
  template <class Element>
  __device__ static Packed from(Element element) {
    Packed packed;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (kIsShort) {
        packed.words[i] = bit_cast<uint16_t>(T(float{element(i)}));
      } else if constexpr (std::is_same_v<T, float>) {
        packed.words[i] = __float_as_uint(element(i));
      } else {
        packed.words[i] = T::pair(element(2 * i), element(2 * i + 1));
      }
    }
    return packed;
  }

  __device__ float operator[](int i) const {
    if constexpr (kIsShort) {
      return float(bit_cast<T>(words[0]));
    } else if constexpr (std::is_same_v<T, float>) {
      return __uint_as_float(words[i]);
    } else {
      return T::of_pair(words[i / 2], i % 2);
    }
  }
};

}  // namespace jaxgpu
