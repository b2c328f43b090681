#pragma once

#include <doctest/doctest.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <functional>
#include <thread>
#include <vector>

#include "core/memory/buffer_pool.h"
#include "core/platform/platform.h"

#if defined(__SANITIZE_THREAD__)
#define FASTCOLLATE_TSAN
#elif defined(__has_feature)
#if __has_feature(thread_sanitizer)
#define FASTCOLLATE_TSAN
#endif
#endif

namespace fastcollate::test {

#ifdef FASTCOLLATE_TSAN
inline constexpr bool kThreadSanitizer = true;
#else
inline constexpr bool kThreadSanitizer = false;
#endif

// A pool with a ledger of its own.
struct OwnLedger {
  RankLedger ledger;
};
struct LonePool : OwnLedger, BufferPool {
  explicit LonePool(Factory factory) : BufferPool(std::move(factory), ledger) {}

  void set_limits(size_t bytes, size_t descriptors) {
    ledger.set_limit(bytes, RankLedger::kOwnProcess, 1);
    set_descriptor_limit(descriptors);
    make_room(0);
  }
};

// Runs `body(0)` to `body(count - 1)`, each on a thread of its own.
inline void on_threads(int count, const std::function<void(int)>& body) {
  std::vector<std::thread> threads;
  for (int i = 0; i < count; ++i) threads.emplace_back(body, i);
  for (std::thread& thread : threads) thread.join();
}

// A child process that waits for finish(), and then runs `check` on what it inherited.
class Forked {
 public:
  explicit Forked(const std::function<bool()>& check) {
    int ends[2];
    REQUIRE(pipe(ends) == 0);
    std::fflush(nullptr);
    pid_ = fork();
    REQUIRE(pid_ >= 0);
    if (pid_ == 0) {
      close(ends[1]);
      alarm(60);  // a deadlock fails the test, and leaves no process behind
      char go;
      try {
        _exit(read(ends[0], &go, 1) == 1 && check() ? 0 : 1);
      } catch (...) {
        _exit(1);
      }
    }
    close(ends[0]);
    go_ = ends[1];
  }

  Forked(const Forked&) = delete;
  ~Forked() { close(go_); }

  bool finish() {
    int status = -1;
    return write(go_, "", 1) == 1 && waitpid(pid_, &status, 0) == pid_ && status == 0;
  }

 private:
  pid_t pid_;
  int go_;
};

// `page` must be the start of a page.
inline bool is_mapped(char* page) { return msync(page, platform::page_size(), MS_ASYNC) == 0; }

inline bool holds_only(const char* data, size_t bytes, char value) {
  for (size_t i = 0; i < bytes; ++i) {
    if (data[i] != value) return false;
  }
  return true;
}

}  // namespace fastcollate::test
