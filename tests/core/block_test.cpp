// Blocks, and the process's own pools and mappings through real forks.
#ifdef __linux__

#include "core/memory/block.h"

#include <signal.h>
#include <sys/resource.h>

#include <cstring>
#include <fstream>
#include <stdexcept>

#include "support.h"

namespace fastcollate::test {
namespace {

using Owned = std::unique_ptr<Block>;

constexpr size_t kSize = kSmallBytes;

Owned filled(char value, Place place, size_t bytes = kSize) {
  Owned block = Block::reuse(bytes, place);
  if (!block) block = Block::allocate(bytes, place, 1);
  std::memset(block->data(), value, bytes);
  return block;
}

Owned sent(const Owned& block, size_t offset = 0, size_t bytes = kSize) {
  const Departure departure = Block::depart(block->data() + offset, bytes);
  REQUIRE(departure.way == Departure::kInPlace);
  return Block::receive(departure.ticket, departure.offset, bytes);
}

Departure::Way way_of(const Owned& block, size_t bytes = kSize) {
  return Block::depart(block->data(), bytes).way;
}

struct NoLeaks {
  NoLeaks() { set_memory_limit(size_t{1} << 30, 0, 1); }
  ~NoLeaks() {
    free_idle_memory();
    CHECK(pool_for(Place::kPrivate).stats().buffers == 0);
    CHECK(pool_for(Place::kShared).stats().buffers == 0);
    CHECK(slab_mappings().stats().slabs == 0);
  }
};

TEST_CASE_FIXTURE(NoLeaks, "a small block takes no buffer and travels by value") {
  const Owned block = filled(1, Place::kShared, kSmallBytes - 1);
  CHECK(pool_for(Place::kShared).stats().buffers == 0);
  CHECK(way_of(block, kSmallBytes - 1) == Departure::kByValue);
}

TEST_CASE_FIXTURE(NoLeaks, "part of a shared block travels in place") {
  const Owned block = filled(1, Place::kShared);
  const Owned part = sent(block, 100, 10);
  block->data()[100] = 2;
  CHECK(part->data()[0] == 2);
}

TEST_CASE_FIXTURE(NoLeaks, "a range that is not within a live shared block is not ours") {
  CHECK(way_of(filled(1, Place::kPrivate)) == Departure::kNotOurs);
  Owned block = filled(1, Place::kShared);
  const char* data = block->data();
  CHECK(Block::depart(data + 1, kSize).way == Departure::kNotOurs);
  CHECK(Block::depart(data, 0).way == Departure::kNotOurs);
  block.reset();
  CHECK(Block::depart(data, kSize).way == Departure::kNotOurs);
}

TEST_CASE_FIXTURE(NoLeaks, "a received block does not travel on in place") {
  CHECK(way_of(sent(filled(1, Place::kShared))) == Departure::kNotOurs);
}

TEST_CASE_FIXTURE(NoLeaks, "a block travels by value only once") {
  const Owned block = filled(1, Place::kShared, 8);
  CHECK(way_of(block, 8) == Departure::kByValue);
  CHECK(way_of(block, 8) == Departure::kNotOurs);
}

TEST_CASE_FIXTURE(NoLeaks, "only a block's first departure asks for pinning") {
  const Owned block = filled(1, Place::kShared, 8);
  block->pin_on_arrival = Pinning::kAlways;
  CHECK(Block::depart(block->data(), 8).pin == Pinning::kAlways);
  CHECK(Block::depart(block->data(), 8).pin == Pinning::kNever);
}

TEST_CASE_FIXTURE(NoLeaks, "a range outside the slab is refused") {
  const Ticket ticket = Block::depart(filled(1, Place::kShared)->data(), kSize).ticket;
  CHECK_THROWS_AS(Block::receive(ticket, 1, ticket.capacity), std::runtime_error);
  CHECK_THROWS_AS(Block::receive(ticket, SIZE_MAX, 2), std::runtime_error);
  CHECK(Block::receive(ticket, 0, kSize)->data()[0] == 1);
}

TEST_CASE_FIXTURE(NoLeaks, "a forked child keeps a batch that its parent drops") {
  Owned block;
  SUBCASE("private") { block = filled(1, Place::kPrivate); }
  SUBCASE("in a worker") { block = filled(1, Place::kShared); }
  SUBCASE("in a consumer") { block = sent(filled(1, Place::kShared)); }
  Forked child([&] { return holds_only(block->data(), kSize, 1); });
  block.reset();
  for (const Place place : {Place::kPrivate, Place::kShared}) filled(2, place);
  CHECK(child.finish());
}

TEST_CASE_FIXTURE(NoLeaks, "a forked child sends an inherited slab by value") {
  const Owned block = filled(1, Place::kShared);
  CHECK(Forked([&] { return way_of(block) == Departure::kByValue; }).finish());
}

TEST_CASE_FIXTURE(NoLeaks, "a large buffer is inherited only while it is in use") {
  char* data = filled(1, Place::kPrivate, platform::kHugePage)->data();
  Forked idle_child([&] {
    // A sanitizer may have filled the hole. The kernel reads the byte, so that nothing can fault.
    int ends[2];
    char byte = 0;
    return pipe(ends) == 0 &&
           (write(ends[1], data, 1) < 0 || (read(ends[0], &byte, 1) == 1 && byte != 1));
  });
  CHECK(idle_child.finish());
  const Owned block = filled(2, Place::kPrivate, platform::kHugePage);
  REQUIRE(block->data() == data);
  CHECK(Forked([&] { return holds_only(data, platform::kHugePage, 2); }).finish());
}

TEST_CASE_FIXTURE(NoLeaks, "a forked child has no idle slabs") {
  sent(filled(1, Place::kShared));
  Forked child([] {
    return pool_for(Place::kShared).stats().buffers == 0 && slab_mappings().stats().slabs == 0;
  });
  CHECK(child.finish());
}

TEST_CASE_FIXTURE(NoLeaks, "slabs leave half the descriptors and then travel by value") {
  Forked child([] {
    const rlimit limit{64, 64};
    if (setrlimit(RLIMIT_NOFILE, &limit) != 0) return false;
    set_memory_limit(SIZE_MAX, 0, 1);
    std::vector<Owned> held;
    for (int i = 0; i < 80; ++i) held.push_back(filled(1, Place::kShared));
    const PoolStats slabs = pool_for(Place::kShared).stats();
    return slabs.buffers == 32 && slabs.unkept == 16 && way_of(held.back()) == Departure::kByValue;
  });
  CHECK(child.finish());
}

TEST_CASE_FIXTURE(NoLeaks, "a shared block that cannot have a file travels by value") {
  Forked child([] {
    const rlimit limit{4096, 4096};
    signal(SIGXFSZ, SIG_IGN);
    return setrlimit(RLIMIT_FSIZE, &limit) == 0 &&
           way_of(filled(1, Place::kShared)) == Departure::kByValue;
  });
  CHECK(child.finish());
}

TEST_CASE_FIXTURE(NoLeaks, "idle buffers are given up when memory runs out") {
  Forked child([] {
    constexpr size_t kRequest = 4 * platform::kHugePage;
    Block::allocate(4 * kRequest, Place::kPrivate, 1);
    size_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages;
    const size_t most = pages * platform::page_size() + kRequest / 2;
    const rlimit limit{most, most};
    return setrlimit(RLIMIT_AS, &limit) == 0 && Block::allocate(kRequest, Place::kPrivate, 1);
  });
  CHECK(child.finish());
}

TEST_CASE_FIXTURE(NoLeaks, "blocks stay intact while threads send and drop them") {
  on_threads(4, [](int thread) {
    for (int round = 0; round < 50; ++round) {
      const auto value = static_cast<char>(4 * round + thread);
      const Owned block = sent(filled(value, Place::kShared));
      if (round % 10 == thread) free_idle_memory();
      CHECK(way_of(block) == Departure::kNotOurs);
      CHECK(holds_only(block->data(), kSize, value));
    }
  });
}

}  // namespace
}  // namespace fastcollate::test

#endif
