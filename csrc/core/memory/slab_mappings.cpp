#include "core/memory/slab_mappings.h"

#include <stdexcept>

namespace fastcollate {
namespace {

// Whether no further ticket for the slab is to be expected.
bool finished(const SlabMappings::Mapping& mapping) {
  const SlabHeader& header = mapping.header();
  return mapping.orphaned || header.closed || (header.retired && header.holders == 0);
}

bool redeem(SlabHeader& header, const Ticket& ticket) {
  uint64_t unread = header.unread;
  do {
    if (unread == 0 || header.generation != ticket.generation) return false;
  } while (!header.unread.compare_exchange_weak(unread, unread - 1));
  return true;
}

}  // namespace

SlabMappings::Mapping::Mapping(SlabMappings& owner, const Ticket& ticket)
    : owner(owner),
      file(ticket.file),
      token(ticket.token),
      capacity(ticket.capacity),
      data(platform::open_shared(file, SlabHeader::file_size(capacity))) {}

SlabMappings::Mapping::~Mapping() { platform::unmap(data, SlabHeader::file_size(capacity)); }

SlabMappings::Receipt SlabMappings::receive(const Ticket& ticket) {
  Doomed doomed;
  const std::lock_guard lock(mutex_);
  const Key key{ticket.file.pid, ticket.token};
  auto found = mappings_.find(key);
  if (found == mappings_.end()) {
    auto mapping = std::make_unique<Mapping>(*this, ticket);
    if (mapping->header().token != ticket.token) {
      throw std::runtime_error("the worker's buffer has been replaced");
    }
    mark_orphans();  // new slabs often mean new workers
    found = mappings_.emplace(key, std::move(mapping)).first;
    ++mapped_;
  }
  Mapping& mapping = *found->second;
  if (!redeem(mapping.header(), ticket)) {
    throw std::runtime_error("a message from a worker can be unpickled only once");
  }
  ++mapping.receipts;
  sweep(doomed, false);
  return Receipt(&mapping, Release{platform::process_id()});
}

void SlabMappings::release(Mapping& mapping, int64_t pid) {
  decltype(mappings_)::node_type doomed;
  const std::lock_guard lock(mutex_);
  if (pid == platform::process_id()) --mapping.header().holders;
  if (--mapping.receipts == 0 && finished(mapping)) {
    doomed = mappings_.extract({mapping.file.pid, mapping.token});
  }
}

void SlabMappings::forget_dead() {
  Doomed doomed;
  const std::lock_guard lock(mutex_);
  mark_orphans();
  sweep(doomed, false);
}

void SlabMappings::free_idle() {
  Doomed doomed;
  const std::lock_guard lock(mutex_);
  sweep(doomed, true);
}

MappingStats SlabMappings::stats() {
  const std::lock_guard lock(mutex_);
  MappingStats stats{mapped_, mappings_.size(), 0, 0};
  for (const auto& [key, mapping] : mappings_) {
    (mapping->receipts ? stats.bytes_in_use : stats.bytes_idle) += mapping->capacity;
  }
  return stats;
}

void SlabMappings::before_fork() {
  mutex_.lock();
  for (const auto& [key, mapping] : mappings_) {
    if (mapping->receipts) mapping->header().retired = true;
  }
}

void SlabMappings::after_fork_in_parent() { mutex_.unlock(); }

void SlabMappings::after_fork_in_child() {
  for (const auto& [key, mapping] : mappings_) mapping->orphaned = true;
  Doomed doomed;
  sweep(doomed, false);
  mapped_ = 0;
  mutex_.unlock();
}

void SlabMappings::mark_orphans() {
  for (const auto& [key, mapping] : mappings_) {
    if (!finished(*mapping) && !platform::is_open(mapping->file)) mapping->orphaned = true;
  }
}

void SlabMappings::sweep(Doomed& doomed, bool all_idle) {
  for (auto it = mappings_.begin(); it != mappings_.end();) {
    if (it->second->receipts == 0 && (all_idle || finished(*it->second))) {
      doomed.push_back(std::move(it->second));
      it = mappings_.erase(it);
    } else {
      ++it;
    }
  }
}

}  // namespace fastcollate
