#include "core/memory/buffer_pool.h"

#include <cstring>
#include <new>
#include <random>

#include "core/memory/private_buffer.h"
#include "support.h"

namespace fastcollate::test {
namespace {

using Lease = BufferPool::Lease;

constexpr size_t kSize = size_t{256} << 10;

// Has no memory. While `busy`, it is as a slab that another process reads.
class FakeBuffer final : public Buffer {
 public:
  static std::unique_ptr<Buffer> make(size_t capacity, int) {
    if (while_making) while_making();
    return std::make_unique<FakeBuffer>(capacity);
  }

  explicit FakeBuffer(size_t capacity) : Buffer(capacity) { ++alive; }
  ~FakeBuffer() override { --alive; }

  static inline int alive = 0;
  static inline std::function<void()> while_making;
  bool busy = false;

 private:
  State state() const override {
    if (busy) return State::kBusy;
    return retired_ ? State::kSpent : State::kFree;
  }
  void retire() override { retired_ = true; }
  bool on_reuse() override { return true; }
  size_t descriptors() const override { return 1; }

  bool retired_ = false;
};

Lease take_from(BufferPool& pool, size_t bytes) {
  Lease lease = pool.reuse(bytes);
  return lease ? std::move(lease) : pool.allocate(bytes, 2);
}

struct FakePool {
  ~FakePool() { FakeBuffer::while_making = nullptr; }

  Lease take(size_t bytes = kSize) { return take_from(pool, bytes); }

  void leave_idle(std::initializer_list<size_t> sizes) {
    std::vector<Lease> leases;
    for (const size_t bytes : sizes) leases.push_back(pool.allocate(bytes, 1));
    for (Lease& lease : leases) lease.reset();
  }

  FakeBuffer& leave_away() {
    const Lease lease = take();
    auto& buffer = static_cast<FakeBuffer&>(*lease);
    buffer.busy = true;
    return buffer;
  }

  void fork_as_parent() {
    pool.before_fork();
    pool.after_fork_in_parent();
  }

  LonePool pool{FakeBuffer::make};
};

TEST_CASE_FIXTURE(FakePool, "a buffer is reused only after its lease has ended") {
  Lease lease = take();
  const Buffer* buffer = lease.get();
  CHECK_FALSE(pool.reuse(kSize));
  CHECK(pool.stats().bytes_in_use == kSize);
  lease.reset();
  CHECK(pool.stats().bytes_idle == kSize);
  CHECK(take().get() == buffer);
  CHECK(pool.stats().allocated == 1);
  CHECK(pool.stats().reused == 1);
}

TEST_CASE_FIXTURE(FakePool, "a buffer that is away is neither reused nor freed") {
  FakeBuffer& buffer = leave_away();
  pool.free_idle();
  CHECK_FALSE(pool.reuse(kSize));
  REQUIRE(FakeBuffer::alive == 1);
  buffer.busy = false;
  CHECK(pool.reuse(kSize).get() == &buffer);
}

TEST_CASE_FIXTURE(FakePool, "a new buffer is whole pages and wastes at most a sixteenth") {
  for (size_t bytes = 1; bytes < size_t{1} << 40; bytes = bytes * 5 / 4 + 1) {
    const size_t capacity = pool.allocate(bytes, 1)->capacity();
    CHECK(capacity >= bytes);
    CHECK(capacity - bytes <= std::max(bytes / 16, platform::page_size()));
    CHECK(capacity % platform::page_size() == 0);
  }
}

TEST_CASE_FIXTURE(FakePool, "a buffer serves requests from over half its size to all of it") {
  leave_idle({kSize});
  CHECK_FALSE(pool.reuse(kSize + 1));
  CHECK_FALSE(pool.reuse(kSize / 2));
  CHECK(pool.reuse(kSize / 2 + platform::page_size()));
  CHECK(pool.reuse(kSize));
}

TEST_CASE_FIXTURE(FakePool, "the smallest buffer that fits is chosen") {
  leave_idle({2 * kSize, kSize, 3 * kSize / 2, kSize / 2});
  CHECK(take()->capacity() == kSize);
}

TEST_CASE_FIXTURE(FakePool, "buffers that no longer fit the work are freed") {
  leave_idle({8 * kSize});
  take();
  CHECK(FakeBuffer::alive == 2);
  for (int i = 0; i < 100; ++i) take();
  CHECK(FakeBuffer::alive == 1);
}

TEST_CASE_FIXTURE(FakePool, "buffers that the recent work needed last longer but are freed too") {
  {
    const Lease leases[] = {take(), take(), take()};
  }
  for (int i = 0; i < 100; ++i) take();
  CHECK(FakeBuffer::alive == 3);
  for (int i = 0; i < 2000; ++i) take();
  CHECK(FakeBuffer::alive == 1);
}

TEST_CASE_FIXTURE(FakePool, "idle buffers are freed by age without any request") {
  const Lease lease = take();
  leave_away().busy = false;
  leave_idle({4 * kSize});
  CHECK(pool.tend(Clock::now()));
  CHECK(FakeBuffer::alive == 3);
  pool.tend(Clock::now() + 2 * BufferPool::kLongestIdle);
  CHECK(FakeBuffer::alive == 1);
}

TEST_CASE_FIXTURE(FakePool, "a batch of very many fields keeps all its buffers") {
  for (int batch = 0; batch < 3; ++batch) {
    std::vector<Lease> fields;
    for (int i = 0; i < 200; ++i) fields.push_back(take(i < 100 ? kSize : 8 * kSize));
  }
  CHECK(pool.stats().allocated == 200);
}

TEST_CASE_FIXTURE(FakePool, "growing requests leave no trail of buffers") {
  for (size_t bytes = kSize; bytes < 20 * kSize; bytes += kSize / 4) take(bytes);
  CHECK(FakeBuffer::alive == 1);
}

TEST_CASE_FIXTURE(FakePool, "beyond a limit buffers are handed out and used once") {
  SUBCASE("bytes") { pool.set_limits(2 * kSize, SIZE_MAX); }
  SUBCASE("count") { pool.set_limits(SIZE_MAX, 2); }
  leave_idle({kSize, kSize, kSize, kSize, kSize});
  CHECK(pool.stats().unkept == 3);
  CHECK(pool.stats().bytes_idle == 2 * kSize);
  CHECK(FakeBuffer::alive == 2);
}

TEST_CASE_FIXTURE(FakePool, "idle buffers make room for a new one that can be kept") {
  pool.set_limits(4 * kSize, SIZE_MAX);
  leave_idle({kSize});
  take(8 * kSize);
  CHECK(pool.stats().bytes_idle == kSize);
  take(4 * kSize);
  CHECK(pool.stats().bytes_idle == 4 * kSize);
}

TEST_CASE_FIXTURE(FakePool, "lowering the limit frees idle buffers now and leased ones later") {
  Lease lease = take();
  leave_idle({kSize});
  pool.set_limits(0, SIZE_MAX);
  CHECK(FakeBuffer::alive == 1);
  lease.reset();
  CHECK(FakeBuffer::alive == 0);
}

TEST_CASE_FIXTURE(FakePool, "a failed allocation leaves the pool usable") {
  pool.set_limits(kSize, 1);
  CHECK_THROWS_AS(pool.allocate(SIZE_MAX, 1), std::bad_alloc);
  FakeBuffer::while_making = [] { throw std::bad_alloc(); };
  CHECK_THROWS_AS(take(), std::bad_alloc);
  FakeBuffer::while_making = nullptr;
  take();
  CHECK(pool.stats().buffers == 1);
  CHECK(pool.stats().bytes_idle == kSize);
}

TEST_CASE_FIXTURE(FakePool, "a buffer leased at a fork is never reused") {
  Lease lease;
  SUBCASE("already in use") {
    lease = take();
    fork_as_parent();
  }
  SUBCASE("still being made") {
    FakeBuffer::while_making = [&] { fork_as_parent(); };
    lease = take();
  }
  lease.reset();
  CHECK(FakeBuffer::alive == 0);
}

TEST_CASE_FIXTURE(FakePool, "a buffer idle at a fork stays in use in the parent") {
  leave_idle({kSize});
  fork_as_parent();
  CHECK(pool.reuse(kSize));
  CHECK(pool.reuse(kSize));
}

TEST_CASE_FIXTURE(FakePool, "a forked child starts with an empty pool and its whole limit") {
  pool.set_limits(3 * kSize, 3);
  Lease inherited = take();
  leave_away();
  leave_idle({kSize});
  pool.before_fork();
  pool.ledger.before_fork();
  pool.ledger.after_fork_in_child();
  pool.after_fork_in_child();
  CHECK(FakeBuffer::alive == 1);
  CHECK(pool.stats().allocated == 0);
  CHECK(pool.stats().bytes_in_use == kSize);
  leave_idle({kSize, kSize, kSize});
  inherited.reset();
  CHECK(pool.stats().bytes_idle == 3 * kSize);
  CHECK(pool.stats().buffers == 3);
  const Lease leases[] = {take(), take(), take(), take()};
  CHECK(pool.stats().unkept == 1);
}

TEST_CASE("private buffers are aligned and writable to their last byte") {
  LonePool pool(make_private_buffer);
  for (const size_t bytes : {kSize + 1, platform::kHugePage, 2 * platform::kHugePage + 1}) {
    const Lease lease = take_from(pool, bytes);
    const size_t alignment = bytes < platform::kHugePage ? 64 : platform::kHugePage;
    CHECK(reinterpret_cast<uintptr_t>(lease->data()) % alignment == 0);
    std::memset(lease->data(), 1, lease->capacity());
  }
}

TEST_CASE("a forked child spares what has been mapped where an idle buffer was") {
  LonePool pool(make_private_buffer);
  char* data = take_from(pool, platform::kHugePage)->data();
  pool.before_fork();
  Forked child([&] {
    void* other = mmap(data, platform::page_size(), PROT_READ, MAP_PRIVATE | MAP_ANON, -1, 0);
    pool.after_fork_in_child();
    return is_mapped(static_cast<char*>(other));
  });
  pool.after_fork_in_parent();
  CHECK(child.finish());
}

TEST_CASE("threads never share a buffer") {
  LonePool pool(make_private_buffer);
  pool.set_limits(6 * 16384, SIZE_MAX);
  constexpr int kThreads = 4, kRounds = 500;
  on_threads(kThreads, [&](int thread) {
    std::mt19937 random(thread);
    for (int round = 0; round < kRounds; ++round) {
      const size_t bytes = 1 + random() % 32768;
      const Lease lease = take_from(pool, bytes);
      std::memset(lease->data(), thread, bytes);
      if (round % 50 == 0) pool.free_idle();
      if (round % 7 == 0) std::this_thread::yield();
      CHECK(holds_only(lease->data(), bytes, static_cast<char>(thread)));
    }
  });
  const PoolStats stats = pool.stats();
  CHECK(stats.reused + stats.allocated == kThreads * kRounds);
  CHECK(stats.bytes_in_use == 0);
  CHECK(stats.bytes_idle <= 6 * 16384);
}

}  // namespace
}  // namespace fastcollate::test
