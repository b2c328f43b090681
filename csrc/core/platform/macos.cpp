// macOS.
#if !defined(_WIN32) && !defined(__linux__)

#include <cerrno>

#include "core/platform/common.h"

namespace fastcollate::platform {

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
