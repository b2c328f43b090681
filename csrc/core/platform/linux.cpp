// Shared files are memfds, which others open through /proc.
#if defined(__linux__) && !defined(FASTCOLLATE_POSIX_SHM)

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <new>
#include <string>

#include "core/platform/posix.h"

namespace fastcollate::platform {

namespace {

// Spelled out because C libraries lag behind kernels. A kernel without them returns EINVAL.
constexpr int kAdvisePopulateWrite = 23;  // Linux 5.14
constexpr int kAdviseCollapse = 25;       // Linux 6.1
constexpr unsigned kMemfdCloseOnExec = 1;

std::string path_of(const FileAddress& address) {
  return "/proc/" + std::to_string(address.pid) + "/fd/" + std::to_string(address.handle);
}

int descriptor_of(const FileAddress& address) { return static_cast<int>(address.handle); }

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
  return prctl(PR_GET_DUMPABLE, 0, 0, 0, 0) == 1 && sharing_works();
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
  address = {process_id(), static_cast<uint64_t>(file.fd), status.st_ino};
  file.fd = -1;
  return data;
}

void reserve_shared(const FileAddress& address, size_t offset, size_t bytes) {
  if (!reserve(descriptor_of(address), offset, bytes)) throw std::bad_alloc();
}

void discard_shared(char* data, size_t bytes) { madvise(data, bytes, MADV_REMOVE); }

void close_shared(const FileAddress& address) {
  // A forked child may have closed what it inherited, and have put the number to another use.
  if (address.pid == process_id() || is_open({process_id(), address.handle, address.identity})) {
    close(descriptor_of(address));
  }
}

char* open_shared(const FileAddress& address, size_t bytes) {
  // Look before opening: the number may by now stand for a pipe or a device.
  if (!is_open(address)) fail(ENOENT, "open");
  const Descriptor file{open(path_of(address).c_str(), O_RDWR | O_CLOEXEC)};
  struct stat status{};
  if (file.fd < 0 || fstat(file.fd, &status) != 0) fail(errno, "open");
  if (status.st_ino != address.identity || static_cast<size_t>(status.st_size) != bytes) {
    fail(ENOENT, "open");
  }
  return map_file(file.fd, bytes);
}

void map_pages(char* data, size_t bytes) {
  if (bytes >= kHugePage) madvise(data, bytes, MADV_HUGEPAGE);
  madvise(data, bytes, kAdvisePopulateWrite);
}

char* map_again(const FileAddress&, char* data, size_t bytes) {
  void* again = mremap(data, 0, bytes, MREMAP_MAYMOVE);  // a size of 0 asks for a duplicate
  if (again == MAP_FAILED) fail(errno, "mremap");
  madvise(again, bytes, MADV_DONTFORK);
  return static_cast<char*>(again);
}

bool is_open(const FileAddress& address) {
  struct stat status{};
  return stat(path_of(address).c_str(), &status) == 0 && status.st_ino == address.identity;
}

}  // namespace fastcollate::platform

#endif
