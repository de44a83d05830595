#include "common/call.h"

#include <algorithm>
#include <limits>
#include <string>

namespace jaxgpu {
namespace {

// As in "F16[3, 4]".
std::string describe(ffi::DataType type, const Shape& shape) {
  std::string sizes;
  for (const int64_t size : shape) sizes += concat(sizes.empty() ? "" : ", ", size);
  return concat(type, '[', sizes, ']');
}

std::string describe(const Buffer& buffer) { return describe(buffer.type, buffer.shape); }

}  // namespace

ffi::DataType xla_type(DType type) {
  return type == DType::kFloat16 ? ffi::F16 : type == DType::kBFloat16 ? ffi::BF16 : ffi::F32;
}

Call::Call(const Frame& frame) : frame_(frame) {
  operands_ = name_buffers("operands", frame.operands);
  results_ = name_buffers("results", frame.results);
  if (const Entry* entry = find(results_, "workspace")) {
    const int64_t bytes = entry->buffer.size();
    workspace_ = Workspace(result("workspace", ffi::U8, {bytes}), bytes);
  }
}

Call::Entries Call::name_buffers(std::string_view list, const std::vector<Buffer>& buffers) {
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

const Attribute* Call::find_attribute(std::string_view name) const {
  for (const auto& [own_name, value] : frame_.attributes) {
    if (own_name == name) return &value;
  }
  return nullptr;
}

Call::Entry* Call::find(Entries& entries, std::string_view name) const {
  const auto found = std::find_if(entries.begin(), entries.end(), [&](const Entry& entry) {
    return entry.name.substr(0, name.size()) == name && entry.name.substr(name.size()) == suffix_;
  });
  return found == entries.end() ? nullptr : &*found;
}

const Buffer* Call::required_operand(std::string_view name) {
  const Entry* entry = find(operands_, name);
  require(entry, name, suffix_, " is missing");
  return entry ? &entry->buffer : nullptr;
}

int Call::integer(std::string_view name, int least, int most) {
  const int64_t value = attribute<int64_t>(name);
  const bool fits = least <= value && value <= most;
  require(fits, name, " must be from ", least, " to ", most, ", got ", value);
  return fits ? value : std::clamp(0, least, most);
}

std::optional<int> Call::forced_schedule() {
  if (!find_attribute("schedule")) return std::nullopt;
  return integer("schedule", 0, std::numeric_limits<int>::max());
}

DType Call::float_type(std::string_view name) {
  if (const Buffer* buffer = required_operand(name)) {
    for (const DType type : {DType::kFloat16, DType::kBFloat16, DType::kFloat32}) {
      if (buffer->type == xla_type(type)) return type;
    }
    require(false, name, " must be F16, BF16 or F32, got ", describe(*buffer));
  }
  return {};
}

Shape Call::shape(std::string_view name, size_t rank, int64_t limit) {
  if (const Buffer* buffer = required_operand(name)) {
    const Shape shape = buffer->shape;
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
  require(entry || need != Need::kRequired, name, suffix_, " is missing");
  if (!entry || need == Need::kUnused) return nullptr;

  entry->taken = true;
  const Buffer& buffer = entry->buffer;
  if (buffer.type != type || buffer.shape != shape) {
    require(false, entry->name, " must be ", describe(type, shape), ", got ", describe(buffer));
  }
  const auto address = reinterpret_cast<uintptr_t>(buffer.data);
  require(address % Workspace::kAlignment == 0 || buffer.size() == 0, name, " must be aligned to ",
          Workspace::kAlignment, " bytes");
  return buffer.data;
}

std::vector<void*> Call::remaining_buffers() {
  std::vector<void*> all;
  for (Entries* entries : {&operands_, &results_}) {
    for (const Entry& entry : *entries) {
      if (entry.taken) continue;
      const Buffer& buffer = entry.buffer;
      all.push_back(take(*entries, entry.name, buffer.type, buffer.shape, Need::kRequired));
    }
  }
  return all;
}

Status Call::check() {
  for (const Entries* entries : {&operands_, &results_}) {
    for (const Entry& entry : *entries) require(entry.taken, "unexpected buffer ", entry.name);
  }
  return status_.ok() ? workspace_.check() : status_;
}

}  // namespace jaxgpu
