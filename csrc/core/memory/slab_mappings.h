// The consumer's side of the protocol in slab.h: other processes' slabs, each mapped once.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "core/memory/slab.h"

namespace fastcollate {

struct MappingStats {
  uint64_t mapped = 0;  // slabs mapped so far
  uint64_t slabs = 0, bytes_in_use = 0, bytes_idle = 0;
};

class SlabMappings {
 public:
  struct Mapping {
    Mapping(SlabMappings& owner, const Ticket& ticket);
    Mapping(const Mapping&) = delete;
    ~Mapping();

    SlabHeader& header() const { return *reinterpret_cast<SlabHeader*>(data + capacity); }

    SlabMappings& owner;
    const platform::FileAddress file;
    const uint64_t token;
    const size_t capacity;
    char* const data;
    size_t receipts = 0;    // under the owner's mutex, as is `orphaned`
    bool orphaned = false;  // its worker has died, or this process is a forked child
  };
  struct Release {
    int64_t pid;  // a forked child that drops an inherited receipt must not release the parent's
    void operator()(Mapping* mapping) const { mapping->owner.release(*mapping, pid); }
  };
  // While it lives, the slab is not reused. May end on any thread. The SlabMappings must outlive
  // it.
  using Receipt = std::unique_ptr<Mapping, Release>;

  // Throws std::system_error if the worker is gone, std::runtime_error for a ticket used before.
  Receipt receive(const Ticket& ticket);

  // Unmaps the slabs of dead workers, now or when their last receipt ends.
  void forget_dead();
  // Unmaps every slab that has no receipt.
  void free_idle();
  MappingStats stats();

  // For pthread_atfork. Slabs with a receipt are retired: the child may read them for ever.
  void before_fork();
  void after_fork_in_parent();
  void after_fork_in_child();

 private:
  using Key = std::pair<int64_t, uint64_t>;  // pid and token
  using Doomed = std::vector<std::unique_ptr<Mapping>>;

  void release(Mapping& mapping, int64_t pid);

  // These need the lock.
  void mark_orphans();
  void sweep(Doomed& doomed, bool all_idle);

  std::mutex mutex_;
  std::map<Key, std::unique_ptr<Mapping>> mappings_;
  uint64_t mapped_ = 0;
};

}  // namespace fastcollate
