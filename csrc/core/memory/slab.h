// Slabs: buffers that a worker fills, a consumer reads in place, and the worker then fills again.
//
// A slab is an anonymous shared file. Its last page is a header through which the two processes
// agree, with no message from consumer to worker:
//
//   worker                          consumer
//   send():    ++holders, ++unread
//          --------- Ticket ------->
//                                   receive(): maps the file unless it has already; --unread
//                                   ~Receipt:  --holders
//   reuses the slab once its own lease has ended and holders is 0
//
// Counting lets one slab travel in many messages. A retired slab is never reused: the worker closes
// it as soon as unread is 0, and the memory lasts until the last process unmaps it. The file has no
// name, so nothing is left behind, however the processes end.
//
// For split batches the roles are swapped: the loader's process owns the slab and lends it, by the
// same tickets, to workers that write to it.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "core/memory/buffer_pool.h"
#include "core/platform/platform.h"

namespace fastcollate {

struct SlabHeader {
  uint64_t token;                    // with the pid, names the slab; set before any ticket exists
  std::atomic<uint64_t> generation;  // how often it has been reused
  std::atomic<uint64_t> unread;      // tickets on their way
  std::atomic<uint64_t> holders;     // those, and live receipts; release orders reads before reuse
  std::atomic<bool> retired;         // set by either side, and before the setter lets go
  std::atomic<bool> closed;          // the worker has closed the file: no ticket will come

  static size_t file_size(size_t capacity) { return capacity + platform::page_size(); }
};
static_assert(std::atomic<uint64_t>::is_always_lock_free, "a lock would not span processes");

// A slab as one process sees it, be that its owner or another.
struct MappedSlab {
  platform::FileAddress file;
  char* data;
  size_t capacity;

  SlabHeader& header() const { return *reinterpret_cast<SlabHeader*>(data + capacity); }
};

// Good for one receive().
struct Ticket {
  platform::FileAddress file;
  uint64_t token, generation;
  size_t capacity;
};

class Slab final : public Buffer {
 public:
  // A BufferPool::Factory. Throws as platform::create_shared.
  static std::unique_ptr<Buffer> make(size_t capacity, int threads);

  explicit Slab(size_t capacity);
  ~Slab() override;

  // False in a forked child, which may read the slab but has no part in the protocol.
  bool owned() const { return file_.pid == platform::process_id(); }

  MappedSlab mapped() const { return {file_, data_, capacity()}; }

  // For these the caller must hold the lease, and owned() must be true.
  Ticket send();
  // Gives up on the tickets and receipts that are out. The slab is never reused, so a holder that
  // still writes to it does no harm, and one that has died does not keep it for ever.
  void recall();

 private:
  State state() const override;
  void retire() override;
  bool on_reuse() override;

  platform::FileAddress file_;
  SlabHeader* header_;
};

}  // namespace fastcollate
