// Every operating-system call that the core makes. Each system has a file beside this one.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace fastcollate::platform {

inline constexpr size_t kHugePage = size_t{2} << 20;

int64_t process_id();
size_t page_size();

// Size of the last-level cache, or a typical size where the system does not say.
size_t cache_size();

// As pthread_atfork; null handlers are allowed. Does nothing where there is no fork.
void on_fork(void (*before)(), void (*in_parent)(), void (*in_child)());

// Starts a detached thread that takes no signals. False if the system has no thread to give.
bool start_thread(std::function<void()> body);

// Private memory, on huge pages where possible. Throws std::bad_alloc.
char* map_private(size_t bytes);
void unmap(char* data, size_t bytes);

// Faults the pages in, keeping their contents. No other thread may be writing to them.
void populate(char* data, size_t bytes);

// Whether a forked child gets the range. False if the request had no effect.
bool set_inherited(char* data, size_t bytes, bool inherited);

// Where another process finds a shared file for as long as its owner keeps it open. The file goes
// with its last mapping, however the processes end.
struct FileAddress {
  int64_t pid = 0;
  uint64_t handle = 0, identity = 0;  // opaque. A handle may be reused, but not with its identity

  bool operator==(const FileAddress& other) const {
    return pid == other.pid && identity == other.identity;
  }
};

// Whether this process can make shared files that its parent is allowed to open.
bool can_share_files();

// Makes a shared file of zeros, maps it, and reserves its pages from that offset on, so that no
// write to them can raise SIGBUS. Huge pages are for a file that is reserved whole.
// Throws std::bad_alloc without memory and std::system_error without a descriptor.
char* create_shared(size_t bytes, FileAddress& address, const char* name, size_t reserved_from = 0);
// Reserves more of a file that this process has made. Throws std::bad_alloc.
void reserve_shared(const FileAddress& address, size_t offset, size_t bytes);
// Frees these pages of a shared mapping in every process, where the system can.
void discard_shared(char* data, size_t bytes);
// For the owner, or a forked child of it. Mappings stay.
void close_shared(const FileAddress& address);
void unmap_shared(char* data, size_t bytes);

// Maps the file of another process and keeps no descriptor. Throws std::system_error.
char* open_shared(const FileAddress& address, size_t bytes);

// Maps pages that exist already in one go, which is faster than a fault for each.
void map_pages(char* data, size_t bytes);

// Maps a shared file's mapping at a second address, which a forked child does not get. Throws
// std::system_error.
char* map_again(const FileAddress& address, char* data, size_t bytes);

// False once the owner has died. May be true of a file that a living owner has closed.
bool is_open(const FileAddress& address);

// True only if there is surely no such process.
bool has_ended(int64_t pid);

// How many descriptors this process may have.
size_t descriptor_limit();

}  // namespace fastcollate::platform
