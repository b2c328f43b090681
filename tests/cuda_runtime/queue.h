// A stream's queue. Work runs only when the host waits for it, or for something ordered after it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <vector>

namespace stand_in {

class Queue;

// The point in a queue after its first `count` operations.
struct Position {
  Queue* queue = nullptr;  // null: a point that has always been passed
  uint64_t count = 0;

  // Runs no copy or kernel to find out.
  bool passed() const;
  void run_to() const;
};

// A copy, a fill, a wait for another queue or, with no field set, a kernel.
struct Operation {
  char* destination = nullptr;
  const char* source = nullptr;  // null for a fill
  size_t size = 0;
  int fill = 0;
  std::shared_ptr<std::vector<char>> staging;  // owns `source`, for a copy from pageable memory
  Position after;
};

class Queue {
 public:
  void push(Operation operation);
  Position end() { return {this, finished_ + pending_.size()}; }

  // Whether an operation that has yet to run reads or writes any of these bytes.
  bool touches(const char* start, size_t size) const;

 private:
  friend Position;
  void run_next();

  std::deque<Operation> pending_;
  uint64_t finished_ = 0;
};

}  // namespace stand_in
