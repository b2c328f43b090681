#include "core/copy/thread_pool.h"

#include <signal.h>

#include <algorithm>
#include <atomic>
#include <set>

#include "support.h"

namespace fastcollate::test {
namespace {

// The counts are plain ints, so ThreadSanitizer also checks that the writes are visible on return.
bool visits_each_once(size_t count, int threads) {
  std::vector<int> visits(count);
  parallel_for(count, threads, [&](size_t i) {
    if (i % 16 == 0) std::this_thread::yield();  // lets helpers in, even on one core
    ++visits.at(i);
  });
  return std::all_of(visits.begin(), visits.end(), [](int n) { return n == 1; });
}

// Returns only if `threads` threads are inside the body at the same time.
void meet(int threads, const std::function<void()>& then = [] {}) {
  std::atomic<int> arrived{0};
  parallel_for(threads, threads, [&](size_t) {
    ++arrived;
    while (arrived < threads) std::this_thread::yield();
    then();
  });
}

TEST_CASE("parallel_for visits each index exactly once") {
  for (const size_t count : {0, 1, 2, 3, 7, 64, 1000}) {
    for (const int threads : {-1, 0, 1, 2, 3, 8}) {
      CAPTURE(count);
      CAPTURE(threads);
      CHECK(visits_each_once(count, threads));
    }
  }
}

TEST_CASE("parallel_for uses no more threads than asked when more are idle") {
  meet(6);
  for (const size_t threads : {1, 2, 3}) {
    std::vector<std::thread::id> ids(200);
    std::atomic<bool> done{false};
    on_threads(2, [&](int role) {
      if (role == 0) {
        parallel_for(ids.size(), static_cast<int>(threads), [&](size_t i) {
          ids[i] = std::this_thread::get_id();
          std::this_thread::sleep_for(std::chrono::microseconds(50));
        });
        done = true;
      }
      while (!done) parallel_for(6, 6, [](size_t) {});  // keeps waking the spare helpers
    });
    CHECK(std::set(ids.begin(), ids.end()).size() <= threads);
  }
}

TEST_CASE("parallel_for waits for a helper that is slower than the caller") {
  const auto caller = std::this_thread::get_id();
  bool finished = false;
  meet(2, [&] {
    if (std::this_thread::get_id() == caller) return;
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    finished = true;
  });
  CHECK(finished);
}

TEST_CASE("a caller finishes alone while every helper is busy") {
  meet(8, [] { CHECK(visits_each_once(100, 4)); });
}

TEST_CASE("many callers share the helpers") {
  on_threads(6, [](int caller) {
    for (size_t count = 0; count < 100; ++count) CHECK(visits_each_once(count, 2 + caller % 3));
  });
}

TEST_CASE("helpers block SIGINT and the caller does not") {
  const auto caller = std::this_thread::get_id();
  meet(3, [&] {
    sigset_t mask;
    pthread_sigmask(SIG_SETMASK, nullptr, &mask);
    CHECK((sigismember(&mask, SIGINT) == 1) == (std::this_thread::get_id() != caller));
    CHECK(sigismember(&mask, SIGSEGV) == 0);
  });
}

// ThreadSanitizer kills the child of a threaded process if it starts a thread.
TEST_CASE("a forked child starts helpers of its own" * doctest::skip(kThreadSanitizer)) {
  meet(3);
  Forked child([] {
    meet(3);
    return visits_each_once(100, 3);
  });
  CHECK(child.finish());
  CHECK(visits_each_once(100, 3));
}

}  // namespace
}  // namespace fastcollate::test
