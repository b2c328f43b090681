#include "core/memory/block.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <new>
#include <stdexcept>
#include <system_error>
#include <thread>
#include <utility>

#include "core/kernels/kernels.h"
#include "core/memory/private_buffer.h"
#include "core/platform/platform.h"

namespace fastcollate {
namespace {

constexpr size_t kMostKeptFiles = 256;

struct Memory {
  RankLedger ledger;
  SlabAllocator slabs;
  BufferPool private_pool{make_private_buffer, ledger};
  BufferPool shared_pool{[this](size_t bytes, int threads) { return slabs.make(bytes, threads); },
                         ledger};
  SlabMappings mappings{ledger};

  std::mutex tending_mutex;  // held for a round, so that no fork finds a buffer half freed
  std::atomic<bool> tending{false};

  std::mutex listing_mutex;
  std::map<const char*, Block*> listing;  // the shared blocks, by address
};

Memory& memory = *[] {
  platform::on_fork(
      [] {
        memory.tending_mutex.lock();
        memory.private_pool.before_fork();
        memory.shared_pool.before_fork();
        memory.mappings.before_fork();
        memory.listing_mutex.lock();
        for (const auto& [address, block] : memory.listing) {
          if (Slab* slab = block->own_slab()) slab->mark_inherited();
        }
        memory.slabs.before_fork();
        memory.ledger.before_fork();
      },
      [] {
        memory.ledger.after_fork_in_parent();
        memory.slabs.after_fork_in_parent();
        memory.listing_mutex.unlock();
        memory.mappings.after_fork_in_parent();
        memory.shared_pool.after_fork_in_parent();
        memory.private_pool.after_fork_in_parent();
        memory.tending_mutex.unlock();
      },
      [] {
        memory.ledger.after_fork_in_child();
        memory.slabs.after_fork_in_child();
        memory.listing_mutex.unlock();
        memory.mappings.after_fork_in_child();
        memory.shared_pool.after_fork_in_child();
        memory.private_pool.after_fork_in_child();
        memory.tending = false;
        memory.tending_mutex.unlock();
      });
  return new Memory;
}();

// Each file holds a descriptor in its worker. Half of them are left to the dataset.
bool can_open_slab() { return SlabFile::open_count() < platform::descriptor_limit() / 2; }

// False if nothing is left to look after.
bool tend(bool mappings_too) {
  const std::lock_guard lock(memory.tending_mutex);
  const Clock::time_point now = Clock::now();
  const bool has_private = memory.private_pool.tend(now), has_shared = memory.shared_pool.tend(now);
  return !mappings_too || memory.mappings.forget_dead() || has_private || has_shared;
}

// Idle buffers must make way for another loader about as fast as that one fills new ones.
void keep_tending() {
  constexpr std::chrono::milliseconds kShort{10}, kLong{250};
  for (Clock::time_point next_full{};;) {
    const bool urgent =
        memory.ledger.shared() && (memory.private_pool.is_busy() || memory.shared_pool.is_busy());
    std::this_thread::sleep_for(urgent ? kShort : kLong);
    const bool full = Clock::now() >= next_full;
    if (full) next_full = Clock::now() + kLong;
    if (tend(full)) continue;
    memory.tending = false;
    // A block that came just now may have found the flag still set.
    if (!tend(true) || memory.tending.exchange(true)) return;
  }
}

BufferPool::Lease new_lease(size_t bytes, Place place, int threads) {
  pool_for(place == Place::kShared ? Place::kPrivate : Place::kShared).make_room(bytes);
  if (place == Place::kShared && can_open_slab()) {
    try {
      return memory.shared_pool.allocate(bytes, threads);
    } catch (const std::system_error&) {
      // Out of descriptors: sending by value is slow, but needs none.
    }
  }
  BufferPool::Lease lease = place == Place::kShared ? memory.private_pool.reuse(bytes) : nullptr;
  return lease ? std::move(lease) : memory.private_pool.allocate(bytes, threads);
}

}  // namespace

BufferPool& pool_for(Place place) {
  return place == Place::kShared ? memory.shared_pool : memory.private_pool;
}

SlabMappings& slab_mappings() { return memory.mappings; }

RankLedger& rank_ledger() { return memory.ledger; }

void set_memory_limit(size_t bytes, uint64_t group, size_t group_size) {
  memory.ledger.set_limit(bytes, group, group_size);
  memory.shared_pool.set_descriptor_limit(
      std::min(kMostKeptFiles, platform::descriptor_limit() / 4));
  make_room(0);
}

bool make_room(size_t bytes) {
  memory.private_pool.make_room(bytes);
  memory.shared_pool.make_room(bytes);
  return memory.ledger.has_room(bytes);
}

void start_tending() {
  if (!memory.tending.exchange(true) && !platform::start_thread(keep_tending))
    memory.tending = false;
}

void free_idle_memory() {
  memory.private_pool.free_idle();
  memory.shared_pool.free_idle();
  memory.mappings.free_idle();
}

std::unique_ptr<Block> Block::of(BufferPool::Lease lease, size_t bytes, Place place) {
  std::unique_ptr<Block> block(new Block(bytes));
  block->data_ =
      lease ? lease->data() : static_cast<char*>(operator new(bytes, std::align_val_t{kCacheLine}));
  block->lease_ = std::move(lease);
  if (place == Place::kShared && bytes) block->list();
  return block;
}

std::unique_ptr<Block> Block::reuse(size_t bytes, Place place) {
  if (bytes < kSmallBytes) return of(nullptr, bytes, place);
  BufferPool::Lease lease = pool_for(place).reuse(bytes);
  return lease ? of(std::move(lease), bytes, place) : nullptr;
}

std::unique_ptr<Block> Block::allocate(size_t bytes, Place place, int threads) {
  try {
    return of(new_lease(bytes, place, threads), bytes, place);
  } catch (const std::bad_alloc&) {
    free_idle_memory();
    return of(new_lease(bytes, place, threads), bytes, place);
  }
}

std::unique_ptr<Block> Block::receive(const Ticket& ticket, size_t offset, size_t bytes) {
  if (offset > ticket.capacity || bytes > ticket.capacity - offset) {
    throw std::runtime_error("the range lies outside the worker's buffer");
  }
  SlabMappings::Receipt receipt = memory.mappings.receive(ticket);
  std::unique_ptr<Block> block(new Block(bytes));
  block->data_ = receipt->data + offset;
  block->receipt_ = std::move(receipt);
  return block;
}

Departure Block::depart(const char* data, size_t bytes) {
  const std::lock_guard lock(memory.listing_mutex);
  const auto after = memory.listing.upper_bound(data);
  if (bytes == 0 || after == memory.listing.begin()) return {};
  Block& block = *std::prev(after)->second;
  const size_t offset =
      reinterpret_cast<uintptr_t>(data) - reinterpret_cast<uintptr_t>(block.data_);
  if (offset + bytes > block.size_) return {};

  const bool again = std::exchange(block.departed_, true);
  const Pinning pin = again ? Pinning::kNever : block.pin_on_arrival;
  if (Slab* slab = block.own_slab()) return {Departure::kInPlace, pin, slab->send(), offset};
  // A field that is sent row by row would go whole with each row.
  return again ? Departure{} : Departure{Departure::kByValue, pin};
}

Slab* Block::own_slab() const {
  auto* slab = dynamic_cast<Slab*>(lease_.get());
  return slab && slab->owned() ? slab : nullptr;
}

const SlabFileView* Block::slab_file() const {
  if (receipt_) return &receipt_->mapping->file;
  const Slab* own = own_slab();
  return own ? &own->file() : nullptr;
}

void Block::list() {
  const std::lock_guard lock(memory.listing_mutex);
  memory.listing.emplace(data_, this);
  listed_ = true;
}

Block::~Block() {
  if (listed_) {
    const std::lock_guard lock(memory.listing_mutex);
    memory.listing.erase(data_);
  }
  if (!lease_ && !receipt_) operator delete(data_, std::align_val_t{kCacheLine});
}

}  // namespace fastcollate
