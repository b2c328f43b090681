// A block is the memory of one field of one batch, wherever it lives. Destroying it, on any thread
// and at any time up to the end of the process, gives the memory back.
#pragma once

#include <cstddef>
#include <memory>

#include "core/memory/buffer_pool.h"
#include "core/memory/slab.h"
#include "core/memory/slab_mappings.h"

namespace fastcollate {

// Smaller fields come from the heap and travel by value, so keeping them keeps no buffer.
inline constexpr size_t kSmallBytes = size_t{64} << 10;

enum class Place {
  kPrivate,
  kShared,  // in a worker: a slab, or private memory that is sent by value
};

// The process's pools and mappings. They are never destroyed, and they see to forks themselves.
BufferPool& pool_for(Place place);
SlabMappings& slab_mappings();
RankLedger& rank_ledger();
// As RankLedger::set_limit.
void set_memory_limit(size_t bytes, uint64_t group, size_t group_size);
// Whether the ledger has room for that much, once idle buffers have made way.
bool make_room(size_t bytes);
void free_idle_memory();

// Sees that a thread frees what becomes due while no batch is asked for. It ends with the last
// buffer. Call this after a block has been allocated or received.
void start_tending();

// Whether the consumer copies a block to pinned memory as it arrives.
enum class Pinning {
  kNever,
  kWithLoader,  // if its loader would pin it anyway
  kAlways,
};

// How a range of memory goes to another process.
struct Departure {
  enum Way {
    kNotOurs,  // which includes received blocks: their workers know of no third process
    kInPlace,  // the ticket is issued, and holds the slab until it is received
    kByValue,
  };
  Way way = kNotOurs;
  Pinning pin = Pinning::kNever;
  Ticket ticket{};
  size_t offset = 0;
};

class Block {
 public:
  // Null if that would take a new buffer.
  static std::unique_ptr<Block> reuse(size_t bytes, Place place);
  // Throws std::bad_alloc.
  static std::unique_ptr<Block> allocate(size_t bytes, Place place, int threads);
  // Throws as SlabMappings::receive.
  static std::unique_ptr<Block> receive(const Ticket& ticket, size_t offset, size_t bytes);

  // Looks the range up among the shared blocks. The caller must keep it alive.
  static Departure depart(const char* data, size_t bytes);

  Block(const Block&) = delete;
  ~Block();

  char* data() const { return data_; }
  size_t size() const { return size_; }

  // The slab that the block lies in, if that is this process's to send.
  Slab* own_slab() const;
  // The file that it lies in, whoever owns it.
  const SlabFileView* slab_file() const;

  // Only its first departure asks for this, or a batch sent
  // row by row would be copied whole for each row.
  Pinning pin_on_arrival = Pinning::kNever;

 private:
  explicit Block(size_t size) : size_(size) {}
  static std::unique_ptr<Block> of(BufferPool::Lease lease, size_t bytes, Place place);
  void list();

  char* data_ = nullptr;  // from the heap unless there is a lease or a receipt
  const size_t size_;
  BufferPool::Lease lease_;
  SlabMappings::Receipt receipt_{nullptr, SlabMappings::Release{0}};
  bool listed_ = false;
  bool departed_ = false;  // under the listing's lock
};

}  // namespace fastcollate
