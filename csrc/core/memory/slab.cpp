#include "core/memory/slab.h"

#include <chrono>
#include <new>

#include "core/memory/private_buffer.h"

namespace fastcollate {
namespace {

// Starts from the clock, so that it differs from those of an earlier process with the same pid.
uint64_t new_token() {
  static std::atomic<uint64_t> made{0};
  const auto now = std::chrono::steady_clock::now().time_since_epoch();
  return static_cast<uint64_t>(std::chrono::nanoseconds(now).count()) << 16 | (++made & 0xffff);
}

}  // namespace

std::unique_ptr<Buffer> Slab::make(size_t capacity, int threads) {
  auto slab = std::make_unique<Slab>(capacity);
  prefault(slab->data(), capacity, threads);
  return slab;
}

Slab::Slab(size_t capacity) : Buffer(capacity) {
  data_ = platform::create_shared(SlabHeader::file_size(capacity), file_);
  header_ = new (data_ + capacity) SlabHeader{new_token(), {0}, {0}, {0}, {false}, {false}};
}

Slab::~Slab() {
  if (owned()) header_->closed = true;
  platform::unmap(data_, SlabHeader::file_size(capacity()));
  // A forked child may have closed what it inherited, and have put the number to another use.
  if (owned() || platform::is_open({platform::process_id(), file_.fd, file_.inode})) {
    platform::close_shared(file_);
  }
}

Ticket Slab::send() {
  ++header_->holders;
  ++header_->unread;
  return {file_, header_->token, header_->generation, capacity()};
}

void Slab::recall() {
  header_->retired = true;
  header_->unread = 0;
}

Buffer::State Slab::state() const {
  if (!owned()) return State::kSpent;
  // In this order: a consumer that forks retires the slab first and lets go later.
  const bool held = header_->holders != 0;
  if (header_->retired) return header_->unread == 0 ? State::kSpent : State::kBusy;
  return held ? State::kBusy : State::kFree;
}

void Slab::retire() {
  if (owned()) header_->retired = true;
}

bool Slab::on_reuse() {
  ++header_->generation;
  return true;
}

}  // namespace fastcollate
