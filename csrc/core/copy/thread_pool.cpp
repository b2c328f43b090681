#include "core/copy/thread_pool.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "core/platform/platform.h"

namespace fastcollate {
namespace {

// Waking a thread takes tens of microseconds. A helper's last chunk usually ends sooner, and the
// next field or row of a batch often comes sooner, so both sides look for a while before sleeping.
template <class Condition>
void spin_until(const Condition& condition) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
  while (!condition() && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
}

// Lives on the caller's stack, which is why the caller waits for `working` to reach zero.
struct Job {
  const std::function<void(size_t)>& body;
  const size_t count;
  int seats;                    // helpers that may still join; under the pool's mutex
  std::atomic<int> working{0};  // helpers that are draining; changes only under the pool's mutex
  std::atomic<size_t> claimed{0}, claimed_by_helpers{0};

  // The caller works from the front and helpers from the back, so that memory which is worked on
  // again and again tends to stay in one core's cache. Torch also gives its caller the front.
  void drain_front() {
    for (size_t i = 0; claim(); ++i) body(i);
  }
  void drain_back() {
    while (claim()) body(count - 1 - claimed_by_helpers.fetch_add(1, std::memory_order_relaxed));
  }
  bool claim() { return claimed.fetch_add(1, std::memory_order_relaxed) < count; }
};

class ThreadPool {
 public:
  void run(Job& job) {
    post(job);
    job.drain_front();
    {
      const std::lock_guard lock(mutex_);
      withdraw(job);
    }
    const auto done = [&] { return job.working.load(std::memory_order_acquire) == 0; };
    spin_until(done);
    std::unique_lock lock(mutex_);
    finished_.wait(lock, done);
  }

 private:
  void post(Job& job) {
    const int seats = job.seats;
    {
      const std::lock_guard lock(mutex_);
      while (helpers_ < seats && platform::start_thread([this] { serve(); })) ++helpers_;
      open_.push_back(&job);
      posts_.fetch_add(1, std::memory_order_relaxed);
    }
    for (int i = 0; i < seats; ++i) posted_.notify_one();
  }

  void withdraw(Job& job) {
    open_.erase(std::remove(open_.begin(), open_.end(), &job), open_.end());
  }

  void serve() {
    std::unique_lock lock(mutex_);
    for (;;) {
      if (open_.empty()) {
        const size_t seen = posts_.load(std::memory_order_relaxed);
        lock.unlock();
        spin_until([&] { return posts_.load(std::memory_order_relaxed) != seen; });
        lock.lock();
      }
      posted_.wait(lock, [&] { return !open_.empty(); });
      Job& job = *open_.front();
      job.working.fetch_add(1, std::memory_order_relaxed);
      if (--job.seats == 0) withdraw(job);
      lock.unlock();
      job.drain_back();
      lock.lock();
      withdraw(job);
      if (job.working.fetch_sub(1, std::memory_order_release) == 1) finished_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable posted_, finished_;
  std::vector<Job*> open_;        // jobs with a free seat, oldest first
  std::atomic<size_t> posts_{0};  // only a hint for helpers that spin
  int helpers_ = 0;
};

// Never destroyed: helpers sleep in it until the process ends. A forked child has none of those
// threads and may have inherited a locked mutex, so it starts over.
ThreadPool* pool = [] {
  platform::on_fork(nullptr, nullptr, [] { pool = new ThreadPool; });
  return new ThreadPool;
}();

}  // namespace

void parallel_for(size_t count, int threads, const std::function<void(size_t)>& body) {
  Job job{body, count, static_cast<int>(std::min<size_t>(count, std::max(threads, 1))) - 1};
  if (job.seats > 0) {
    pool->run(job);
  } else {
    job.drain_front();
  }
}

}  // namespace fastcollate
