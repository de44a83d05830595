// Names one kernel, which is among the sources that ship in the extension or is built on them.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "common/device/instructions.h"

namespace jaxgpu {

struct Kernel {
  std::string_view file;        // As it would be included.
  std::string name;             // A C++ expression, within the namespace jaxgpu.
  std::string definition = {};  // Generated code that follows the file. The name has its digest.
  std::vector<size_t> parameter_bytes = {};
  Instructions instructions = {};

  // Distinguishes this kernel from any other for the same GPU.
  std::string id() const { return name + char('0' + instructions.set); }

  // A translation unit, which fails to compile if the parameters have other sizes.
  std::string source() const;
  std::string qualified_name() const { return "jaxgpu::" + name; }
};

// Spells template arguments. They are our own constants, so no user's text can reach a source.
inline std::string spell(std::string type) { return type; }
inline std::string spell(const char* type) { return type; }
inline std::string spell(int value) { return std::to_string(value); }
inline std::string spell(bool value) { return value ? "true" : "false"; }
inline std::string spell(DType type) {
  if (type == DType::kFloat32) return "float";
  return type == DType::kFloat16 ? "jaxgpu::float16" : "jaxgpu::bfloat16";
}

// "name<first, rest...>"
template <class First, class... Rest>
std::string instance(std::string name, const First& first, const Rest&... rest) {
  name += '<' + spell(first);
  ((name += ", " + spell(rest)), ...);
  return name + '>';
}

inline std::string Kernel::source() const {
  std::string sizes;
  for (const size_t bytes : parameter_bytes) {
    sizes += (sizes.empty() ? "" : ", ") + std::to_string(bytes);
  }
  return "#define JAXGPU_INSTRUCTIONS " + std::to_string(instructions.set) +
         "\n#include \"common/device/signature.cuh\"\n#include \"" + std::string(file) + "\"\n" +
         definition + "static_assert(std::is_same_v<decltype(jaxgpu::sizes_of(" + qualified_name() +
         ")), jaxgpu::Sizes<" + sizes + ">>);\n";
}

}  // namespace jaxgpu
