// A convolution is a product whose A is never stored: its rows are gathered from NHWC images.
//
// A row is the patch under one output pixel, and k counts (filter row, filter column, channel).
#pragma once

#include "common/device/divisor.h"

namespace jaxgpu::gemm {

// How the filter moves along one axis. Output i, at tap j, reads i * stride + j * dilation -
// before.
struct Sweep {
  int inputs, outputs, taps;
  int stride, dilation, before;

  // How far the last output's first tap lies beyond the last input.
  int64_t overhang() const { return (outputs - int64_t{1}) * stride - before - (inputs - 1); }
};

class Patches {
 public:
  // A coordinate is a sum of two terms, each smaller than kReach, so it cannot overflow. The number
  // of channels is below kReach too.
  static constexpr int kReach = 1 << 30;

  // Where a patch starts (an origin), or where a value lies within every patch (a tap). `pixel`
  // counts through all the images. It may wrap around, but an origin's plus a tap's is right
  // whenever that place is inside the image.
  struct alignas(16) Place {
    int y, x;
    uint32_t pixel;
    int channel;
  };

  Patches() = default;
  Patches(int images, Sweep down, Sweep across, int channels)
      : images_(images),
        channels_(channels),
        rows_(int64_t{down.outputs} * across.outputs * images),
        depth_(int64_t{down.taps} * across.taps * channels),
        down_(down),
        across_(across),
        by_image_(int64_t{down.outputs} * across.outputs),
        by_output_row_(across.outputs),
        by_filter_row_(int64_t{across.taps} * channels),
        by_tap_(channels) {}

  const Sweep& down() const { return down_; }
  const Sweep& across() const { return across_; }
  int images() const { return images_; }
  int rows() const { return rows_; }
  int depth() const { return depth_; }
  int channels() const { return channels_; }
  int64_t image_values() const { return int64_t{down_.inputs} * across_.inputs * channels_; }

  // With no convolution, each row is an image of its own.
  int image_of(int row) const { return by_image_.divide(row).quotient; }
  int channel_of(int k) const { return by_tap_.divide(k).remainder; }

  // A row or a k past the end gives a place that is never inside.
  Place origin(int row) const {
    const auto [image, rest] = by_image_.divide(row < rows_ ? row : 0);
    const auto [i, j] = by_output_row_.divide(rest);
    const int y = i * down_.stride - down_.before, x = j * across_.stride - across_.before;
    return {row < rows_ ? y : -kReach, x, pixel(uint32_t(image) * down_.inputs + y, x), 0};
  }
  Place tap(int k) const {
    const auto [i, rest] = by_filter_row_.divide(k < depth_ ? k : 0);
    const auto [j, channel] = by_tap_.divide(rest);
    const int y = i * down_.dilation, x = j * across_.dilation;
    return {k < depth_ ? y : -kReach, x, pixel(y, x), channel};
  }

  bool is_inside(const Place& origin, const Place& tap) const {
    return uint32_t(origin.y + tap.y) < uint32_t(down_.inputs) &&
           uint32_t(origin.x + tap.x) < uint32_t(across_.inputs);
  }

  template <class T>
  const T* address(const void* images, const Place& origin, const Place& tap) const {
    const auto* channel = static_cast<const std::byte*>(images) + tap.channel * sizeof(T);
    const uint32_t pixel_bytes = channels_ * sizeof(T);
    return reinterpret_cast<const T*>(channel + uint64_t{origin.pixel + tap.pixel} * pixel_bytes);
  }

  // Reads the value at an origin and a tap, which may come in either order. Outside, it is zero.
  template <class T>
  T value(bool exists, const void* images, const Place& first, const Place& second) const {
    const T* from = address<T>(images, first, second) + first.channel;
    return exists && is_inside(first, second) ? *from : T{};
  }

 private:
  uint32_t pixel(uint32_t y, uint32_t x) const { return y * across_.inputs + x; }

  int images_ = 0, channels_ = 0, rows_ = 0, depth_ = 0;
  Sweep down_ = {}, across_ = {};
  Divisor by_image_, by_output_row_, by_filter_row_, by_tap_;
};

}  // namespace jaxgpu::gemm
