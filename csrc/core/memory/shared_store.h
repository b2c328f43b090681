// A map from keys to bytes, in one shared file of a fixed size. Entries are only ever added.
//
// There is no lock. A writer claims room by moving one counter, fills the room, and then publishes
// it with one store to the index. So a process that dies on the way only wastes that room, and a
// reader never sees half an entry.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "core/platform/platform.h"

namespace fastcollate {

class SharedStore {
 public:
  using Key = std::array<uint64_t, 2>;  // a strong hash
  static constexpr size_t kLeastBytes = size_t{64} << 10;

  // Makes a store that takes at most that much memory, its index included. It takes pages as it
  // fills. Throws as `platform::create_shared` does.
  explicit SharedStore(size_t bytes);
  // Opens the store of another process. Throws std::system_error if that has let go of it.
  SharedStore(size_t bytes, const platform::FileAddress& address);
  ~SharedStore();
  SharedStore(const SharedStore&) = delete;
  SharedStore& operator=(const SharedStore&) = delete;

  const platform::FileAddress& address() const { return address_; }
  size_t used() const;  // bytes

  // Returns the key's bytes, whose data is null if there are none. They never change.
  std::string_view find(const Key& key) const;

  // Returns room for an entry that nobody can find yet, or null if the store is full.
  char* claim(const Key& key, size_t bytes);
  // Lets every process find what has been written to that room.
  void publish(const char* room);

  // For the user of the store, across all processes.
  std::atomic<uint64_t>& hits() const;
  std::atomic<uint64_t>& misses() const;

 private:
  struct Header;
  struct Entry;

  Header& header() const;
  std::atomic<uint64_t>& slot(const Key& key, size_t probe) const;
  size_t index_end() const;

  size_t bytes_, slots_;
  bool owns_;
  platform::FileAddress address_;
  char* data_;
};

}  // namespace fastcollate
