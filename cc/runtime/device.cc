#include "runtime/device.h"

#include <algorithm>

namespace jaxgpu {
namespace {

// An unknown family gets Ampere's instructions, which every later family has.
Instructions instructions_of(int compute_capability) {
  if (compute_capability < 80) return {Instructions::kTuring};
  if (compute_capability == 90) return {Instructions::kHopper};
  const bool is_blackwell = 100 <= compute_capability && compute_capability < 130;
  return {is_blackwell ? Instructions::kBlackwell : Instructions::kAmpere};
}

// The largest chips after the A100 have faster tensor cores, but mma.sync gains little from that.
// A GeForce card halves the rate of products with float32 sums.
Rates rates_of(int compute_capability, bool is_geforce) {
  const int major = compute_capability / 10;
  const bool is_largest = compute_capability == 80 || major == 9 || major == 10;
  return {compute_capability <= 80 ? 64 : 128, is_largest ? 1024 : is_geforce ? 256 : 512};
}

Device held_to(Device device, Instructions::Set set) {
  device.instructions.set = std::min(device.instructions.set, set);
  if (!device.instructions.has_clusters()) device.clusters = {};
  return device;
}

}  // namespace

Device::Device(int compute_capability, bool is_geforce)
    : compute_capability(compute_capability),
      instructions(instructions_of(compute_capability)),
      rates(rates_of(compute_capability, is_geforce)) {}

Device Device::portable() const { return held_to(*this, Instructions::kAmpere); }

Device Device::pretending(const Device& card) const {
  Device both = held_to(*this, card.instructions.set);
  both.rates = card.rates;
  both.multiprocessors = std::min(multiprocessors, card.multiprocessors);
  both.shared_bytes = std::min(shared_bytes, card.shared_bytes);
  for (int blocks = 1; blocks <= kMaxClusterBlocks; ++blocks) {
    both.clusters[blocks] = std::min(both.clusters[blocks], card.clusters[blocks]);
  }
  return both;
}

}  // namespace jaxgpu
