#include "runtime/compiler.h"

#include <sched.h>
#include <unistd.h>

#include <condition_variable>
#include <map>
#include <mutex>

#include "runtime/disk_cache.h"
#include "runtime/sources.h"

namespace jaxgpu {
namespace {

// A semaphore that lets a thread compile. It has a permit for each core that this process may use.
class Cores {
 public:
  Cores() {
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof(allowed), &allowed) == 0) count_ = CPU_COUNT(&allowed);
  }

  void lock() {
    std::unique_lock lock(mutex_);
    freed_.wait(lock, [&] { return busy_ < count_; });
    ++busy_;
    owner_ = getpid();
  }

  void unlock() {
    const std::lock_guard lock(mutex_);
    --busy_;
    freed_.notify_all();
  }

  void close() {
    if (owner_ != getpid()) return;  // A forked child has none of its parent's threads.
    std::unique_lock lock(mutex_);
    count_ = 0;
    freed_.wait(lock, [&] { return busy_ == 0; });
  }

 private:
  std::mutex mutex_;
  std::condition_variable freed_;
  int count_ = 1, busy_ = 0;
  std::atomic<pid_t> owner_ = getpid();
};

// Never destroyed, since XLA's threads may outlive the statics.
Cores& cores() {
  static auto& all = *new Cores;
  return all;
}

bool has_failed(const std::shared_future<Compiled>& future) {
  const bool is_done = future.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  return is_done && !future.get().status.ok();
}

Status read_or_compile(const Kernel& kernel, int compute_capability, Binary* binary) {
  const Nvrtc* nvrtc = nullptr;
  JAXGPU_TRY(Nvrtc::get(&nvrtc));
  const std::string key = concat(
      sources().digest, '\n', nvrtc->describe(kernel, compute_capability), '\n', kernel.source());
  if (auto found = disk_cache::read(key)) {
    *binary = std::move(*found);
    ++counts().read_from_disk;
    return {};
  }

  const std::lock_guard core(cores());
  JAXGPU_TRY(nvrtc->compile(kernel, compute_capability, binary));
  ++counts().compiled;
  disk_cache::write(key, *binary);
  return {};
}

}  // namespace

std::shared_future<Compiled> start_compiling(const Kernel& kernel, int compute_capability) {
  static auto& mutex = *new std::mutex;
  static auto& started = *new std::map<std::pair<std::string, int>, std::shared_future<Compiled>>;

  const std::lock_guard lock(mutex);
  auto& future = started[{kernel.id(), compute_capability}];
  if (!future.valid() || has_failed(future)) {
    // If no thread can be made, whoever waits first does the work.
    future = std::async(std::launch::async | std::launch::deferred, [=] {
      Compiled compiled;
      try {
        compiled.status = read_or_compile(kernel, compute_capability, &compiled.binary);
      } catch (const std::exception& error) {
        compiled.status = internal_error("could not compile ", kernel.name, ": ", error.what());
      }
      return compiled;
    });
  }
  return future;
}

void stop_compiling() { cores().close(); }

Counts& counts() {
  static Counts all;
  return all;
}

}  // namespace jaxgpu
