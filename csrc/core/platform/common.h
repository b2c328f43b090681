// What the files for the systems share.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <system_error>
#include <thread>

#include "core/platform/platform.h"

namespace fastcollate::platform {

inline constexpr size_t kTypicalCache = size_t{16} << 20;

inline bool try_detach(std::function<void()> body) {
  try {
    std::thread(std::move(body)).detach();
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

inline void touch(char* data, size_t bytes) {
  volatile char* pages = data;
  for (size_t at = 0, step = page_size(); at < bytes; at += step) pages[at] = pages[at];
}

// Follows the clock, so that it differs from those of an earlier process with the same pid.
inline uint64_t new_identity() {
  static std::atomic<uint64_t> last{0};
  const auto now = static_cast<uint64_t>(
      std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count());
  uint64_t before = last;
  while (!last.compare_exchange_weak(before, std::max(before + 1, now))) continue;
  return std::max(before + 1, now);
}

[[noreturn]] inline void fail(int error, const char* call) {
  throw std::system_error(error, std::generic_category(), call);
}

}  // namespace fastcollate::platform
