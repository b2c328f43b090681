// The consumer's side of the protocol in slab.h: other processes' files, each mapped once.
//
// Receiving and releasing cost the same however many slabs are held. Files for which a ticket may
// still come are watched; the others go with their last receipt.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

#include "core/memory/slab.h"

namespace fastcollate {

struct MappingStats {
  uint64_t mapped = 0;  // files mapped so far
  uint64_t slabs = 0, bytes_in_use = 0, bytes_idle = 0;
};

class SlabMappings {
 public:
  struct Mapping;

  // One slab of a mapped file.
  struct Slot {
    Mapping* mapping = nullptr;  // null until it is first received
    char* data = nullptr;
    size_t index = 0;
    size_t receipts = 0;  // under the owner's mutex
  };

  struct Mapping {
    Mapping(SlabMappings& owner, const Ticket& ticket);
    Mapping(const Mapping&) = delete;
    ~Mapping();

    SlabMappings& owner;
    SlabFileView file;
    const uint64_t token;
    // These are under the owner's mutex.
    std::vector<Slot> slots;
    size_t receipts = 0;
    bool orphaned = false;   // its worker has died
    bool inherited = false;  // this process is a forked child, with no part in the protocol
  };

  struct Release {
    int64_t pid;  // a forked child that drops an inherited receipt must not release the parent's
    void operator()(Slot* slot) const { slot->mapping->owner.release(*slot, pid); }
  };
  // While it lives, the slab is not reused. May end on any thread, before the SlabMappings does.
  using Receipt = std::unique_ptr<Slot, Release>;

  // The ledger's address goes to each worker whose slab is received.
  explicit SlabMappings(RankLedger& ledger) : ledger_(ledger) {}

  // Throws std::system_error if the worker is gone, std::runtime_error for a ticket used before.
  Receipt receive(const Ticket& ticket);

  // Unmaps the files that are closed or whose workers have died, now or when their last receipt
  // ends. False if none is left to watch.
  bool forget_dead();
  // Unmaps every file that has no receipt.
  void free_idle();
  size_t file_count();
  MappingStats stats();

  // For pthread_atfork. Slabs with a receipt are retired: the child may read them for ever.
  void before_fork();
  void after_fork_in_parent();
  void after_fork_in_child();

 private:
  using Key = std::pair<int64_t, uint64_t>;  // pid and token
  using Doomed = std::vector<std::unique_ptr<Mapping>>;

  void release(Slot& slot, int64_t pid);

  // These need the lock. They move mappings to `doomed`, to be destroyed once it is released.
  Mapping& map(const Ticket& ticket, Doomed& doomed);
  void mark_orphans();
  void sweep(size_t most, Doomed& doomed);
  void forget(Key key, Doomed& doomed);

  RankLedger& ledger_;
  std::mutex mutex_;
  std::map<Key, std::unique_ptr<Mapping>> mappings_;
  std::set<Key> watched_;
  Key swept_{};  // the last of those that got a look
  uint64_t mapped_ = 0;
};

}  // namespace fastcollate
