#include "core/memory/shared_store.h"

#include <stdexcept>

namespace fastcollate {
namespace {

constexpr size_t kAlignment = 64;
constexpr size_t kBytesForASlot = 512;  // so that the index has room if entries are small images
constexpr size_t kMostProbes = 64;

size_t aligned(size_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }

size_t checked(size_t bytes) {
  if (bytes < SharedStore::kLeastBytes) throw std::invalid_argument("the store is too small");
  return bytes;
}

}  // namespace

// All zeros is an empty store. The index follows: each slot is 0 or the offset of an entry.
struct alignas(kAlignment) SharedStore::Header {
  std::atomic<uint64_t> claimed, hits, misses;  // `claimed` counts the bytes after the index
};

struct alignas(kAlignment) SharedStore::Entry {
  Key key;
  uint64_t bytes;  // that follow
  uint64_t unused[5];
};

SharedStore::SharedStore(size_t bytes)
    : bytes_(checked(bytes)),
      slots_(bytes / kBytesForASlot),
      owns_(true),
      data_(platform::create_shared(bytes, address_, "images of fastcollate", bytes)) {}

SharedStore::SharedStore(size_t bytes, const platform::FileAddress& address)
    : bytes_(checked(bytes)),
      slots_(bytes / kBytesForASlot),
      owns_(false),
      address_(address),
      data_(platform::open_shared(address, bytes)) {}

SharedStore::~SharedStore() {
  platform::unmap_shared(data_, bytes_);
  if (owns_) platform::close_shared(address_);
}

SharedStore::Header& SharedStore::header() const { return *reinterpret_cast<Header*>(data_); }
std::atomic<uint64_t>& SharedStore::hits() const { return header().hits; }
std::atomic<uint64_t>& SharedStore::misses() const { return header().misses; }
size_t SharedStore::used() const { return static_cast<size_t>(header().claimed); }

size_t SharedStore::index_end() const {
  return aligned(sizeof(Header) + slots_ * sizeof(uint64_t));
}

std::atomic<uint64_t>& SharedStore::slot(const Key& key, size_t probe) const {
  auto* index = reinterpret_cast<std::atomic<uint64_t>*>(data_ + sizeof(Header));
  return index[(key[0] % slots_ + probe) % slots_];
}

std::string_view SharedStore::find(const Key& key) const {
  for (size_t probe = 0; probe < kMostProbes; ++probe) {
    const uint64_t offset = slot(key, probe).load(std::memory_order_acquire);  // with `publish`
    if (!offset) break;
    const auto* entry = reinterpret_cast<const Entry*>(data_ + offset);
    if (entry->key == key) {
      return {reinterpret_cast<const char*>(entry + 1), static_cast<size_t>(entry->bytes)};
    }
  }
  return {};
}

char* SharedStore::claim(const Key& key, size_t bytes) {
  const size_t room = bytes_ - index_end();
  size_t probe = 0;
  while (probe < kMostProbes && slot(key, probe).load(std::memory_order_relaxed)) ++probe;
  if (bytes > room || probe == kMostProbes) return nullptr;
  const size_t needed = sizeof(Entry) + aligned(bytes);
  uint64_t before = header().claimed;
  do {
    if (before + needed > room) return nullptr;
  } while (!header().claimed.compare_exchange_weak(before, before + needed));
  char* start = data_ + index_end() + before;
  // Pages that a neighbour shares are left to ordinary faults, since it may be writing to them.
  const size_t page = platform::page_size();
  const size_t skipped = (0 - reinterpret_cast<uintptr_t>(start)) % page;
  if (needed >= skipped + page)
    platform::populate(start + skipped, (needed - skipped) / page * page);
  auto* entry = reinterpret_cast<Entry*>(start);
  entry->key = key;
  entry->bytes = bytes;
  return reinterpret_cast<char*>(entry + 1);
}

void SharedStore::publish(const char* room) {
  const auto* entry = reinterpret_cast<const Entry*>(room) - 1;
  const auto offset = static_cast<uint64_t>(reinterpret_cast<const char*>(entry) - data_);
  for (size_t probe = 0; probe < kMostProbes; ++probe) {
    uint64_t empty = 0;  // If two writers have one key, `find` gives the first one's entry.
    if (slot(entry->key, probe).compare_exchange_strong(empty, offset)) return;
  }
}

}  // namespace fastcollate
