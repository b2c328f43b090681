// A second mapping of a slab, to be registered with a device's driver.
//
// A registration belongs to an address range. With a range of its own, it cannot outlive its
// mapping, and no tensor that a user holds ever looks pinned. An alias keeps the slab's memory, but
// does not keep the slab from being reused.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/memory/slab.h"

namespace fastcollate {

class Alias {
 public:
  // The file must have one slab, and stay mapped during the call. Throws std::system_error.
  explicit Alias(const SlabFileView& slab);
  Alias(const Alias&) = delete;
  ~Alias();

  char* data() const { return slab_.data; }
  size_t capacity() const { return slab_.capacity; }

  // Whether the slab will carry no further batch.
  bool finished() const;

 private:
  const SlabFileView slab_;
  const int64_t pid_ = platform::process_id();  // a forked child does not get the mapping
};

}  // namespace fastcollate
