// Carves aligned parts from the byte buffer that XLA lends to a call.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "common/device/integer.h"
#include "common/status.h"

namespace jaxgpu {

// Take every part, then `check`. The contents start out as garbage.
class Workspace {
 public:
  static constexpr int64_t kAlignment = 16;  // All that XLA promises of the buffer itself.

  Workspace() = default;
  Workspace(void* data, int64_t bytes) : data_(static_cast<std::byte*>(data)), capacity_(bytes) {}

  void* take(int64_t bytes) {
    const int64_t start = round_up(used_, kAlignment);
    used_ = start + bytes;
    return used_ <= capacity_ ? data_ + start : nullptr;
  }

  // The most that the next part can have.
  int64_t left() const { return std::max<int64_t>(capacity_ - round_up(used_, kAlignment), 0); }

  Status check() const {
    if (used_ <= capacity_) return {};
    return invalid_argument("workspace must hold ", used_, " bytes, got ", capacity_);
  }

 private:
  std::byte* data_ = nullptr;
  int64_t capacity_ = 0;
  int64_t used_ = 0;
};

}  // namespace jaxgpu
