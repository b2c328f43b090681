#include "queue.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace stand_in {
namespace {

// A real queue is finite too: the host blocks when it is full.
constexpr size_t kMostPending = 1024;

}  // namespace

bool Position::passed() const {
  while (queue && queue->finished_ < count) {
    const Position& awaited = queue->pending_.front().after;
    if (!awaited.queue || !awaited.passed()) return false;
    queue->run_next();  // a wait that is over takes no time
  }
  return true;
}

void Position::run_to() const {
  while (queue && queue->finished_ < count) queue->run_next();
}

void Queue::push(Operation operation) {
  if (pending_.size() == kMostPending) run_next();
  pending_.push_back(std::move(operation));
}

bool Queue::touches(const char* start, size_t size) const {
  return std::any_of(pending_.begin(), pending_.end(), [&](const Operation& operation) {
    const auto overlaps = [&](const char* other) {
      return other && other < start + size && start < other + operation.size;
    };
    return overlaps(operation.source) || overlaps(operation.destination);
  });
}

void Queue::run_next() {
  const Operation& next = pending_.front();
  next.after.run_to();  // only ever an earlier operation, so this cannot come back to `next`
  if (next.source) {
    std::memmove(next.destination, next.source, next.size);
  } else if (next.destination) {
    std::memset(next.destination, next.fill, next.size);
  }
  pending_.pop_front();
  ++finished_;
}

}  // namespace stand_in
