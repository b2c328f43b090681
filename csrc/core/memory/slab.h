// Slabs: buffers that a worker fills, a consumer reads in place, and the worker then fills again.
//
// A slab lies in an anonymous shared file, which ends with a header for each of its slabs. Through
// that the two processes agree, with no message from consumer to worker:
//
//   worker                          consumer
//   send():    ++holders, ++unread
//          --------- Ticket ------->
//                                   receive(): maps the file unless it has already; --unread
//                                   ~Receipt:  --holders
//   reuses the slab once its own lease has ended and holders is 0
//
// Counting lets one slab travel in many messages. A retired slab is never reused: the worker closes
// it as soon as unread is 0. Whoever then finds that it has no holder gives its pages back, unless
// a forked child may be reading them. The file has no name, so nothing is left behind, however the
// processes end.
//
// A file has one slab, until a process has many small ones. Then they share files, so that a sample
// with thousands of fields needs few descriptors and mappings. Each is still reused and freed
// alone.
//
// For split batches the roles are swapped: the loader's process owns the slab and lends it, by the
// same tickets, to workers that write to it.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

#include "core/memory/buffer_pool.h"
#include "core/platform/platform.h"

namespace fastcollate {

// All zeros is a new slab.
struct SlabHeader {
  std::atomic<uint64_t> generation;  // how often it has been reused
  std::atomic<uint64_t> unread;      // tickets on their way
  std::atomic<uint64_t> holders;     // those, and live receipts; release orders reads before reuse
  std::atomic<bool> retired;         // set by either side, and before the setter lets go
  std::atomic<bool> inherited;       // by a forked child, whom nobody counts
  std::atomic<bool> closed;          // the worker is done with it: no ticket will come
};
static_assert(std::atomic<uint64_t>::is_always_lock_free, "a lock would not span processes");

struct SlabFileHeader {
  uint64_t token;            // with the pid, names the file; set before any ticket exists
  std::atomic<bool> closed;  // as are all its slabs, and no further one will be made
  // The consumer's ledger, which the first to receive from the file writes once.
  std::atomic<bool> ledger_claimed, ledger_written;
  platform::FileAddress ledger;
};

// A file of slabs as one process sees it, be that its owner or another.
struct SlabFileView {
  platform::FileAddress address;
  char* data;
  size_t capacity, slabs;  // the first is that of each slab

  size_t bytes() const;
  char* slab(size_t index) const { return data + index * capacity; }
  SlabFileHeader& header() const { return *reinterpret_cast<SlabFileHeader*>(slab(slabs)); }
  SlabHeader& header(size_t index) const {
    return reinterpret_cast<SlabHeader*>(&header() + 1)[index];
  }

  // Gives the slab's pages back, if nobody can be reading them. Its owner must be done with it.
  void discard_if_unused(size_t index) const;
};

// Good for one receive().
struct Ticket {
  platform::FileAddress file;
  uint64_t token, generation;
  size_t capacity, slabs, index;
};

// The owner's side of a file.
class SlabFile {
 public:
  // Throws as platform::create_shared.
  SlabFile(size_t capacity, size_t slabs);
  SlabFile(const SlabFile&) = delete;
  ~SlabFile();

  // False in a forked child, which may read the slabs but has no part in the protocol.
  bool owned() const { return view_.address.pid == platform::process_id(); }
  const SlabFileView& view() const { return view_; }

  static size_t open_count();  // in this process

 private:
  SlabFileView view_;
};

class Slab final : public Buffer {
 public:
  // Throws std::bad_alloc.
  Slab(std::shared_ptr<SlabFile> file, size_t index, int threads);
  ~Slab() override;

  bool owned() const { return file_->owned(); }
  const SlabFileView& file() const { return file_->view(); }

  // For these the caller must hold the lease, and owned() must be true.
  Ticket send();
  // Gives up on the tickets and receipts that are out. The slab is never reused, so a holder that
  // still writes to it does no harm, and one that has died does not keep it for ever.
  void recall();
  // A forked child is about to get the slab, so nobody may give its pages back.
  void mark_inherited() { header_.inherited = true; }

  static size_t count();  // in this process

 private:
  State state() const override;
  void retire() override;
  bool on_reuse() override;
  void on_return(RankLedger& ledger) override;
  size_t descriptors() const override { return file().slabs == 1; }

  const std::shared_ptr<SlabFile> file_;
  const size_t index_;
  SlabHeader& header_;
};

// Finds each new slab its file.
class SlabAllocator {
 public:
  // A BufferPool::Factory. Throws as platform::create_shared.
  std::unique_ptr<Buffer> make(size_t capacity, int threads);

  // For pthread_atfork.
  void before_fork() { mutex_.lock(); }
  void after_fork_in_parent() { mutex_.unlock(); }
  void after_fork_in_child();

 private:
  struct Filling {
    std::weak_ptr<SlabFile> file;
    size_t used = 0;
  };

  std::mutex mutex_;
  std::map<size_t, Filling> filling_;  // by capacity, the latest file of several slabs
};

}  // namespace fastcollate
