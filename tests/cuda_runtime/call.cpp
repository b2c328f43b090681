// The lock, the check for a fork, each thread's device and last error, and the contexts.
#include "call.h"

#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <utility>

#include "counters.h"

namespace stand_in {
namespace {

std::atomic<pid_t> first_user{0};
thread_local int device = 0;
thread_local cudaError_t last_error = cudaSuccess;

bool in_forked_child() {
  pid_t user = 0;
  return !first_user.compare_exchange_strong(user, getpid()) && user != getpid();
}

}  // namespace

cudaError_t call_quietly(const std::function<cudaError_t()>& body) {
  // Before the lock, which another thread may have held at the fork.
  if (in_forked_child()) return cudaErrorInitializationError;
  std::lock_guard guard(immortal<std::mutex>());
  if (gettid() != getpid()) ++counters.calls_off_main_thread;
  return body();
}

cudaError_t call(const std::function<cudaError_t()>& body) {
  const cudaError_t status = call_quietly(body);
  if (status != cudaSuccess && status != cudaErrorNotReady) last_error = status;
  return status;
}

cudaError_t call_in_context(const std::function<cudaError_t()>& body) {
  return call([&] {
    counters.contexts[device] = 1;
    return body();
  });
}

int current_device() { return device; }

void fail(const char* reason) {
  std::fprintf(stderr, "stand-in CUDA runtime: %s\n", reason);
  std::abort();
}

}  // namespace stand_in

using namespace stand_in;

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaGetDevice(int* index) {
  return call([&] {
    *index = device;
    return cudaSuccess;
  });
}

// Since CUDA 12, choosing a device makes its context.
cudaError_t cudaSetDevice(int index) {
  return call([&] {
    if (index < 0 || index >= kDevices) return cudaErrorInvalidDevice;
    device = index;
    counters.contexts[device] = 1;
    return cudaSuccess;
  });
}
