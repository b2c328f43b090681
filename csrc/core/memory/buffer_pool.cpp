#include "core/memory/buffer_pool.h"

#include <algorithm>
#include <new>
#include <utility>

#include "core/platform/platform.h"

namespace fastcollate {
namespace {

// Demand is measured over at least this many requests. A buffer that is within it still goes after
// kPatience times as many, which is long because the number of batches in flight varies with
// timing.
constexpr uint64_t kShortestWindow = 64, kPatience = 16;

// How many buffers that are away get a look: with each request, and where none that is idle fits.
// Either costs a small part of what follows it.
constexpr size_t kQuickLook = 8, kLongLook = 256;

// At most 1/16 more than asked, so that batches of nearly the same size share buffers.
size_t capacity_for(size_t bytes) {
  size_t step = platform::page_size();
  while (step <= bytes / 32) step *= 2;
  return (bytes + step - 1) / step * step;
}

// A slab has a page of header besides.
bool fits(size_t capacity, size_t bytes) {
  return bytes <= capacity &&
         ((capacity + platform::page_size()) / 2 <= bytes || capacity == capacity_for(bytes));
}

}  // namespace

BufferPool::Lease BufferPool::reuse(size_t bytes) {
  Buffers doomed;
  const std::lock_guard lock(mutex_);
  collect(kQuickLook, doomed);
  Buffer* best = best_fit(bytes);
  if (!best) {
    collect(kLongLook, doomed);
    best = best_fit(bytes);
  }
  note_request(bytes);
  Lease lease;
  if (best && !best->on_reuse()) {
    evict(*best, doomed);
  } else if (best) {
    lease.reset(take_idle(*best).release());
    lease->forks_ = forks_;
    ++stats_.reused;
  }
  trim(doomed);
  return lease;
}

BufferPool::Lease BufferPool::allocate(size_t bytes, int threads) {
  if (bytes > SIZE_MAX / 4) throw std::bad_alloc();
  const size_t capacity = capacity_for(bytes);
  uint64_t forks;
  {
    Buffers doomed;
    const std::lock_guard lock(mutex_);
    ledger_.note_growth();
    // The new buffer can stand in for a slightly smaller one, and while batches grow for any that
    // it fits. So they leave no trail.
    const bool growing = bytes >= std::max(recent_.largest, earlier_.largest);
    if (auto next = by_capacity_.lower_bound(bytes); next != by_capacity_.begin()) {
      Buffer& smaller = *(--next)->second;
      if (smaller.capacity_ > capacity / 4 * (growing ? 2 : 3)) evict(smaller, doomed);
    }
    make_room(capacity, doomed);
    forks = forks_;
  }

  std::unique_ptr<Buffer> buffer = factory_(capacity, threads);  // slow, so without the lock
  Buffers doomed;
  const std::lock_guard lock(mutex_);
  buffer->pool_ = this;
  buffer->forks_ = forks;
  const size_t descriptors = buffer->descriptors();
  if (kept_descriptors_ + descriptors > descriptor_limit_ && !idle_.empty()) {
    evict(*idle_.front(), doomed);
  }
  buffer->kept_ = kept_descriptors_ + descriptors <= descriptor_limit_ && ledger_.try_add(capacity);
  if (buffer->kept_) {
    kept_descriptors_ += descriptors;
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
  if (buffer->forks_ != forks_ || (buffer->kept_ && !ledger_.has_room(0))) disown(*buffer);
  file(std::move(buffer), doomed);
  returned_.notify_all();
}

bool BufferPool::wait_for_idle(size_t bytes, size_t count, std::chrono::duration<double> timeout) {
  Buffers doomed;
  std::unique_lock lock(mutex_);
  return returned_.wait_for(lock, timeout, [&] {
    collect(kLongLook, doomed);
    size_t found = 0;
    for (auto it = by_capacity_.lower_bound(bytes);
         found < count && it != by_capacity_.end() && fits(it->first, bytes); ++it) {
      ++found;
    }
    return found == count;
  });
}

bool BufferPool::tend(Clock::time_point now) {
  Buffers doomed;
  const std::lock_guard lock(mutex_);
  collect(4 * kLongLook, doomed);
  // Loaders that take turns never get through their buffers in a row, and must keep them.
  const bool taken_over =
      requests_in_a_row_ >= stats_.buffers && ledger_.others_grew_since(activity_);
  while (!idle_.empty() && (taken_over || now - idle_.front()->idle_since_ > kLongestIdle)) {
    evict(*idle_.front(), doomed);
  }
  if (!idle_.empty()) make_room(0, doomed);
  return stats_.buffers > 0;
}

bool BufferPool::is_busy() {
  const std::lock_guard lock(mutex_);
  return !idle_.empty() || Clock::now() - last_request_ < kLongestIdle;
}

void BufferPool::set_descriptor_limit(size_t count) {
  const std::lock_guard lock(mutex_);
  descriptor_limit_ = count;
}

void BufferPool::make_room(size_t bytes) {
  Buffers doomed;
  const std::lock_guard lock(mutex_);
  collect(kLongLook, doomed);
  make_room(bytes, doomed);
}

void BufferPool::free_idle() {
  Buffers doomed;
  const std::lock_guard lock(mutex_);
  collect(SIZE_MAX, doomed);
  while (!idle_.empty()) evict(*idle_.back(), doomed);
}

PoolStats BufferPool::stats(bool refresh) {
  Buffers doomed;
  const std::lock_guard lock(mutex_);
  if (refresh) collect(SIZE_MAX, doomed);
  PoolStats stats = stats_;
  stats.bytes_idle = idle_bytes_;
  stats.bytes_in_use = all_bytes_ - idle_bytes_;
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
  kept_descriptors_ = 0;
  born_ = forks_;
  new (&returned_) std::condition_variable;  // its waiters are not in this process
  for (const auto& buffer : away_) all_bytes_ -= buffer->capacity_;
  all_bytes_ -= std::exchange(idle_bytes_, 0);
  stats_.buffers -= idle_.size() + away_.size();
  by_capacity_.clear();
  idle_.clear();
  away_.clear();
  recent_ = earlier_ = {};
  requests_in_a_row_ = stats_.reused = stats_.allocated = stats_.unkept = 0;
  mutex_.unlock();
}

void BufferPool::file(std::unique_ptr<Buffer> owned, Buffers& doomed) {
  Buffer& buffer = *owned;
  switch (buffer.state()) {
    case Buffer::State::kFree:
      buffer.on_return(ledger_);
      buffer.idle_since_ = Clock::now();
      buffer.idle_since_request_ = requests_;
      buffer.idle_since_bytes_ = requested_bytes_;
      buffer.by_age_ = idle_.insert(idle_.end(), std::move(owned));
      buffer.by_capacity_ = by_capacity_.emplace(buffer.capacity_, &buffer);
      idle_bytes_ += buffer.capacity_;
      return;
    case Buffer::State::kBusy:
      return away_.push_back(std::move(owned));
    case Buffer::State::kSpent:
      buffer.on_return(ledger_);
      disown(buffer);
      all_bytes_ -= buffer.capacity_;
      --stats_.buffers;
      return doomed.push_back(std::move(owned));
  }
}

void BufferPool::collect(size_t most, Buffers& doomed) {
  for (size_t left = std::min(most, away_.size()); left > 0; --left) {
    std::unique_ptr<Buffer> buffer = std::move(away_.front());
    away_.pop_front();
    file(std::move(buffer), doomed);
  }
}

// A loader's pools may keep twice what it has had in use at once. Its workers seldom meet their
// largest batches at the same time, so each counts its usual need, and little of its peak beyond.
void BufferPool::trim(Buffers& doomed) {
  const uint64_t most_in_use = std::max(recent_.most_in_use, earlier_.most_in_use);
  const uint64_t mean = (recent_.bytes + earlier_.bytes) / (recent_.requests + earlier_.requests);
  const uint64_t peak = std::max(recent_.most_bytes_in_use, earlier_.most_bytes_in_use);
  const uint64_t usual = std::min(peak, mean * most_in_use * 3 / 2);
  const uint64_t workers = ledger_.group_size();
  const uint64_t need = usual + (peak - usual) / (workers * workers);
  const uint64_t window = std::max(kShortestWindow, 4 * most_in_use);
  for (int freed = 0; freed < 2 && !idle_.empty(); ++freed) {
    const bool surplus = idle_bytes_ > 2 * need;
    Buffer& oldest = *idle_.front();
    Buffer& largest = *by_capacity_.lower_bound(by_capacity_.rbegin()->first)->second;
    if (requests_ - oldest.idle_since_request_ > (surplus ? 1 : kPatience) * window) {
      evict(oldest, doomed);
    } else if (surplus && requested_bytes_ - largest.idle_since_bytes_ > largest.capacity_ / 4) {
      evict(largest, doomed);  // but not one that only sits out a few small requests
    }
  }
}

void BufferPool::make_room(size_t bytes, Buffers& doomed) {
  if (!ledger_.could_hold(bytes)) return;
  while (!idle_.empty() && !ledger_.has_room(bytes)) evict(*idle_.front(), doomed);
}

void BufferPool::evict(Buffer& buffer, Buffers& doomed) {
  disown(buffer);
  file(take_idle(buffer), doomed);
}

void BufferPool::note_request(size_t bytes) {
  if (recent_.requests >= std::max(kShortestWindow, 4 * recent_.most_in_use)) {
    earlier_ = std::exchange(recent_, {});
  }
  last_request_ = Clock::now();
  ++requests_, ++recent_.requests;
  requested_bytes_ += bytes, recent_.bytes += bytes;
  recent_.most_in_use = std::max<uint64_t>(recent_.most_in_use, stats_.buffers - idle_.size() + 1);
  recent_.most_bytes_in_use =
      std::max<uint64_t>(recent_.most_bytes_in_use, all_bytes_ - idle_bytes_ + bytes);
  recent_.largest = std::max<uint64_t>(recent_.largest, bytes);
  const uint64_t switches = std::exchange(activity_, ledger_.note_request()).switches;
  requests_in_a_row_ = activity_.switches == switches ? requests_in_a_row_ + 1 : 1;
}

// Of equals, the most recently used: it may still be in cache, and the others get to age.
Buffer* BufferPool::best_fit(size_t bytes) const {
  const auto smallest = by_capacity_.lower_bound(bytes);
  if (smallest == by_capacity_.end() || !fits(smallest->first, bytes)) return nullptr;
  return std::prev(by_capacity_.upper_bound(smallest->first))->second;
}

std::unique_ptr<Buffer> BufferPool::take_idle(Buffer& buffer) {
  std::unique_ptr<Buffer> owned = std::move(*buffer.by_age_);
  idle_.erase(buffer.by_age_);
  by_capacity_.erase(buffer.by_capacity_);
  idle_bytes_ -= buffer.capacity_;
  return owned;
}

void BufferPool::disown(Buffer& buffer) {
  buffer.retire();
  if (!std::exchange(buffer.kept_, false) || buffer.forks_ < born_) return;
  ledger_.remove(buffer.capacity_);
  kept_descriptors_ -= buffer.descriptors();
}

}  // namespace fastcollate
