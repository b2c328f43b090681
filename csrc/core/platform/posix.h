// What linux.cpp and macos.cpp take from posix.cpp.
#pragma once

#include <unistd.h>

#include "core/platform/common.h"

namespace fastcollate::platform {

struct Descriptor {
  explicit Descriptor(int fd) : fd(fd) {}
  Descriptor(const Descriptor&) = delete;
  ~Descriptor() {
    if (fd >= 0) close(fd);
  }

  int fd;
};

// Throws std::bad_alloc.
char* map_file(int fd, size_t bytes);

// Whether a file can be made, and opened by its address.
bool sharing_works();

}  // namespace fastcollate::platform
