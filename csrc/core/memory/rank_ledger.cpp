#include "core/memory/rank_ledger.h"

#include <algorithm>
#include <exception>
#include <utility>

namespace fastcollate {

struct RankLedger::Account {
  static constexpr int64_t kFree = 0, kClosing = -1;
  std::atomic<int64_t> pid;
  std::atomic<uint64_t> bytes;
};

// All zeros is an empty board.
struct RankLedger::Board {
  static constexpr size_t kAccounts = 1000, kBytes = size_t{64} << 10;
  std::atomic<uint64_t> requester, switches, grower, growths;
  std::atomic<size_t> used;  // no account from this one on has ever been open
  Account accounts[kAccounts];
};

void RankLedger::set_limit(size_t bytes, uint64_t group, size_t group_size) {
  const std::lock_guard lock(mutex_);
  limit_ = bytes;
  group_size_ = std::max<size_t>(group_size, 1);
  group_ = group;
  if (group == kOwnProcess && address_.pid != platform::process_id()) {
    board_ = nullptr;  // a forked child that is no worker is a rank of its own
    address_ = {};
    account_ = nullptr;
  }
  open_account();
}

bool RankLedger::could_hold(size_t bytes) {
  const std::lock_guard lock(mutex_);
  return bytes <= (account_ ? limit_ : limit_ / group_size_);
}

bool RankLedger::has_room(size_t bytes) {
  const std::lock_guard lock(mutex_);
  return within_limit(bytes);
}

bool RankLedger::try_add(size_t bytes) {
  const std::lock_guard lock(mutex_);
  set_own(own_ + bytes);  // first, so that two processes cannot both take the last room
  if (within_limit(0)) return true;
  set_own(own_ - bytes);
  return false;
}

void RankLedger::add(size_t bytes) {
  const std::lock_guard lock(mutex_);
  set_own(own_ + bytes);
}

void RankLedger::remove(size_t bytes) {
  const std::lock_guard lock(mutex_);
  set_own(own_ - bytes);
}

platform::FileAddress RankLedger::publish() {
  static_assert(sizeof(Board) <= Board::kBytes);
  const std::lock_guard lock(mutex_);
  if (!board_ && group_ == kOwnProcess && !std::exchange(tried_, true)) {
    try {
      board_ = reinterpret_cast<Board*>(
          platform::create_shared(Board::kBytes, address_, "ledger of fastcollate"));
      open_account();
    } catch (const std::exception&) {
      // Each worker then keeps to its share.
    }
  }
  return group_ == kOwnProcess ? address_ : platform::FileAddress{};
}

void RankLedger::join(const platform::FileAddress& address) {
  const std::lock_guard lock(mutex_);
  if (group_ == kOwnProcess || std::exchange(tried_, true) || address == address_) return;
  try {
    board_ = reinterpret_cast<Board*>(platform::open_shared(address, Board::kBytes));
  } catch (const std::exception&) {
    return;
  }
  if (account_) account_->bytes = 0;  // on a board that was inherited from another rank
  account_ = nullptr;
  address_ = address;
  open_account();
}

RankLedger::Activity RankLedger::note_request() {
  Board* board = board_;
  if (!board) return {};
  if (board->requester != group_ && board->requester.exchange(group_) != group_) ++board->switches;
  return {board->switches, board->growths};
}

void RankLedger::note_growth() {
  if (Board* board = board_) {
    board->grower = group_.load();
    ++board->growths;
  }
}

bool RankLedger::others_grew_since(const Activity& then) const {
  const Board* board = board_;
  return board && board->growths != then.growths && board->grower != group_;
}

void RankLedger::after_fork_in_child() {
  account_ = nullptr;
  own_ = 0;
  tried_ = false;
  mutex_.unlock();
}

void RankLedger::set_own(size_t bytes) {
  own_ = bytes;
  if (account_) account_->bytes = bytes;
}

bool RankLedger::within_limit(size_t more) {
  if (!account_) return own_ + more <= limit_ / group_size_;
  const auto total = [board = board_.load()] {
    uint64_t bytes = 0;
    for (size_t i = 0, used = board->used; i < used; ++i) bytes += board->accounts[i].bytes;
    return bytes;
  };
  if (total() + more <= limit_) return true;
  close_dead_accounts();
  return total() + more <= limit_;
}

void RankLedger::open_account() {
  Board* board = board_;
  if (!board || account_) return;
  close_dead_accounts();
  for (size_t i = 0; i < Board::kAccounts && !account_; ++i) {
    int64_t expected = Account::kFree;
    if (!board->accounts[i].pid.compare_exchange_strong(expected, platform::process_id())) continue;
    for (size_t used = board->used; used <= i && !board->used.compare_exchange_weak(used, i + 1);) {
    }
    account_ = &board->accounts[i];
    set_own(own_);
  }
}

// Workers end without running any destructor, so the living do this for them.
void RankLedger::close_dead_accounts() {
  Board* board = board_;
  for (size_t i = 0, used = board->used; i < used; ++i) {
    Account& account = board->accounts[i];
    int64_t pid = account.pid;
    if (pid > 0 && platform::has_ended(pid) &&
        account.pid.compare_exchange_strong(pid, Account::kClosing)) {
      account.bytes = 0;
      account.pid = Account::kFree;
    }
  }
}

}  // namespace fastcollate
