// Counts the memory that one rank keeps for reuse, across its own process and all its workers.
//
// The processes share a page, the board, on which each has an account. The rank's own process makes
// it when the first slab arrives. A worker inherits it by fork, or finds its address in the header
// of a slab that has been received. Until then, a worker keeps to an equal share of the limit.
//
// The board also tells the workers of one loader that another loader has taken over. A group is the
// workers of one loader, or the rank's own process.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>

#include "core/platform/platform.h"

namespace fastcollate {

class RankLedger {
 public:
  static constexpr uint64_t kOwnProcess = 0;  // as a group

  void set_limit(size_t bytes, uint64_t group, size_t group_size);
  size_t group_size() const { return group_size_; }

  bool could_hold(size_t bytes);  // if it held nothing else
  bool has_room(size_t bytes);
  bool try_add(size_t bytes);  // if there is room
  void add(size_t bytes);
  void remove(size_t bytes);

  // The board's address, for workers. Its pid is 0 where there can be none.
  platform::FileAddress publish();
  void join(const platform::FileAddress& address);
  bool shared() const { return board_ != nullptr; }

  struct Activity {
    uint64_t switches = 0;  // how often a request came from another group than the one before
    uint64_t growths = 0;   // requests that took new memory
  };
  Activity note_request();
  void note_growth();
  // Whether new memory has been taken since then, and last by another group.
  bool others_grew_since(const Activity& then) const;

  // For pthread_atfork. The child's account starts empty.
  void before_fork() { mutex_.lock(); }
  void after_fork_in_parent() { mutex_.unlock(); }
  void after_fork_in_child();

 private:
  struct Account;
  struct Board;

  // These need the lock.
  void set_own(size_t bytes);
  bool within_limit(size_t more);
  void open_account();
  void close_dead_accounts();

  std::atomic<Board*> board_{nullptr};  // never unmapped, so it can be read without the lock
  std::atomic<uint64_t> group_{kOwnProcess};
  std::atomic<size_t> group_size_{1};
  std::mutex mutex_;  // guards all below; no other lock is taken under it
  platform::FileAddress address_;
  Account* account_ = nullptr;
  size_t limit_ = SIZE_MAX, own_ = 0;
  bool tried_ = false;  // to make or map a board, which a process does once
};

}  // namespace fastcollate
