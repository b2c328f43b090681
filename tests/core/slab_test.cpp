// The protocol in slab.h, with worker and consumer in one process.
#ifdef __linux__

#include "core/memory/slab.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <cstring>
#include <stdexcept>
#include <system_error>

#include "core/memory/alias.h"
#include "core/memory/slab_mappings.h"
#include "support.h"

namespace fastcollate::test {
namespace {

using Lease = BufferPool::Lease;
using Receipt = SlabMappings::Receipt;

constexpr size_t kSize = size_t{64} << 10;

Ticket send(const Lease& lease) { return static_cast<Slab&>(*lease).send(); }

struct Link {
  Lease filled(char value) {
    Lease lease = worker.reuse(kSize);
    if (!lease) lease = worker.allocate(kSize, 1);
    std::memset(lease->data(), value, kSize);
    return lease;
  }

  bool reusable() { return worker.stats().bytes_idle > 0; }

  void fork_consumer() {
    consumer.before_fork();
    consumer.after_fork_in_parent();
  }

  // Enough that the next slabs share files.
  std::vector<Lease> many() {
    std::vector<Lease> leases;
    for (int i = 0; i < 32; ++i) leases.push_back(filled(0));
    return leases;
  }

  SlabAllocator slabs;
  LonePool worker{[this](size_t bytes, int threads) { return slabs.make(bytes, threads); }};
  RankLedger ledger;
  SlabMappings consumer{ledger};
};

TEST_CASE("a new shared file has all its pages and is closed on exec") {
  platform::FileAddress file;
  char* data = platform::create_shared(kSize, file, "test");
  struct stat status{};
  REQUIRE(fstat(static_cast<int>(file.handle), &status) == 0);
#ifndef FASTCOLLATE_POSIX_SHM
  CHECK(static_cast<size_t>(status.st_blocks) * 512 >= kSize);
#endif
  CHECK(fcntl(static_cast<int>(file.handle), F_GETFD) == FD_CLOEXEC);
  platform::unmap_shared(data, kSize);
  platform::close_shared(file);
}

TEST_CASE("a descriptor that is not a shared file cannot be asked for") {
  platform::FileAddress file;
  platform::unmap_shared(platform::create_shared(kSize, file, "test"), kSize);
  const int copy = dup(static_cast<int>(file.handle));
  CHECK_THROWS(platform::open_shared({file.pid, static_cast<uint64_t>(copy), 0}, kSize));
  close(copy);
  platform::close_shared(file);
}

TEST_CASE_FIXTURE(Link, "a worker that has run out of descriptors still hands its slab over" *
                            doctest::skip(kThreadSanitizer)) {
  int tickets[2], replies[2];
  REQUIRE((pipe(tickets) == 0 && pipe(replies) == 0));
  Forked child([&] {
    const Ticket sent = send(filled(1));
    const rlimit limit{64, 64};
    setrlimit(RLIMIT_NOFILE, &limit);
    while (dup(tickets[0]) >= 0) continue;
    char reply;
    return write(tickets[1], &sent, sizeof sent) > 0 && read(replies[0], &reply, 1) == 1;
  });
  std::thread reaper([&] { CHECK(child.finish()); });
  Ticket sent;
  REQUIRE(read(tickets[0], &sent, sizeof sent) == sizeof sent);
  CHECK_NOTHROW(CHECK(holds_only(consumer.receive(sent)->data, kSize, 1)));
  REQUIRE(write(replies[1], "", 1) == 1);
  reaper.join();
  for (const int fd : {tickets[0], tickets[1], replies[0], replies[1]}) close(fd);
}

TEST_CASE_FIXTURE(Link, "one slab carries batch after batch and is mapped once") {
  for (char value = 0; value < 10; ++value) {
    const Receipt receipt = consumer.receive(send(filled(value)));
    CHECK(holds_only(receipt->data, kSize, value));
  }
  CHECK(worker.stats().allocated == 1);
  CHECK(consumer.stats().mapped == 1);
  CHECK(consumer.stats().bytes_idle == kSize);
}

TEST_CASE_FIXTURE(Link, "every ticket and every receipt holds the slab") {
  Lease lease = filled(1);
  const Ticket first = send(lease), second = send(lease);
  lease.reset();
  CHECK_FALSE(reusable());
  consumer.receive(first);
  CHECK_FALSE(reusable());
  Receipt receipt = consumer.receive(second);
  CHECK_FALSE(reusable());
  receipt.reset();
  CHECK(reusable());
}

TEST_CASE_FIXTURE(Link, "a recalled slab is let go, and its holder can still write to it") {
  Lease lease = filled(1);
  const Receipt straggler = consumer.receive(send(lease));
  const Ticket late = send(lease);
  static_cast<Slab&>(*lease).recall();
  CHECK_THROWS_AS(consumer.receive(late), std::runtime_error);
  lease.reset();
  CHECK(worker.stats().buffers == 0);
  const Lease next = filled(2);
  std::memset(straggler->data, 3, kSize);
  CHECK(holds_only(next->data(), kSize, 2));
}

TEST_CASE_FIXTURE(Link, "an alias shows each batch at its own address, and outlives the slab") {
  Lease lease = filled(1);
  const Alias alias(static_cast<Slab&>(*lease).file());
  CHECK(alias.data() != lease->data());
  lease.reset();
  filled(2);
  CHECK_FALSE(alias.finished());
  CHECK(holds_only(alias.data(), kSize, 2));
  worker.free_idle();
  CHECK(alias.finished());
  CHECK(is_mapped(alias.data()));
}

TEST_CASE_FIXTURE(Link, "slabs that share a file give their pages back one by one") {
  const std::vector<Lease> others = many();
  worker.set_limits(0, 0);
  Lease leases[] = {filled(1), filled(2), filled(3)};
  Receipt first = consumer.receive(send(leases[0])), second = consumer.receive(send(leases[1]));
  const Receipt third = consumer.receive(send(leases[2]));
  for (Lease& lease : leases) lease.reset();
  REQUIRE(first->mapping == third->mapping);
  worker.free_idle();
  const char *dropped = first->data, *inherited = second->data;
  CHECK(holds_only(dropped, kSize, 1));
  first.reset();
  fork_consumer();
  second.reset();
#ifndef FASTCOLLATE_POSIX_SHM  // which has no way to
  CHECK(holds_only(dropped, kSize, 0));
#endif
  CHECK(holds_only(inherited, kSize, 2));
  CHECK(holds_only(third->data, kSize, 3));
}

TEST_CASE_FIXTURE(Link, "a worker finds the rank's ledger in a slab that has been received") {
  ledger.set_limit(3 * kSize, RankLedger::kOwnProcess, 1);
  ledger.add(2 * kSize);
  worker.ledger.set_limit(3 * kSize, 1, 1);
  const Ticket ticket = send(filled(1));
  CHECK(worker.ledger.has_room(kSize));
  consumer.receive(ticket);
  REQUIRE(reusable());
  CHECK_FALSE(worker.ledger.has_room(kSize));
  CHECK_FALSE(ledger.has_room(kSize));
  ledger.remove(kSize);
  CHECK(worker.ledger.has_room(kSize));
}

TEST_CASE_FIXTURE(Link, "a worker that serves two consumers stays on the first one's ledger") {
  RankLedger other_ledger;
  SlabMappings other(other_ledger);
  other_ledger.set_limit(kSize, RankLedger::kOwnProcess, 1);
  worker.ledger.set_limit(4 * kSize, 1, 1);
  Lease first = filled(1), second = filled(2);
  consumer.receive(send(first));
  other.receive(send(second));
  first.reset();
  second.reset();
  CHECK(other_ledger.has_room(kSize));
}

TEST_CASE_FIXTURE(Link, "a ticket is good only once") {
  const Ticket ticket = send(filled(1));
  consumer.receive(ticket);
  CHECK_THROWS_AS(consumer.receive(ticket), std::runtime_error);
  CHECK(reusable());
}

TEST_CASE_FIXTURE(Link, "an old ticket cannot take the slab's next batch") {
  const Ticket old = send(filled(1));
  consumer.receive(old);
  const Ticket next = send(filled(2));
  CHECK_THROWS_AS(consumer.receive(old), std::runtime_error);
  CHECK(consumer.receive(next)->data[0] == 2);
}

TEST_CASE_FIXTURE(Link, "a ticket that does not match its file is refused") {
  const Ticket ticket = send(filled(1));
  Ticket wrong = ticket;
  SUBCASE("token") { ++wrong.token; }
  SUBCASE("identity") { ++wrong.file.identity; }
  SUBCASE("size") { wrong.capacity *= 2; }
  CHECK_THROWS_AS(consumer.receive(wrong), std::runtime_error);
  CHECK(consumer.stats().slabs == 0);
  CHECK(consumer.receive(ticket)->data[0] == 1);
}

TEST_CASE_FIXTURE(Link, "a slab beyond the limit stays open until read and mapped until dropped") {
  worker.set_limits(0, 0);
  const Ticket ticket = send(filled(1));
  REQUIRE(worker.stats().buffers == 1);
  Receipt receipt = consumer.receive(ticket);
  CHECK(worker.stats().buffers == 0);
  CHECK_FALSE(platform::is_open(ticket.file));
  CHECK(holds_only(receipt->data, kSize, 1));
  char* data = receipt->data;
  receipt.reset();
  CHECK_FALSE(is_mapped(data));
}

TEST_CASE_FIXTURE(Link, "a retired slab is unmapped without waiting for its worker") {
  worker.set_limits(0, 0);
  consumer.receive(send(filled(1)));
  CHECK(consumer.stats().slabs == 0);
}

TEST_CASE_FIXTURE(Link, "a slab that its worker freed is unmapped at the next arrival") {
  Lease freed = filled(1);
  const Lease kept = filled(2);
  consumer.receive(send(freed));
  consumer.receive(send(kept));
  freed.reset();
  worker.free_idle();
  consumer.receive(send(kept));
  CHECK(consumer.stats().slabs == 1);
}

TEST_CASE_FIXTURE(Link, "freeing idle mappings spares those in use") {
  const Receipt receipt = consumer.receive(send(filled(1)));
  consumer.receive(send(filled(2)));
  consumer.free_idle();
  CHECK(consumer.stats().slabs == 1);
  CHECK(consumer.receive(send(filled(3)))->data[0] == 3);
  CHECK(holds_only(receipt->data, kSize, 1));
}

TEST_CASE_FIXTURE(Link, "a fork of the consumer retires the slabs in use and no others") {
  Receipt receipt = consumer.receive(send(filled(1)));
  consumer.receive(send(filled(2)));
  fork_consumer();
  receipt.reset();
  CHECK(worker.stats().buffers == 1);
  CHECK(worker.reuse(kSize)->data()[0] == 2);
}

TEST_CASE_FIXTURE(Link, "a forked consumer keeps only the mappings in use") {
  const Receipt receipt = consumer.receive(send(filled(1)));
  consumer.receive(send(filled(2)));
  consumer.before_fork();
  consumer.after_fork_in_child();
  CHECK(consumer.stats().bytes_idle == 0);
  CHECK(holds_only(receipt->data, kSize, 1));
}

// These two fork without the handlers, so that retiring the slab cannot hide a missing pid check.
TEST_CASE_FIXTURE(Link, "a child that drops a receipt does not release the parent's") {
  Receipt receipt = consumer.receive(send(filled(1)));
  Forked child([&] {
    receipt.reset();
    return true;
  });
  REQUIRE(child.finish());
  CHECK_FALSE(reusable());
}

TEST_CASE_FIXTURE(Link, "a child that drops a lease leaves the parent's slab as it was") {
  Lease lease = filled(1);
  Forked child([&] {
    worker.set_limits(0, 0);
    lease.reset();
    return worker.stats().buffers == 0;
  });
  REQUIRE(child.finish());
  consumer.receive(send(lease));
  lease.reset();
  CHECK(reusable());
  CHECK(consumer.stats().slabs == 1);
}

TEST_CASE_FIXTURE(Link, "a child closes an inherited descriptor only if it is still the slab's") {
  Lease lease = filled(1);
  const auto fd = static_cast<int>(send(lease).file.handle);
  const auto is_open_after_drop = [&] {
    lease.reset();
    return close(fd) == 0;
  };
  CHECK(Forked([&] { return !is_open_after_drop(); }).finish());
  CHECK(Forked([&] { return dup2(STDERR_FILENO, fd) == fd && is_open_after_drop(); }).finish());
}

TEST_CASE_FIXTURE(Link, "a dead worker's batches survive and its idle slabs are unmapped") {
  int tickets[2], replies[2];
  REQUIRE((pipe(tickets) == 0 && pipe(replies) == 0));
  Forked child([&] {
    const Ticket sent[] = {send(filled(1)), send(filled(2)), send(filled(3))};
    char reply;
    return write(tickets[1], sent, sizeof sent) > 0 && read(replies[0], &reply, 1) == 1;
  });
  std::thread reaper([&] { CHECK(child.finish()); });
  Ticket sent[3];
  REQUIRE(read(tickets[0], sent, sizeof sent) == sizeof sent);
  Receipt held = consumer.receive(sent[0]);
  consumer.receive(sent[1]);
  consumer.forget_dead();
  CHECK(consumer.stats().slabs == 2);
  REQUIRE(write(replies[1], "", 1) == 1);
  reaper.join();
  for (const int fd : {tickets[0], tickets[1], replies[0], replies[1]}) close(fd);

  CHECK_THROWS_AS(consumer.receive(sent[2]), std::system_error);
  SUBCASE("on request") { consumer.forget_dead(); }
  SUBCASE("when a new worker's slab arrives") {
    worker.set_limits(0, 0);
    consumer.receive(send(filled(4)));
  }
  CHECK(consumer.stats().slabs == 1);
  CHECK(holds_only(held->data, kSize, 1));
  held.reset();
  CHECK(consumer.stats().slabs == 0);
}

TEST_CASE_FIXTURE(Link, "batches stay intact while threads send and receive and retire") {
  worker.set_limits(6 * kSize, 6);
  on_threads(4, [&](int thread) {
    Receipt held;
    char held_value = 0;
    for (int round = 0; round < 100; ++round) {
      const auto value = static_cast<char>(4 * round + thread);
      Receipt receipt = consumer.receive(send(filled(value)));
      if (round % 10 == thread) fork_consumer();
      if (round % 25 == thread) consumer.free_idle();
      if (held) CHECK(holds_only(held->data, kSize, held_value));
      held = std::move(receipt);
      held_value = value;
    }
  });
  CHECK(worker.stats().reused > 0);
  CHECK(worker.stats().bytes_in_use == 0);
  CHECK(consumer.stats().bytes_in_use == 0);
}

}  // namespace
}  // namespace fastcollate::test

#endif
