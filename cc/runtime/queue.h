// Where a job puts its work. A job is written once, and runs twice: first against a queue that only
// lists its kernels, so that they can be compiled, and then against a CUDA stream.
#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

#include "common/device/tensor_map.h"
#include "common/status.h"
#include "runtime/device.h"
#include "runtime/kernel.h"

namespace jaxgpu {

// A one-dimensional grid.
struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  int cluster_blocks = 0;  // 0 launches without clusters.
  // For blocks that wait for each other: CUDA starts them only when all can run at once, and
  // refuses a grid that never could.
  bool together = false;
  bool only_as_many_as_fit = false;  // Launch fewer than `blocks` if they cannot all run at once.
};

// The pixels at which a filter starts, across and then down each of a tensor's images.
struct PixelWalk {
  int first[2];  // From the first pixel.
  int last[2];   // From the last pixel.
  uint32_t strides[2];
};

struct TensorShape {
  std::array<int64_t, 4> sizes;    // The contiguous axis first.
  std::array<int64_t, 3> strides;  // Of the other axes, in bytes: multiples of 16.
  int box_rows;                    // A copy moves this many rows of 128 bytes,
  int box_planes = 1;              // from each of this many places along the third axis.
};

// An array for Hopper's copy engine, under the 128-byte swizzle. Past an edge, loads give zeros.
struct Tensor {
  const void* data;
  DType type;
  bool as_tf32;  // Whether loads round float32 to the nearest TF32.
  TensorShape shape;
  // For images, [C, W, H, N]. A copy's rows are then the next pixels of the walk.
  std::optional<PixelWalk> walk = {};
};

class Queue {
 public:
  explicit Queue(const Device& device) : device_(device) {}
  virtual ~Queue() = default;

  const Device& device() const { return device_; }

  // From now on, kernels are planned and compiled with an A100's instructions at the most.
  void make_portable() { device_ = device_.portable(); }

  // The arguments are passed as they are, so each must have just its parameter's type.
  template <class... Args>
  Status launch(Kernel kernel, const Grid& grid, const Args&... args) {
    if (grid.blocks > std::numeric_limits<int>::max()) {
      return invalid_argument("the launch needs ", grid.blocks, " blocks; CUDA allows 2^31 - 1");
    }
    kernel.instructions = device_.instructions;
    kernel.parameter_bytes = {sizeof(Args)...};
    const void* addresses[] = {&args...};
    return submit(kernel, grid, addresses);
  }

  // Whether work that ended with this status should be done again, with no cooperative launch.
  virtual bool needs_fallback(const Status& status) const = 0;

  virtual Status fill(void* data, uint8_t byte, int64_t bytes) = 0;
  virtual Status describe(const Tensor& tensor, TensorMap* map) = 0;

 private:
  virtual Status submit(const Kernel& kernel, Grid grid, const void** arguments) = 0;

  Device device_;
};

struct Launch {
  Kernel kernel;
  Grid grid;
};

// A queue that only lists launches. It touches no device, so the device need not be present.
class ListingQueue final : public Queue {
 public:
  using Queue::Queue;

  // A run of launches of one kernel is listed once.
  const std::vector<Launch>& launches() const { return launches_; }

  // The fallback's kernels must be loaded too, before anyone knows whether they are needed.
  bool needs_fallback(const Status& status) const override {
    return status.ok() && !launches_.empty() && launches_.back().grid.together;
  }

  Status fill(void*, uint8_t, int64_t) override { return {}; }
  Status describe(const Tensor&, TensorMap*) override { return {}; }

 private:
  Status submit(const Kernel& kernel, Grid grid, const void**) override {
    if (launches_.empty() || launches_.back().kernel.name != kernel.name) {
      launches_.push_back({kernel, grid});
    }
    return {};
  }

  std::vector<Launch> launches_;
};

}  // namespace jaxgpu
