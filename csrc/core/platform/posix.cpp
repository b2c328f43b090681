// What Linux and macOS have in common.
#if !defined(_WIN32)

#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cerrno>
#include <new>

#include "core/platform/posix.h"

namespace fastcollate::platform {

int64_t process_id() { return getpid(); }
size_t page_size() { return static_cast<size_t>(sysconf(_SC_PAGESIZE)); }

void on_fork(void (*before)(), void (*in_parent)(), void (*in_child)()) {
  if (pthread_atfork(before, in_parent, in_child) != 0) throw std::bad_alloc();
}

bool start_thread(std::function<void()> body) {
  // A thread inherits its creator's mask. Ctrl-C must interrupt a thread that can act on it.
  sigset_t blocked, before;
  sigfillset(&blocked);
  for (int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&blocked, fault);
  pthread_sigmask(SIG_SETMASK, &blocked, &before);
  const bool started = try_detach(std::move(body));
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return started;
}

char* map_private(size_t bytes) {
  // Only aligned ranges get huge pages: map too much, then trim both ends.
  const size_t length = (bytes + page_size() - 1) / page_size() * page_size();
  void* raw =
      mmap(nullptr, length + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  if (raw == MAP_FAILED) throw std::bad_alloc();
  const size_t head = -reinterpret_cast<uintptr_t>(raw) % kHugePage;
  char* data = static_cast<char*>(raw) + head;
  if (head) munmap(raw, head);
  munmap(data + length, kHugePage - head);
#ifdef MADV_HUGEPAGE
  madvise(data, length, MADV_HUGEPAGE);
#endif
  return data;
}

void unmap(char* data, size_t bytes) { munmap(data, bytes); }

void unmap_shared(char* data, size_t bytes) { munmap(data, bytes); }

char* map_file(int fd, size_t bytes) {
  char* data = map_private(bytes);  // for its alignment
  if (mmap(data, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) == MAP_FAILED) {
    unmap(data, bytes);
    throw std::bad_alloc();
  }
  return data;
}

bool sharing_works() {
  FileAddress address;
  bool works = true;
  try {
    unmap_shared(create_shared(page_size(), address, "fastcollate"), page_size());
    unmap_shared(open_shared(address, page_size()), page_size());
  } catch (const std::exception&) {
    works = false;
  }
  if (address.pid) close_shared(address);
  return works;
}

bool has_ended(int64_t pid) { return kill(static_cast<pid_t>(pid), 0) != 0 && errno == ESRCH; }

size_t descriptor_limit() {
  rlimit limit{};
  return getrlimit(RLIMIT_NOFILE, &limit) == 0 ? static_cast<size_t>(limit.rlim_cur) : 256;
}

}  // namespace fastcollate::platform

#endif
