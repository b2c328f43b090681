// The ranges that the runtime knows: device memory, and the two kinds of page-locked host memory.
#pragma once

#include <cstddef>

namespace stand_in {

enum class Kind { kPageable, kPinned, kRegistered, kDevice };

struct Range {
  Kind kind = Kind::kPageable;
  char* start = nullptr;
  size_t size = 0;
  int device = 0;
};

// The range that holds this address, or an empty pageable one.
Range range_at(const void* address);

}  // namespace stand_in
