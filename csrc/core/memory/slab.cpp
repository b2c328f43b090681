#include "core/memory/slab.h"

#include <algorithm>
#include <chrono>
#include <new>
#include <utility>

#include "core/memory/private_buffer.h"

namespace fastcollate {
namespace {

// With this many slabs, further small ones share files. Each such file is twice the one before.
constexpr size_t kManySlabs = 32, kFewestInFile = 8, kLargestSharedFile = size_t{32} << 20;

std::atomic<size_t> open_files{0}, live_slabs{0};

// Starts from the clock, so that it differs from those of an earlier process with the same pid.
uint64_t new_token() {
  static std::atomic<uint64_t> made{0};
  const auto now = std::chrono::steady_clock::now().time_since_epoch();
  return static_cast<uint64_t>(std::chrono::nanoseconds(now).count()) << 16 | (++made & 0xffff);
}

}  // namespace

size_t SlabFileView::bytes() const {
  const size_t headers = sizeof(SlabFileHeader) + slabs * sizeof(SlabHeader);
  const size_t page = platform::page_size();
  return capacity * slabs + (headers + page - 1) / page * page;
}

void SlabFileView::discard_if_unused(size_t index) const {
  // In this order: a consumer that forks marks the slab first and lets go later.
  const bool held = header(index).holders != 0;
  if (!held && !header(index).inherited) platform::discard_shared(slab(index), capacity);
}

SlabFile::SlabFile(size_t capacity, size_t slabs) : view_{{}, nullptr, capacity, slabs} {
  // The pages of several slabs are reserved one slab at a time.
  const size_t reserved_from = slabs == 1 ? 0 : capacity * slabs;
  view_.data = platform::create_shared(view_.bytes(), view_.address, "fastcollate", reserved_from);
  view_.header().token = new_token();
  ++open_files;
}

SlabFile::~SlabFile() {
  if (owned()) view_.header().closed = true;
  platform::unmap_shared(view_.data, view_.bytes());
  platform::close_shared(view_.address);
  --open_files;
}

size_t SlabFile::open_count() { return open_files; }

Slab::Slab(std::shared_ptr<SlabFile> shared_file, size_t index, int threads)
    : Buffer(shared_file->view().capacity),
      file_(std::move(shared_file)),
      index_(index),
      header_(file().header(index)) {
  data_ = file().slab(index);
  if (file().slabs > 1) platform::reserve_shared(file().address, index * capacity(), capacity());
  prefault(data_, capacity(), threads);
  ++live_slabs;
}

Slab::~Slab() {
  --live_slabs;
  if (!owned()) return;
  header_.closed = true;  // first: a consumer lets go, and then looks at this
  file().discard_if_unused(index_);
}

size_t Slab::count() { return live_slabs; }

Ticket Slab::send() {
  ++header_.holders;
  ++header_.unread;
  const SlabFileView& view = file();
  return {view.address, view.header().token, header_.generation, capacity(), view.slabs, index_};
}

void Slab::recall() {
  header_.retired = true;
  header_.unread = 0;
}

Buffer::State Slab::state() const {
  if (!owned()) return State::kSpent;
  // In this order: a consumer that forks retires the slab first and lets go later.
  const bool held = header_.holders != 0;
  if (header_.retired) return header_.unread == 0 ? State::kSpent : State::kBusy;
  return held ? State::kBusy : State::kFree;
}

void Slab::retire() {
  if (owned()) header_.retired = true;
}

bool Slab::on_reuse() {
  ++header_.generation;
  return true;
}

void Slab::on_return(RankLedger& ledger) {
  if (owned() && file().header().ledger_written) ledger.join(file().header().ledger);
}

std::unique_ptr<Buffer> SlabAllocator::make(size_t capacity, int threads) {
  if (capacity >= platform::kHugePage || Slab::count() < kManySlabs) {
    return std::make_unique<Slab>(std::make_shared<SlabFile>(capacity, 1), 0, threads);
  }
  std::shared_ptr<SlabFile> file;
  size_t index;
  {
    const std::lock_guard lock(mutex_);
    Filling& filling = filling_[capacity];
    file = filling.file.lock();
    if (!file || filling.used == file->view().slabs) {
      const size_t slabs =
          std::clamp(file ? 2 * filling.used : 0, kFewestInFile, kLargestSharedFile / capacity);
      filling = {file = std::make_shared<SlabFile>(capacity, slabs), 0};
    }
    index = filling.used++;
  }
  return std::make_unique<Slab>(std::move(file), index, threads);
}

void SlabAllocator::after_fork_in_child() {
  filling_.clear();
  mutex_.unlock();
}

}  // namespace fastcollate
