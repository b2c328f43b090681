// Windows.
#if defined(_WIN32)

#include <windows.h>

#include <cerrno>
#include <new>

#include "core/platform/common.h"

namespace fastcollate::platform {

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

}  // namespace fastcollate::platform

#endif
