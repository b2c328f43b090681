#include "core/memory/slab_mappings.h"

#include <algorithm>
#include <stdexcept>

namespace fastcollate {
namespace {

// Whether no further ticket for the file is to be expected.
bool finished(const SlabMappings::Mapping& mapping) {
  const SlabFileView& file = mapping.file;
  if (mapping.orphaned || mapping.inherited || file.header().closed) return true;
  return file.slabs == 1 && file.header(0).retired && file.header(0).holders == 0;
}

bool redeem(SlabHeader& header, const Ticket& ticket) {
  uint64_t unread = header.unread;
  do {
    if (unread == 0 || header.generation != ticket.generation) return false;
  } while (!header.unread.compare_exchange_weak(unread, unread - 1));
  return true;
}

// Closes the slabs in place of an owner that has ended, so that one which is held does not keep the
// pages of the others. False if that has to wait, because the owner may yet be running.
bool close_for_dead_owner(const SlabMappings::Mapping& mapping) {
  const SlabFileView& file = mapping.file;
  if (file.slabs == 1 || !mapping.orphaned || mapping.inherited) return true;
  if (!platform::has_ended(file.address.pid)) return false;
  for (size_t index = 0; index < file.slabs; ++index) {
    SlabHeader& header = file.header(index);
    header.holders -= header.unread.exchange(0);  // those tickets are refused from now on
    header.closed = true;
    file.discard_if_unused(index);
  }
  return true;
}

}  // namespace

SlabMappings::Mapping::Mapping(SlabMappings& owner, const Ticket& ticket)
    : owner(owner),
      file{ticket.file, nullptr, ticket.capacity, ticket.slabs},
      token(ticket.token),
      slots(ticket.slabs) {
  file.data = platform::open_shared(file.address, file.bytes());
}

SlabMappings::Mapping::~Mapping() { platform::unmap_shared(file.data, file.bytes()); }

SlabMappings::Mapping& SlabMappings::map(const Ticket& ticket, Doomed& doomed) {
  const Key key{ticket.file.pid, ticket.token};
  if (const auto found = mappings_.find(key); found != mappings_.end()) return *found->second;

  auto mapping = std::make_unique<Mapping>(*this, ticket);
  SlabFileHeader& header = mapping->file.header();
  if (header.token != ticket.token) {
    throw std::runtime_error("the worker's buffer has been replaced");
  }
  if (const auto ledger = ledger_.publish(); ledger.pid && !header.ledger_claimed.exchange(true)) {
    header.ledger = ledger;
    header.ledger_written = true;
  }
  const auto next = watched_.lower_bound({key.first, 0});
  if (next == watched_.end() || next->first != key.first) {
    mark_orphans();  // a new worker often replaces one
    sweep(SIZE_MAX, doomed);
  }
  ++mapped_;
  watched_.insert(key);
  return *mappings_.emplace(key, std::move(mapping)).first->second;
}

SlabMappings::Receipt SlabMappings::receive(const Ticket& ticket) {
  Doomed doomed;
  const std::lock_guard lock(mutex_);
  Mapping& mapping = map(ticket, doomed);
  const size_t index = ticket.index;
  if (index >= mapping.slots.size() || !redeem(mapping.file.header(index), ticket)) {
    throw std::runtime_error(mapping.orphaned
                                 ? "the worker has ended"
                                 : "a message from a worker can be unpickled only once");
  }
  Slot& slot = mapping.slots[index];
  if (!slot.mapping) {
    slot = {&mapping, mapping.file.slab(index), index};
    platform::map_pages(slot.data, mapping.file.capacity);
  }
  ++slot.receipts, ++mapping.receipts;
  sweep(4, doomed);
  return Receipt(&slot, Release{platform::process_id()});
}

void SlabMappings::release(Slot& slot, int64_t pid) {
  Doomed doomed;
  const std::lock_guard lock(mutex_);
  Mapping& mapping = *slot.mapping;
  --slot.receipts, --mapping.receipts;
  if (pid == platform::process_id()) {
    SlabHeader& header = mapping.file.header(slot.index);
    --header.holders;  // first: the worker closes the slab, and then looks at this
    if (header.closed) mapping.file.discard_if_unused(slot.index);
  }
  if (mapping.receipts == 0 && finished(mapping)) {
    forget({mapping.file.address.pid, mapping.token}, doomed);
  }
}

bool SlabMappings::forget_dead() {
  Doomed doomed;
  const std::lock_guard lock(mutex_);
  mark_orphans();
  sweep(SIZE_MAX, doomed);
  return !watched_.empty();
}

void SlabMappings::free_idle() {
  Doomed doomed;
  const std::lock_guard lock(mutex_);
  for (auto it = watched_.begin(); it != watched_.end();) {
    const Key key = *it++;
    if (mappings_.at(key)->receipts == 0) forget(key, doomed);
  }
}

size_t SlabMappings::file_count() {
  const std::lock_guard lock(mutex_);
  return mappings_.size();
}

MappingStats SlabMappings::stats() {
  const std::lock_guard lock(mutex_);
  MappingStats stats{mapped_, 0, 0, 0};
  for (const auto& [key, mapping] : mappings_) {
    for (const Slot& slot : mapping->slots) {
      if (!slot.receipts && (!slot.mapping || mapping->file.header(slot.index).closed)) continue;
      ++stats.slabs;
      (slot.receipts ? stats.bytes_in_use : stats.bytes_idle) += mapping->file.capacity;
    }
  }
  return stats;
}

void SlabMappings::before_fork() {
  mutex_.lock();
  for (const auto& [key, mapping] : mappings_) {
    for (const Slot& slot : mapping->slots) {
      if (!slot.receipts) continue;
      mapping->file.header(slot.index).inherited = true;
      mapping->file.header(slot.index).retired = true;
    }
  }
}

void SlabMappings::after_fork_in_parent() { mutex_.unlock(); }

void SlabMappings::after_fork_in_child() {
  for (const auto& [key, mapping] : mappings_) mapping->inherited = true;
  Doomed doomed;
  sweep(SIZE_MAX, doomed);
  mapped_ = 0;
  mutex_.unlock();
}

// One look for each worker: a file that it has not closed is open for as long as it runs.
void SlabMappings::mark_orphans() {
  int64_t pid = 0;
  bool dead = false;
  for (const Key& key : watched_) {
    Mapping& mapping = *mappings_.at(key);
    if (finished(mapping)) continue;
    if (key.first != pid) {
      const bool open = platform::is_open(mapping.file.address);
      if (!open && finished(mapping)) continue;  // it has closed this one just now
      pid = key.first, dead = !open;
    }
    mapping.orphaned = dead;
  }
}

void SlabMappings::sweep(size_t most, Doomed& doomed) {
  for (size_t left = std::min(most, watched_.size()); left > 0; --left) {
    const auto next = watched_.upper_bound(swept_);
    swept_ = next == watched_.end() ? *watched_.begin() : *next;
    const Mapping& mapping = *mappings_.at(swept_);
    if (!finished(mapping)) continue;
    if (mapping.receipts == 0) {
      forget(swept_, doomed);
    } else if (close_for_dead_owner(mapping)) {
      watched_.erase(swept_);
    }
  }
}

void SlabMappings::forget(Key key, Doomed& doomed) {
  watched_.erase(key);
  doomed.push_back(std::move(mappings_.extract(key).mapped()));
}

}  // namespace fastcollate
