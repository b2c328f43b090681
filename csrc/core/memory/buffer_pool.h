// Decides which buffers are reused, kept and freed. Private memory and shared slabs each have a
// pool, and both count against the rank's ledger.
//
// A buffer is leased (its owner has it), away (the lease has ended, but another process still uses
// it), or idle. Only idle buffers are handed out, and the pool never waits for one. An idle buffer
// is freed when
//
// - it is surplus to what the recent requests needed, or has long been passed over;
// - it has been idle for a few seconds;
// - another loader of the rank has taken over, and needs memory of its own.
//
// A request costs the same however many buffers there are.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "core/memory/rank_ledger.h"

namespace fastcollate {

class BufferPool;

using Clock = std::chrono::steady_clock;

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
  virtual void on_return(RankLedger&) {}            // from whoever else had it
  virtual size_t descriptors() const { return 0; }  // that it has to itself

  char* data_ = nullptr;

 private:
  friend class BufferPool;
  const size_t capacity_;
  BufferPool* pool_ = nullptr;
  bool kept_ = false;   // counts against the limits
  uint64_t forks_ = 0;  // the pool's count of forks when the lease began

  // While it is idle: since when, by three measures, and its place in the pool.
  uint64_t idle_since_request_ = 0, idle_since_bytes_ = 0;
  Clock::time_point idle_since_;
  std::list<std::unique_ptr<Buffer>>::iterator by_age_;
  std::multimap<size_t, Buffer*>::iterator by_capacity_;
};

struct PoolStats {
  uint64_t reused = 0, allocated = 0;  // together, all leases
  uint64_t unkept = 0;                 // of the allocated: beyond the limits, so used only once
  uint64_t bytes_in_use = 0, bytes_idle = 0, buffers = 0;
};

class BufferPool {
 public:
  static constexpr std::chrono::seconds kLongestIdle{5};

  struct GiveBack {
    void operator()(Buffer* buffer) const { buffer->pool_->give_back(buffer); }
  };
  // May end on any thread. The pool must outlive it.
  using Lease = std::unique_ptr<Buffer, GiveBack>;
  using Factory = std::function<std::unique_ptr<Buffer>(size_t capacity, int threads)>;

  BufferPool(Factory factory, RankLedger& ledger) : factory_(std::move(factory)), ledger_(ledger) {}

  // An idle buffer that holds `bytes` and is less than twice as large, or null.
  Lease reuse(size_t bytes);
  // A new buffer, with its pages in place. Throws what the factory throws.
  Lease allocate(size_t bytes, int threads);

  // Whether `count` idle buffers hold `bytes`, now or within that time. Only for work that is done
  // ahead: nothing that a caller needs may wait for a buffer.
  bool wait_for_idle(size_t bytes, size_t count, std::chrono::duration<double> timeout);

  // Frees what has become due without any request. False if there is no buffer left to look after.
  bool tend(Clock::time_point now);

  // Whether a buffer is idle, or may soon be because batches are being made.
  bool is_busy();

  // Bounds the descriptors of the buffers that are kept, whether leased, away or idle.
  void set_descriptor_limit(size_t count);
  // Frees idle buffers until the ledger has room for that much, or none is left.
  void make_room(size_t bytes);
  void free_idle();
  // With `refresh`, first looks at every buffer that is away.
  PoolStats stats(bool refresh = true);

  // For pthread_atfork. A buffer leased at a fork is never reused: a slab because the child may
  // still read it, private memory because its pages have become copy-on-write.
  void before_fork();
  void after_fork_in_parent();
  void after_fork_in_child();

 private:
  using Buffers = std::vector<std::unique_ptr<Buffer>>;

  // What a stretch of requests asked for.
  struct Demand {
    uint64_t requests = 0, bytes = 0, most_in_use = 0, most_bytes_in_use = 0, largest = 0;
  };

  void give_back(Buffer* buffer);

  // These need the lock. They move buffers to `doomed`, to be destroyed once it is released.
  void file(std::unique_ptr<Buffer> buffer, Buffers& doomed);
  void collect(size_t most, Buffers& doomed);
  void trim(Buffers& doomed);
  void make_room(size_t bytes, Buffers& doomed);
  void evict(Buffer& buffer, Buffers& doomed);

  void note_request(size_t bytes);
  Buffer* best_fit(size_t bytes) const;
  std::unique_ptr<Buffer> take_idle(Buffer& buffer);
  void disown(Buffer& buffer);

  const Factory factory_;
  RankLedger& ledger_;
  std::mutex mutex_;  // guards all below
  std::condition_variable returned_;
  std::list<std::unique_ptr<Buffer>> idle_;     // least recently used first
  std::multimap<size_t, Buffer*> by_capacity_;  // the same; of equals, the most recent last
  std::deque<std::unique_ptr<Buffer>> away_;    // least recently looked at first
  size_t descriptor_limit_ = SIZE_MAX, kept_descriptors_ = 0;
  size_t all_bytes_ = 0, idle_bytes_ = 0;
  uint64_t requests_ = 0, requested_bytes_ = 0;
  Clock::time_point last_request_;
  Demand recent_, earlier_;
  RankLedger::Activity activity_;   // at the last request
  uint64_t requests_in_a_row_ = 0;  // with none from another group between them
  uint64_t forks_ = 0;
  uint64_t born_ = 0;  // the count of forks that made this process
  PoolStats stats_;    // but for its byte counts
};

}  // namespace fastcollate
