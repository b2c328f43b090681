// Shared files are mappings backed by the paging file. Windows drops a mapping's name with the last
// handle, which only the owner keeps, and its pages with the last view.
#if defined(_WIN32)

#include <windows.h>

#include <new>
#include <string>
#include <utility>
#include <vector>

#include "core/platform/common.h"

namespace fastcollate::platform {
namespace {

struct Handle {
  explicit Handle(HANDLE value) : value(value) {}
  Handle(const Handle&) = delete;
  ~Handle() {
    if (value) CloseHandle(value);
  }

  HANDLE value;
};

[[noreturn]] void fail_with(DWORD error, const char* call) {
  if (error == ERROR_COMMITMENT_LIMIT || error == ERROR_NOT_ENOUGH_MEMORY) throw std::bad_alloc();
  throw std::system_error(static_cast<int>(error), std::system_category(), call);
}

std::string name_of(const FileAddress& address) {
  return "Local\\fastcollate-" + std::to_string(address.pid) + "-" +
         std::to_string(address.identity);
}

HANDLE open_mapping(const FileAddress& address) {
  return OpenFileMappingA(FILE_MAP_WRITE, FALSE, name_of(address).c_str());
}

char* map_view(HANDLE mapping, size_t bytes) {
  void* data = MapViewOfFile(mapping, FILE_MAP_WRITE, 0, 0, bytes);
  if (!data) fail_with(GetLastError(), "MapViewOfFile");
  return static_cast<char*>(data);
}

}  // namespace

int64_t process_id() { return GetCurrentProcessId(); }
size_t page_size() { return 4096; }

size_t cache_size() {
  DWORD bytes = 0;
  GetLogicalProcessorInformation(nullptr, &bytes);
  std::vector<SYSTEM_LOGICAL_PROCESSOR_INFORMATION> parts(
      bytes / sizeof(SYSTEM_LOGICAL_PROCESSOR_INFORMATION));
  if (!GetLogicalProcessorInformation(parts.data(), &bytes)) return kTypicalCache;
  for (const auto& part : parts) {
    if (part.Relationship == RelationCache && part.Cache.Level == 3) return part.Cache.Size;
  }
  return kTypicalCache;
}

void on_fork(void (*)(), void (*)(), void (*)()) {}
bool start_thread(std::function<void()> body) { return try_detach(std::move(body)); }

char* map_private(size_t bytes) {
  void* data = VirtualAlloc(nullptr, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
  if (!data) throw std::bad_alloc();
  return static_cast<char*>(data);
}

void unmap(char* data, size_t) { VirtualFree(data, 0, MEM_RELEASE); }
void populate(char* data, size_t bytes) { touch(data, bytes); }
bool set_inherited(char*, size_t, bool) { return false; }

bool can_share_files() { return true; }

// All of it is committed at once, which takes no memory until a page is touched.
char* create_shared(size_t bytes, FileAddress& address, const char*, size_t) {
  FileAddress made{process_id(), 0, new_identity()};
  const std::string name = name_of(made);
  Handle mapping{CreateFileMappingA(INVALID_HANDLE_VALUE, nullptr, PAGE_READWRITE,
                                    static_cast<DWORD>(uint64_t{bytes} >> 32),
                                    static_cast<DWORD>(bytes), name.c_str())};
  if (const DWORD error = GetLastError(); !mapping.value || error == ERROR_ALREADY_EXISTS) {
    fail_with(error, "CreateFileMapping");
  }
  char* data = map_view(mapping.value, bytes);
  made.handle = reinterpret_cast<uintptr_t>(std::exchange(mapping.value, nullptr));
  address = made;
  return data;
}

void reserve_shared(const FileAddress&, size_t, size_t) {}

void discard_shared(char* data, size_t bytes) {
  VirtualAlloc(data, bytes, MEM_RESET, PAGE_READWRITE);
  VirtualUnlock(data, bytes);  // which takes pages that are not locked out of the working set
}

void close_shared(const FileAddress& address) {
  CloseHandle(reinterpret_cast<HANDLE>(static_cast<uintptr_t>(address.handle)));
}

void unmap_shared(char* data, size_t) { UnmapViewOfFile(data); }

char* open_shared(const FileAddress& address, size_t bytes) {
  const Handle mapping{open_mapping(address)};
  if (!mapping.value) fail_with(GetLastError(), "OpenFileMapping");
  return map_view(mapping.value, bytes);
}

void map_pages(char*, size_t) {}

char* map_again(const FileAddress& address, char*, size_t bytes) {
  return open_shared(address, bytes);
}

bool is_open(const FileAddress& address) { return Handle{open_mapping(address)}.value != nullptr; }

bool has_ended(int64_t pid) {
  const Handle process{OpenProcess(SYNCHRONIZE, FALSE, static_cast<DWORD>(pid))};
  if (!process.value) return GetLastError() == ERROR_INVALID_PARAMETER;
  return WaitForSingleObject(process.value, 0) == WAIT_OBJECT_0;
}

size_t descriptor_limit() { return size_t{1} << 24; }

}  // namespace fastcollate::platform

#endif
