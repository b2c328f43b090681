#include "core/memory/private_buffer.h"

#include <algorithm>
#include <new>

#include "core/copy/thread_pool.h"
#include "core/kernels/kernels.h"
#include "core/platform/platform.h"

namespace fastcollate {
namespace {

class PrivateBuffer final : public Buffer {
 public:
  PrivateBuffer(size_t capacity, int threads) : Buffer(capacity) {
    if (mapped()) {
      data_ = platform::map_private(capacity);
      prefault(data_, capacity, threads);
    } else {
      data_ = static_cast<char*>(operator new(capacity, std::align_val_t{kCacheLine}));
    }
  }

  ~PrivateBuffer() override {
    if (!mapped()) {
      operator delete(data_, std::align_val_t{kCacheLine});
    } else if (!hidden_by_ || hidden_by_ == platform::process_id()) {
      platform::unmap(data_, capacity());
    }
  }

 private:
  // Below a huge page a mapping of its own gains nothing, and a process may have only so many.
  bool mapped() const { return capacity() >= platform::kHugePage; }

  State state() const override { return retired_ ? State::kSpent : State::kFree; }
  void retire() override { retired_ = true; }

  // An inherited buffer would turn copy-on-write here too, and fault on its next use.
  void on_fork_while_idle() override {
    if (mapped() && !hidden_by_ && platform::set_inherited(data_, capacity(), false)) {
      hidden_by_ = platform::process_id();
    }
  }

  bool on_reuse() override {
    if (hidden_by_ && platform::set_inherited(data_, capacity(), true)) hidden_by_ = 0;
    return !hidden_by_;
  }

  bool retired_ = false;
  int64_t hidden_by_ = 0;  // if not 0, the only process in which the mapping exists
};

}  // namespace

std::unique_ptr<Buffer> make_private_buffer(size_t capacity, int threads) {
  return std::make_unique<PrivateBuffer>(capacity, threads);
}

void prefault(char* data, size_t bytes, int threads) {
  constexpr size_t kStep = 2 * platform::kHugePage;
  parallel_for((bytes + kStep - 1) / kStep, threads, [&](size_t i) {
    platform::populate(data + i * kStep, std::min(kStep, bytes - i * kStep));
  });
}

}  // namespace fastcollate
