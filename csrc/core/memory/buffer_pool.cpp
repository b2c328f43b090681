#include "core/memory/buffer_pool.h"

#include <algorithm>
#include <new>
#include <utility>

#include "core/platform/platform.h"

namespace fastcollate {
namespace {

// An idle buffer is freed after this many requests that it did not fit. One that fits but is
// surplus gets longer, because the number of batches in flight varies with timing.
constexpr uint64_t kPatience = 64, kSurplusFactor = 16;

// At most 1/16 more than asked, so that batches of nearly the same size share buffers.
size_t capacity_for(size_t bytes) {
  size_t step = platform::page_size();
  while (step <= bytes / 32) step *= 2;
  return (bytes + step - 1) / step * step;
}

bool fits(size_t capacity, size_t bytes) { return bytes <= capacity && capacity / 2 <= bytes; }

}  // namespace

BufferPool::Lease BufferPool::reuse(size_t bytes) {
  Buffers doomed;
  const std::lock_guard lock(mutex_);
  collect(doomed);
  ++clock_;

  const uint64_t patience = std::max<uint64_t>(kPatience, 4 * kept_count_);
  for (size_t i = idle_.size(); i-- > 0;) {
    Buffer& buffer = *idle_[i];
    if (fits(buffer.capacity_, bytes)) buffer.last_fit_ = clock_;
    if (clock_ - buffer.last_fit_ > patience ||
        clock_ - buffer.last_used_ > patience * kSurplusFactor) {
      evict(i, doomed);
    }
  }

  // Of equals, the most recently used: it may still be in cache, and the others get to age.
  auto best = idle_.end();
  for (auto it = idle_.begin(); it != idle_.end(); ++it) {
    if (!fits((*it)->capacity_, bytes)) continue;
    if (best == idle_.end() || (*it)->capacity_ <= (*best)->capacity_) best = it;
  }
  if (best == idle_.end()) return nullptr;
  if (!(*best)->on_reuse()) {
    evict(best - idle_.begin(), doomed);
    return nullptr;
  }
  Lease lease(best->release());
  idle_.erase(best);
  lease->forks_ = forks_;
  ++stats_.reused;
  return lease;
}

BufferPool::Lease BufferPool::allocate(size_t bytes, int threads) {
  if (bytes > SIZE_MAX / 4) throw std::bad_alloc();
  const size_t capacity = capacity_for(bytes);
  uint64_t forks;
  {
    Buffers doomed;
    const std::lock_guard lock(mutex_);
    // The new buffer can stand in for a somewhat smaller one. So growing batches leave no trail.
    const auto smaller = std::find_if(idle_.begin(), idle_.end(), [&](const auto& buffer) {
      return buffer->capacity_ < bytes && fits(capacity, buffer->capacity_);
    });
    if (smaller != idle_.end()) evict(smaller - idle_.begin(), doomed);
    if (capacity <= byte_limit_) make_room(capacity, 1, doomed);
    forks = forks_;
  }

  std::unique_ptr<Buffer> buffer = factory_(capacity, threads);  // slow, so without the lock
  const std::lock_guard lock(mutex_);
  buffer->pool_ = this;
  buffer->forks_ = forks;
  buffer->kept_ = has_room(capacity, 1);
  if (buffer->kept_) {
    kept_bytes_ += capacity;
    ++kept_count_;
  } else {
    buffer->retire();
    ++stats_.unkept;
  }
  all_bytes_ += capacity;
  ++stats_.allocated;
  ++stats_.buffers;
  return Lease(buffer.release());
}

void BufferPool::give_back(Buffer* returned) {
  Buffers doomed;
  std::unique_ptr<Buffer> buffer(returned);
  const std::lock_guard lock(mutex_);
  if (buffer->forks_ != forks_ || !has_room(0, 0)) disown(*buffer);
  file(std::move(buffer), doomed);
  returned_.notify_all();
}

bool BufferPool::wait_for_idle(size_t bytes, size_t count, std::chrono::duration<double> timeout) {
  Buffers doomed;
  std::unique_lock lock(mutex_);
  return returned_.wait_for(lock, timeout, [&] {
    collect(doomed);
    const auto holds = [&](const auto& buffer) { return fits(buffer->capacity_, bytes); };
    return static_cast<size_t>(std::count_if(idle_.begin(), idle_.end(), holds)) >= count;
  });
}

void BufferPool::set_limits(size_t bytes, size_t count) {
  Buffers doomed;
  const std::lock_guard lock(mutex_);
  byte_limit_ = bytes;
  count_limit_ = count;
  collect(doomed);
  make_room(0, 0, doomed);
}

void BufferPool::free_idle() {
  Buffers doomed;
  const std::lock_guard lock(mutex_);
  collect(doomed);
  while (!idle_.empty()) evict(idle_.size() - 1, doomed);
}

PoolStats BufferPool::stats() {
  Buffers doomed;
  const std::lock_guard lock(mutex_);
  collect(doomed);
  PoolStats stats = stats_;
  for (const auto& buffer : idle_) stats.bytes_idle += buffer->capacity_;
  stats.bytes_in_use = all_bytes_ - stats.bytes_idle;
  return stats;
}

void BufferPool::before_fork() {
  mutex_.lock();
  ++forks_;
  for (const auto& buffer : idle_) buffer->on_fork_while_idle();
}

void BufferPool::after_fork_in_parent() { mutex_.unlock(); }

void BufferPool::after_fork_in_child() {
  // Inherited leases are the parent's expense: they must not fill the child's limits.
  kept_bytes_ = kept_count_ = 0;
  born_ = forks_;
  new (&returned_) std::condition_variable;  // its waiters are not in this process
  for (Buffers* buffers : {&idle_, &away_}) {
    for (const auto& buffer : *buffers) all_bytes_ -= buffer->capacity_;
    stats_.buffers -= buffers->size();
    buffers->clear();
  }
  stats_.reused = stats_.allocated = stats_.unkept = 0;
  mutex_.unlock();
}

void BufferPool::file(std::unique_ptr<Buffer> buffer, Buffers& doomed) {
  buffer->last_used_ = buffer->last_fit_ = clock_;
  switch (buffer->state()) {
    case Buffer::State::kFree:
      return idle_.push_back(std::move(buffer));
    case Buffer::State::kBusy:
      return away_.push_back(std::move(buffer));
    case Buffer::State::kSpent:
      disown(*buffer);
      all_bytes_ -= buffer->capacity_;
      --stats_.buffers;
      return doomed.push_back(std::move(buffer));
  }
}

void BufferPool::collect(Buffers& doomed) {
  for (auto& buffer : std::exchange(away_, {})) file(std::move(buffer), doomed);
}

void BufferPool::make_room(size_t bytes, size_t count, Buffers& doomed) {
  while (!has_room(bytes, count) && !idle_.empty()) evict(0, doomed);
}

void BufferPool::evict(size_t index, Buffers& doomed) {
  std::unique_ptr<Buffer> buffer = std::move(idle_[index]);
  idle_.erase(idle_.begin() + static_cast<ptrdiff_t>(index));
  disown(*buffer);
  file(std::move(buffer), doomed);
}

void BufferPool::disown(Buffer& buffer) {
  buffer.retire();
  if (!std::exchange(buffer.kept_, false) || buffer.forks_ < born_) return;
  kept_bytes_ -= buffer.capacity_;
  --kept_count_;
}

bool BufferPool::has_room(size_t bytes, size_t count) const {
  return kept_bytes_ + bytes <= byte_limit_ && kept_count_ + count <= count_limit_;
}

}  // namespace fastcollate
