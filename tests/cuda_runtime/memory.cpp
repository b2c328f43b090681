#include "memory.h"

#include <sys/mman.h>

#include <cstring>
#include <iterator>
#include <map>

#include "counters.h"
#include "streams.h"

namespace stand_in {
namespace {

// Fills new device memory, so that a read which comes before its copy is seen to be wrong.
constexpr int kPoison = 0xA5;

// By start. No two overlap.
auto& ranges() { return immortal<std::map<const char*, Range>>(); }

bool overlaps_known_range(const char* start, size_t size) {
  const auto after = ranges().lower_bound(start + size);
  if (after == ranges().begin()) return false;
  const Range& before = std::prev(after)->second;
  return start < before.start + before.size;
}

void remember(Kind kind, void* address, size_t size) {
  char* start = static_cast<char*>(address);
  ranges()[start] = {kind, start, size, current_device()};
}

void forget(const Range& range, const char* reason_if_in_use) {
  for (const Stream& stream : all_streams()) {
    if (stream.queue.touches(range.start, range.size)) fail(reason_if_in_use);
  }
  ranges().erase(range.start);
}

cudaError_t allocate(Kind kind, void** address, size_t size) {
  if (const cudaError_t error = check_unsafe_call()) return error;
  *address = nullptr;
  if (size == 0) return cudaSuccess;
  void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return cudaErrorMemoryAllocation;
  remember(kind, *address = start, size);
  return cudaSuccess;
}

}  // namespace

Range range_at(const void* address) {
  const char* byte = static_cast<const char*>(address);
  return overlaps_known_range(byte, 1) ? std::prev(ranges().upper_bound(byte))->second : Range{};
}

}  // namespace stand_in

using namespace stand_in;

cudaError_t cudaMalloc(void** address, size_t size) {
  return call_in_context([&] {
    const cudaError_t status = allocate(Kind::kDevice, address, size);
    if (status == cudaSuccess && size) {
      std::memset(*address, kPoison, size);
      madvise(*address, size, MADV_DONTFORK);
    }
    return status;
  });
}

// It waits for the device, which torch's allocator relies on when it empties its cache.
cudaError_t cudaFree(void* address) {
  return call_in_context([&] {
    if (const cudaError_t error = check_unsafe_call()) return error;
    if (!address) return cudaSuccess;
    const Range range = range_at(address);
    if (range.kind != Kind::kDevice || range.start != address) return cudaErrorInvalidValue;
    drain_device(range.device);
    forget(range, "device memory was freed with another device's copy in flight");
    munmap(range.start, range.size);
    return cudaSuccess;
  });
}

cudaError_t cudaHostAlloc(void** address, size_t size, unsigned) {
  return call_in_context([&] {
    if (const cudaError_t error = allocate(Kind::kPinned, address, size)) return error;
    ++counters.pinned_allocations;
    counters.pinned_bytes += size;
    return cudaSuccess;
  });
}

cudaError_t cudaFreeHost(void* address) {
  return call_in_context([&] {
    if (const cudaError_t error = check_unsafe_call()) return error;
    if (!address) return cudaSuccess;
    const Range range = range_at(address);
    if (range.kind != Kind::kPinned || range.start != address) return cudaErrorInvalidValue;
    forget(range, "pinned memory was freed with a copy in flight");
    munmap(range.start, range.size);
    counters.pinned_bytes -= range.size;
    return cudaSuccess;
  });
}

cudaError_t cudaHostRegister(void* address, size_t size, unsigned) {
  return call_in_context([&] {
    ++counters.registrations;
    if (const cudaError_t error = check_unsafe_call()) return error;
    if (switches.refuse_registration) return cudaErrorNotSupported;
    if (!address || size == 0) return cudaErrorInvalidValue;
    if (overlaps_known_range(static_cast<char*>(address), size)) {
      return cudaErrorHostMemoryAlreadyRegistered;
    }
    remember(Kind::kRegistered, address, size);
    ++counters.registered_ranges;
    return cudaSuccess;
  });
}

cudaError_t cudaHostUnregister(void* address) {
  return call_in_context([&] {
    if (const cudaError_t error = check_unsafe_call()) return error;
    const Range range = range_at(address);
    if (range.kind != Kind::kRegistered || range.start != address) {
      return cudaErrorHostMemoryNotRegistered;
    }
    forget(range, "memory was unregistered with a copy in flight");
    --counters.registered_ranges;
    return cudaSuccess;
  });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  return call_in_context([&] {
    const Range range = range_at(address);
    *attributes = {};
    attributes->type = range.kind == Kind::kPageable ? cudaMemoryTypeUnregistered
                       : range.kind == Kind::kDevice ? cudaMemoryTypeDevice
                                                     : cudaMemoryTypeHost;
    attributes->device = range.device;
    return cudaSuccess;
  });
}
