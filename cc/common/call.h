// One XLA custom call, with its buffers found by name and checked as they are taken.
//
// The attributes `operands` and `results` name the buffers, in order and separated by spaces. So an
// optional buffer is simply left out, and a new one can be added without breaking stored programs.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "common/dtype.h"
#include "common/status.h"
#include "common/workspace.h"
#include "xla/ffi/api/ffi.h"

namespace jaxgpu {

namespace ffi = xla::ffi;

using Shape = std::vector<int64_t>;

enum class Need { kRequired, kOptional, kUnused };

// Take everything, then `check`. After a fault, getters return zeros, and `check` the first fault.
class Call {
 public:
  Call(ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes);

  template <class T>
  T attribute(std::string_view name) {
    const auto value = attributes_.get<T>(name);
    require(value.has_value(), "attribute ", name, " is missing or has the wrong type");
    return value.has_value() ? *value : T{};
  }

  // A bool attribute that older programs lack, and that is then false.
  bool flag(std::string_view name) { return attributes_.contains(name) && attribute<bool>(name); }

  // An int64 attribute within a range. After a fault, the value in that range nearest to zero.
  int integer(std::string_view name, int least, int most);

  // Facts of an operand that the others must agree with. Each dimension is at most `limit`.
  DType float_type(std::string_view name);
  Shape shape(std::string_view name, size_t rank, int64_t limit);

  // Null if the buffer is absent. An empty one may be null too, so ask `has_result` instead.
  template <class T = void>
  const T* operand(std::string_view name, ffi::DataType type, const Shape& shape,
                   Need need = Need::kRequired) {
    return static_cast<const T*>(take(operands_, name, type, shape, need));
  }
  template <class T = void>
  T* result(std::string_view name, ffi::DataType type, const Shape& shape,
            Need need = Need::kRequired) {
    return static_cast<T*>(take(results_, name, type, shape, need));
  }
  bool has_operand(std::string_view name) { return find(operands_, name) != nullptr; }
  bool has_result(std::string_view name) { return find(results_, name) != nullptr; }

  // The result named "workspace".
  Workspace& workspace() { return workspace_; }

  template <class... Parts>
  void require(bool condition, const Parts&... message) {
    if (!condition && status_.ok()) status_ = invalid_argument(message...);
  }

  // Also refuses a buffer that nobody took, and a workspace that is too small.
  Status check();

 private:
  struct Entry {
    std::string_view name;
    ffi::AnyBuffer buffer;
    bool taken = false;
  };
  using Entries = std::vector<Entry>;

  Entries name_buffers(std::string_view list, const std::vector<ffi::AnyBuffer>& buffers);
  static Entry* find(Entries& entries, std::string_view name);
  const ffi::AnyBuffer* required_operand(std::string_view name);
  void* take(Entries& entries, std::string_view name, ffi::DataType type, const Shape& shape,
             Need need);

  Status status_;
  ffi::Dictionary attributes_;
  Entries operands_, results_;
  Workspace workspace_;
};

ffi::DataType xla_type(DType type);

}  // namespace jaxgpu
