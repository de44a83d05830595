#include "runtime/signals.h"

#include <dlfcn.h>
#include <signal.h>

#include <mutex>

namespace jaxgpu {
namespace {

struct SavedAction {
  int signal;
  struct sigaction action = {};
};

std::mutex guards_mutex;
int guards = 0;
SavedAction saved_actions[] = {{SIGINT}, {SIGTERM}, {SIGXFSZ}};

}  // namespace

SignalGuard::SignalGuard(const std::string& library) : library_(library) {
  const std::lock_guard lock(guards_mutex);
  if (guards++ > 0) return;
  for (auto& [signal, action] : saved_actions) sigaction(signal, nullptr, &action);
}

SignalGuard::~SignalGuard() {
  const std::lock_guard lock(guards_mutex);
  if (--guards > 0) return;
  for (const auto& [signal, action] : saved_actions) {
    struct sigaction now = {};
    sigaction(signal, nullptr, &now);
    Dl_info owner = {};
    const bool is_nvrtcs =
        dladdr(reinterpret_cast<void*>(now.sa_handler), &owner) && owner.dli_fname == library_;
    // Any other handler is one that the program has installed meanwhile, and it stays.
    if (is_nvrtcs || now.sa_handler == action.sa_handler) sigaction(signal, &action, nullptr);
  }
}

}  // namespace jaxgpu
