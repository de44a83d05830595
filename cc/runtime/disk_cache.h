// Compiled kernels on disk. Nothing here fails: whatever goes wrong is a miss.
//
// An entry is one file, which is written under another name and then renamed. So any number of
// processes may fill the cache at once, and need no lock. It holds its whole key and a checksum.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "runtime/nvrtc.h"

namespace jaxgpu::disk_cache {

// JAXGPU_CACHE_DIR, or else jaxgpu in the user's cache folder. Empty if there is neither.
std::filesystem::path folder();

std::optional<Binary> read(const std::string& key);

// Writes an entry, then drops the least recently used ones if the cache exceeds 256 MiB.
void write(const std::string& key, const Binary& binary);

}  // namespace jaxgpu::disk_cache
