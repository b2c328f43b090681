// Decides which buffers are reused, kept and freed. Private memory and shared slabs each have a
// pool.
//
// A buffer is leased (its owner has it), away (the lease has ended, but another process still uses
// it), or idle. Only idle buffers are handed out, and the pool never waits for one.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

namespace fastcollate {

class BufferPool;

class Buffer {
 public:
  enum class State { kFree, kBusy, kSpent };

  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  virtual ~Buffer() = default;

  char* data() const { return data_; }
  size_t capacity() const { return capacity_; }

 protected:
  explicit Buffer(size_t capacity) : capacity_(capacity) {}

  // The pool calls these, under its lock.
  virtual State state() const = 0;  // what may be done with the buffer once its lease has ended
  virtual void retire() = 0;        // from now on the state is never kFree
  virtual bool on_reuse() = 0;      // false if it cannot be used after all
  virtual void on_fork_while_idle() {}

  char* data_ = nullptr;

 private:
  friend class BufferPool;
  const size_t capacity_;
  BufferPool* pool_ = nullptr;
  bool kept_ = false;                      // counts against the limits
  uint64_t forks_ = 0;                     // the pool's count of forks when the lease began
  uint64_t last_used_ = 0, last_fit_ = 0;  // on the pool's clock
};

struct PoolStats {
  uint64_t reused = 0, allocated = 0;  // together, all leases
  uint64_t unkept = 0;                 // of the allocated: beyond the limits, so used only once
  uint64_t bytes_in_use = 0, bytes_idle = 0, buffers = 0;
};

class BufferPool {
 public:
  struct GiveBack {
    void operator()(Buffer* buffer) const { buffer->pool_->give_back(buffer); }
  };
  // May end on any thread. The pool must outlive it.
  using Lease = std::unique_ptr<Buffer, GiveBack>;
  using Factory = std::unique_ptr<Buffer> (*)(size_t capacity, int threads);

  explicit BufferPool(Factory factory) : factory_(factory) {}

  // An idle buffer that holds `bytes` without much waste, or null.
  Lease reuse(size_t bytes);
  // A new buffer, with its pages in place. Throws what the factory throws.
  Lease allocate(size_t bytes, int threads);

  // Whether `count` idle buffers hold `bytes`, now or within that time. Only for work that is done
  // ahead: nothing that a caller needs may wait for a buffer.
  bool wait_for_idle(size_t bytes, size_t count, std::chrono::duration<double> timeout);

  // Bounds the buffers that are kept, whether leased, away or idle.
  void set_limits(size_t bytes, size_t count);
  void free_idle();
  PoolStats stats();

  // For pthread_atfork. A buffer leased at a fork is never reused: a slab because the child may
  // still read it, private memory because its pages have become copy-on-write.
  void before_fork();
  void after_fork_in_parent();
  void after_fork_in_child();

 private:
  using Buffers = std::vector<std::unique_ptr<Buffer>>;

  void give_back(Buffer* buffer);

  // These need the lock. They move buffers to `doomed`, to be destroyed once it is released.
  void file(std::unique_ptr<Buffer> buffer, Buffers& doomed);
  void collect(Buffers& doomed);
  void make_room(size_t bytes, size_t count, Buffers& doomed);
  void evict(size_t index, Buffers& doomed);

  void disown(Buffer& buffer);
  bool has_room(size_t bytes, size_t count) const;

  const Factory factory_;
  std::mutex mutex_;  // guards all below
  std::condition_variable returned_;
  Buffers idle_;  // least recently used first
  Buffers away_;
  size_t byte_limit_ = SIZE_MAX, count_limit_ = SIZE_MAX;
  size_t kept_bytes_ = 0, kept_count_ = 0;
  size_t all_bytes_ = 0;
  uint64_t clock_ = 0;  // requests so far
  uint64_t forks_ = 0;
  uint64_t born_ = 0;  // the count of forks that made this process
  PoolStats stats_;    // but for its byte counts
};

}  // namespace fastcollate
