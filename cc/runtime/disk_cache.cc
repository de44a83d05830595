#include "runtime/disk_cache.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <tuple>
#include <vector>

namespace jaxgpu::disk_cache {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMostBytes = int64_t{256} << 20;
constexpr std::string_view kPrefix = "jaxgpu-kernel-";  // No other file is ever removed.

// FNV-1a, as 16 hexadecimal digits.
constexpr size_t kHashDigits = 16;
std::string hash(std::string_view bytes) {
  uint64_t value = 0xcbf29ce484222325;
  for (const unsigned char byte : bytes) value = (value ^ byte) * 0x100000001b3;
  std::string digits(kHashDigits, '0');
  for (char& digit : digits) digit = "0123456789abcdef"[value >> 60], value <<= 4;
  return digits;
}

fs::path entry_for(const std::string& key) { return folder() / concat(kPrefix, hash(key)); }

// An entry is code that will run on the user's data, so one that others could write is ignored.
std::optional<std::string> read_own_file(const fs::path& path) {
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
  if (file < 0) return std::nullopt;
  struct stat facts = {};
  bool ok = fstat(file, &facts) == 0 && S_ISREG(facts.st_mode) && facts.st_uid == geteuid() &&
            !(facts.st_mode & (S_IWGRP | S_IWOTH)) && facts.st_size <= kMostBytes;
  std::string bytes(ok ? facts.st_size : 0, '\0');
  ok = ok && ::read(file, bytes.data(), bytes.size()) == facts.st_size;
  if (ok) futimens(file, nullptr);  // Marks the entry as just used.
  close(file);
  return ok ? std::optional(bytes) : std::nullopt;
}

void make_private_folder(const fs::path& path) {
  if (mkdir(path.c_str(), S_IRWXU) == 0 || errno != ENOENT || !path.has_parent_path()) return;
  make_private_folder(path.parent_path());
  mkdir(path.c_str(), S_IRWXU);
}

void drop_the_oldest() {
  std::vector<std::tuple<time_t, int64_t, fs::path>> entries;
  int64_t total = 0;
  std::error_code error;
  for (fs::directory_iterator it(folder(), error); !error && it != end(it); it.increment(error)) {
    struct stat facts = {};
    const bool is_entry = it->path().filename().string().rfind(kPrefix, 0) == 0;
    if (!is_entry || lstat(it->path().c_str(), &facts) != 0) continue;
    entries.emplace_back(facts.st_mtime, facts.st_size, it->path());
    total += facts.st_size;
  }
  std::sort(entries.begin(), entries.end());
  for (const auto& [time, bytes, path] : entries) {
    if (total <= kMostBytes) break;
    unlink(path.c_str());
    total -= bytes;
  }
}

}  // namespace

fs::path folder() {
  const auto variable = [](const char* name) {
    const char* value = std::getenv(name);
    return fs::path(value ? value : "");
  };
  if (const fs::path own = variable("JAXGPU_CACHE_DIR"); !own.empty()) return own;
  if (const fs::path xdg = variable("XDG_CACHE_HOME"); xdg.is_absolute()) return xdg / "jaxgpu";
  const fs::path home = variable("HOME");
  return home.empty() ? home : home / ".cache" / "jaxgpu";
}

// A file is the hash of the rest; then the key, the symbol and the log, each ending in a zero; and
// then the image.

std::optional<Binary> read(const std::string& key) {
  const auto bytes = folder().empty() ? std::nullopt : read_own_file(entry_for(key));
  if (!bytes || bytes->size() < kHashDigits) return std::nullopt;
  std::string_view rest = std::string_view(*bytes).substr(kHashDigits);
  if (bytes->compare(0, kHashDigits, hash(rest)) != 0) return std::nullopt;

  std::string fields[3];
  for (std::string& field : fields) {
    const size_t end = rest.find('\0');
    if (end == rest.npos) return std::nullopt;
    field = rest.substr(0, end);
    rest.remove_prefix(end + 1);
  }
  if (fields[0] != key) return std::nullopt;
  return Binary{fields[1], std::string(rest), fields[2]};
}

void write(const std::string& key, const Binary& binary) {
  if (folder().empty()) return;
  const std::string rest = key + '\0' + binary.symbol + '\0' + binary.log + '\0' + binary.image;
  const std::string bytes = hash(rest) + rest;

  make_private_folder(folder());
  const fs::path entry = entry_for(key);
  std::string draft = entry.string() + ".XXXXXX";
  const int file = mkostemp(draft.data(), O_CLOEXEC);  // Only its owner may read or write it.
  if (file < 0) return;
  const bool is_whole = ::write(file, bytes.data(), bytes.size()) == ssize_t(bytes.size());
  if (close(file) != 0 || !is_whole || rename(draft.c_str(), entry.c_str()) != 0) {
    unlink(draft.c_str());
  }
  drop_the_oldest();
}

}  // namespace jaxgpu::disk_cache
