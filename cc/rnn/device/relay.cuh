// How the stages of a stack hand each other their results, while all of them run.
//
// There is no flag and no fence. An array starts out with every bit set, and its reader polls the
// data itself. No result has those bits, since arithmetic and conversions give only positive NaNs.
// Each element is written once, so a writer never waits for its reader.
#pragma once

#include "common/device/memory.cuh"

namespace jaxgpu::rnn {

// Whether any thread of the warp has loaded a value that was not written yet. The whole warp must
// call this.
template <class T, int V, int N>
__device__ __forceinline__ bool is_awaited(bool is_relayed, const Packed<T, V> (&values)[N]) {
  uint32_t most = 0;
#pragma unroll
  for (const auto& own : values) {
#pragma unroll
    for (const uint32_t word : own.words) most = max(most, word);
  }
  return __any_sync(~0u, is_relayed && most == (Packed<T, V>::kIsShort ? 0xffff : ~0u));
}

}  // namespace jaxgpu::rnn
