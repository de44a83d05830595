// One XLA custom call, with its buffers found by name and checked as they are taken.
//
// The attributes `operands` and `results` name the buffers, in order and separated by spaces. So an
// optional buffer is simply left out, and a new one can be added without breaking stored programs.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/device/dtype.h"
#include "common/frame.h"
#include "common/status.h"
#include "common/workspace.h"

namespace jaxgpu {

enum class Need { kRequired, kOptional, kUnused };

// Take everything, then `check`. After a fault, getters return zeros, and `check` returns the first
// fault.
class Call {
 public:
  explicit Call(const Frame& frame);

  template <class T>
  T attribute(std::string_view name) {
    const T* value = std::get_if<T>(find_attribute(name));
    require(value, "attribute ", name, " is missing or has the wrong type");
    return value ? *value : T{};
  }

  bool has_attribute(std::string_view name) const { return find_attribute(name); }

  // A bool attribute that older programs lack, and that is then false.
  bool flag(std::string_view name) { return find_attribute(name) && attribute<bool>(name); }

  // An int64 attribute within a range. After a fault, the value in that range nearest to zero.
  int integer(std::string_view name, int least, int most);

  // The attribute "schedule", by which a test or a benchmark names one of a planner's candidates.
  std::optional<int> forced_schedule();

  // Whether the buffers' addresses are known yet. Until then they are all the same.
  bool has_addresses() const { return frame_.has_addresses; }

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
  // The operands and then the results that nobody has taken, whatever their types and shapes.
  std::vector<void*> remaining_buffers();
  bool has_operand(std::string_view name) { return find(operands_, name) != nullptr; }
  bool has_result(std::string_view name) { return find(results_, name) != nullptr; }

  // Later lookups append `suffix` to each buffer's name, so one piece of code can take several
  // similar sets of buffers.
  void set_suffix(std::string suffix) { suffix_ = std::move(suffix); }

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
    const Buffer& buffer;
    bool taken = false;
  };
  using Entries = std::vector<Entry>;

  Entries name_buffers(std::string_view list, const std::vector<Buffer>& buffers);
  const Attribute* find_attribute(std::string_view name) const;
  Entry* find(Entries& entries, std::string_view name) const;
  const Buffer* required_operand(std::string_view name);
  void* take(Entries& entries, std::string_view name, ffi::DataType type, const Shape& shape,
             Need need);

  Status status_;
  const Frame& frame_;
  Entries operands_, results_;
  Workspace workspace_;
  std::string suffix_;
};

ffi::DataType xla_type(DType type);

}  // namespace jaxgpu
