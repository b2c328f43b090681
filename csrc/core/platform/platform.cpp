#include "core/platform/platform.h"

#include <cerrno>
#include <new>
#include <string>
#include <system_error>
#include <thread>

#ifdef _WIN32
#include <windows.h>
#else
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>
#endif
#ifdef __linux__
#include <sys/prctl.h>
#include <sys/syscall.h>
#endif

namespace fastcollate::platform {
namespace {

constexpr size_t kTypicalCache = size_t{16} << 20;

bool try_detach(std::function<void()> body) {
  try {
    std::thread(std::move(body)).detach();
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

void touch(char* data, size_t bytes) {
  volatile char* pages = data;
  for (size_t at = 0, step = page_size(); at < bytes; at += step) pages[at] = pages[at];
}

[[noreturn]] void fail(int error, const char* call) {
  throw std::system_error(error, std::generic_category(), call);
}

}  // namespace

#ifdef _WIN32

int64_t process_id() { return GetCurrentProcessId(); }
size_t page_size() { return 4096; }
void on_fork(void (*)(), void (*)(), void (*)()) {}
bool start_thread(std::function<void()> body) { return try_detach(std::move(body)); }

char* map_private(size_t bytes) {
  void* data = VirtualAlloc(nullptr, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
  if (!data) throw std::bad_alloc();
  return static_cast<char*>(data);
}

void unmap(char* data, size_t) { VirtualFree(data, 0, MEM_RELEASE); }
size_t descriptor_limit() { return 512; }
bool has_ended(int64_t) { return false; }

#else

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

bool has_ended(int64_t pid) { return kill(static_cast<pid_t>(pid), 0) != 0 && errno == ESRCH; }

size_t descriptor_limit() {
  rlimit limit{};
  return getrlimit(RLIMIT_NOFILE, &limit) == 0 ? static_cast<size_t>(limit.rlim_cur) : 256;
}

#endif

#ifdef __linux__

namespace {

// Spelled out because C libraries lag behind kernels. A kernel without them returns EINVAL.
constexpr int kAdvisePopulateWrite = 23;  // Linux 5.14
constexpr int kAdviseCollapse = 25;       // Linux 6.1
constexpr unsigned kMemfdCloseOnExec = 1;

std::string path_of(const FileAddress& address) {
  return "/proc/" + std::to_string(address.pid) + "/fd/" + std::to_string(address.fd);
}

struct Descriptor {
  int fd;
  ~Descriptor() {
    if (fd >= 0) close(fd);
  }
};

char* map_file(int fd, size_t bytes) {
  char* data = map_private(bytes);  // for its alignment
  if (mmap(data, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) == MAP_FAILED) {
    unmap(data, bytes);
    throw std::bad_alloc();
  }
  return data;
}

bool reserve(int fd, size_t offset, size_t bytes) {
  // An interrupted call undoes its work, so under a profiler's timer only short ones ever finish.
  for (const size_t end = offset + bytes; offset < end;) {
    const size_t step = end - offset < kHugePage ? end - offset : kHugePage;
    if (fallocate(fd, 0, static_cast<off_t>(offset), static_cast<off_t>(step)) == 0) {
      offset += step;
    } else if (errno != EINTR) {
      return false;
    }
  }
  return true;
}

// Shared memory rarely gets huge pages by itself, but a range that holds one page can be collapsed
// into one. That makes a slab several times cheaper to create, to map and to free.
void collapse(int fd, char* data, size_t bytes) {
  for (size_t at = 0; at + kHugePage <= bytes; at += kHugePage) {
    if (!reserve(fd, at, 1) || madvise(data + at, kHugePage, kAdviseCollapse) != 0) return;
  }
}

}  // namespace

size_t cache_size() {
#ifdef _SC_LEVEL3_CACHE_SIZE
  if (const long size = sysconf(_SC_LEVEL3_CACHE_SIZE); size > 0) return static_cast<size_t>(size);
#endif
  return kTypicalCache;
}

void populate(char* data, size_t bytes) {
  if (madvise(data, bytes, kAdvisePopulateWrite) != 0) touch(data, bytes);
}

bool set_inherited(char* data, size_t bytes, bool inherited) {
  return madvise(data, bytes, inherited ? MADV_DOFORK : MADV_DONTFORK) == 0;
}

bool can_share_files() {
  // A process that changed its user is not dumpable, which closes its /proc entries to others.
  if (prctl(PR_GET_DUMPABLE, 0, 0, 0, 0) != 1) return false;
  try {
    FileAddress address;
    unmap(create_shared(page_size(), address, "fastcollate"), page_size());
    const Descriptor file{address.fd};
    unmap(open_shared(address, page_size()), page_size());
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

char* create_shared(size_t bytes, FileAddress& address, const char* name, size_t reserved_from) {
  Descriptor file{static_cast<int>(syscall(SYS_memfd_create, name, kMemfdCloseOnExec))};
  struct stat status{};
  if (file.fd < 0 || fstat(file.fd, &status) != 0) fail(errno, "memfd_create");
  if (ftruncate(file.fd, static_cast<off_t>(bytes)) != 0) fail(errno, "ftruncate");
  char* data = map_file(file.fd, bytes);
  madvise(data, bytes, reserved_from ? MADV_NOHUGEPAGE : MADV_HUGEPAGE);
  if (!reserved_from) collapse(file.fd, data, bytes);
  if (!reserve(file.fd, reserved_from, bytes - reserved_from)) {
    unmap(data, bytes);
    throw std::bad_alloc();
  }
  address = {process_id(), file.fd, status.st_ino};
  file.fd = -1;
  return data;
}

void reserve_shared(const FileAddress& address, size_t offset, size_t bytes) {
  if (!reserve(address.fd, offset, bytes)) throw std::bad_alloc();
}

void discard_shared(char* data, size_t bytes) { madvise(data, bytes, MADV_REMOVE); }

void close_shared(const FileAddress& address) { close(address.fd); }

char* open_shared(const FileAddress& address, size_t bytes) {
  // Look before opening: the number may by now stand for a pipe or a device.
  if (!is_open(address)) fail(ENOENT, "open");
  const Descriptor file{open(path_of(address).c_str(), O_RDWR | O_CLOEXEC)};
  struct stat status{};
  if (file.fd < 0 || fstat(file.fd, &status) != 0) fail(errno, "open");
  if (status.st_ino != address.inode || static_cast<size_t>(status.st_size) != bytes) {
    fail(ENOENT, "open");
  }
  return map_file(file.fd, bytes);
}

void map_pages(char* data, size_t bytes) {
  if (bytes >= kHugePage) madvise(data, bytes, MADV_HUGEPAGE);
  madvise(data, bytes, kAdvisePopulateWrite);
}

char* map_again(char* data, size_t bytes) {
  void* again = mremap(data, 0, bytes, MREMAP_MAYMOVE);  // a size of 0 asks for a duplicate
  if (again == MAP_FAILED) fail(errno, "mremap");
  madvise(again, bytes, MADV_DONTFORK);
  return static_cast<char*>(again);
}

bool is_open(const FileAddress& address) {
  struct stat status{};
  return stat(path_of(address).c_str(), &status) == 0 && status.st_ino == address.inode;
}

#else

size_t cache_size() { return kTypicalCache; }
void populate(char* data, size_t bytes) { touch(data, bytes); }
bool set_inherited(char*, size_t, bool) { return false; }
bool can_share_files() { return false; }
char* create_shared(size_t, FileAddress&, const char*, size_t) { fail(ENOSYS, "memfd_create"); }
void reserve_shared(const FileAddress&, size_t, size_t) {}
void discard_shared(char*, size_t) {}
void map_pages(char*, size_t) {}
void close_shared(const FileAddress&) {}
char* open_shared(const FileAddress&, size_t) { fail(ENOSYS, "memfd_create"); }
char* map_again(char*, size_t) { fail(ENOSYS, "mremap"); }
bool is_open(const FileAddress&) { return false; }

#endif

}  // namespace fastcollate::platform
