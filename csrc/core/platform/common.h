// What the files for the systems share.
#pragma once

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

[[noreturn]] inline void fail(int error, const char* call) {
  throw std::system_error(error, std::generic_category(), call);
}

}  // namespace fastcollate::platform
