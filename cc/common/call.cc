#include "common/call.h"

#include <algorithm>
#include <string>

namespace jaxgpu {
namespace {

Shape shape_of(const ffi::AnyBuffer& buffer) {
  return {buffer.dimensions().begin(), buffer.dimensions().end()};
}

// As in "F16[3, 4]".
std::string describe(ffi::DataType type, const Shape& shape) {
  std::string sizes;
  for (const int64_t size : shape) sizes += concat(sizes.empty() ? "" : ", ", size);
  return concat(type, '[', sizes, ']');
}

std::string describe(const ffi::AnyBuffer& buffer) {
  return describe(buffer.element_type(), shape_of(buffer));
}

}  // namespace

ffi::DataType xla_type(DType type) {
  return type == DType::kFloat16 ? ffi::F16 : type == DType::kBFloat16 ? ffi::BF16 : ffi::F32;
}

Call::Call(ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes)
    : attributes_(attributes) {
  std::vector<ffi::AnyBuffer> buffers;
  for (size_t i = 0; i < operands.size(); ++i) {
    if (auto buffer = operands.get<ffi::AnyBuffer>(i)) buffers.push_back(*buffer);
  }
  operands_ = name_buffers("operands", buffers);

  buffers.clear();
  for (size_t i = 0; i < results.size(); ++i) {
    if (auto buffer = results.get<ffi::AnyBuffer>(i)) buffers.push_back(**buffer);
  }
  results_ = name_buffers("results", buffers);

  if (const Entry* entry = find(results_, "workspace")) {
    const int64_t bytes = entry->buffer.element_count();
    workspace_ = Workspace(result("workspace", ffi::U8, {bytes}), bytes);
  }
}

Call::Entries Call::name_buffers(std::string_view list,
                                 const std::vector<ffi::AnyBuffer>& buffers) {
  Entries entries;
  const std::string_view names = attribute<std::string_view>(list);
  size_t start = 0;
  while (start < names.size() && entries.size() < buffers.size()) {
    const size_t end = std::min(names.find(' ', start), names.size());
    entries.push_back({names.substr(start, end - start), buffers[entries.size()]});
    start = end + 1;
  }
  require(start >= names.size() && entries.size() == buffers.size(), list, " must name ",
          buffers.size(), " buffers, got \"", names, '"');
  return entries;
}

Call::Entry* Call::find(Entries& entries, std::string_view name) {
  const auto found = std::find_if(entries.begin(), entries.end(),
                                  [&](const Entry& entry) { return entry.name == name; });
  return found == entries.end() ? nullptr : &*found;
}

const ffi::AnyBuffer* Call::required_operand(std::string_view name) {
  const Entry* entry = find(operands_, name);
  require(entry, name, " is missing");
  return entry ? &entry->buffer : nullptr;
}

int Call::integer(std::string_view name, int least, int most) {
  const int64_t value = attribute<int64_t>(name);
  const bool fits = least <= value && value <= most;
  require(fits, name, " must be from ", least, " to ", most, ", got ", value);
  return fits ? value : std::clamp(0, least, most);
}

DType Call::float_type(std::string_view name) {
  if (const ffi::AnyBuffer* buffer = required_operand(name)) {
    for (const DType type : {DType::kFloat16, DType::kBFloat16, DType::kFloat32}) {
      if (buffer->element_type() == xla_type(type)) return type;
    }
    require(false, name, " must be F16, BF16 or F32, got ", describe(*buffer));
  }
  return {};
}

Shape Call::shape(std::string_view name, size_t rank, int64_t limit) {
  if (const ffi::AnyBuffer* buffer = required_operand(name)) {
    const Shape shape = shape_of(*buffer);
    const auto fits = [&](int64_t size) { return size <= limit; };
    if (shape.size() == rank && std::all_of(shape.begin(), shape.end(), fits)) return shape;
    require(false, name, " must have ", rank, " axes of at most ", limit, ", got ",
            describe(*buffer));
  }
  return Shape(rank);
}

void* Call::take(Entries& entries, std::string_view name, ffi::DataType type, const Shape& shape,
                 Need need) {
  Entry* entry = find(entries, name);
  require(entry || need != Need::kRequired, name, " is missing");
  if (!entry || need == Need::kUnused) return nullptr;

  entry->taken = true;
  const ffi::AnyBuffer& buffer = entry->buffer;
  if (buffer.element_type() != type || shape_of(buffer) != shape) {
    require(false, name, " must be ", describe(type, shape), ", got ", describe(buffer));
  }
  const auto address = reinterpret_cast<uintptr_t>(buffer.untyped_data());
  require(address % Workspace::kAlignment == 0 || buffer.element_count() == 0, name,
          " must be aligned to ", Workspace::kAlignment, " bytes");
  return buffer.untyped_data();
}

Status Call::check() {
  for (const Entries* entries : {&operands_, &results_}) {
    for (const Entry& entry : *entries) require(entry.taken, "unexpected buffer ", entry.name);
  }
  return status_.ok() ? workspace_.check() : status_;
}

}  // namespace jaxgpu
