// Copies and fills. Whether a copy is really asynchronous depends on the host memory at its end.
#include <utility>

#include "counters.h"
#include "memory.h"
#include "streams.h"

using namespace stand_in;

namespace {

bool runs_past(const Range& range, const char* start, size_t size) {
  return range.kind != Kind::kPageable && start + size > range.start + range.size;
}

void count_upload(Kind source) {
  if (source == Kind::kPageable) ++counters.copies_from_pageable;
  if (source == Kind::kPinned) ++counters.copies_from_pinned;
  if (source == Kind::kRegistered) ++counters.copies_from_registered;
}

}  // namespace

cudaError_t cudaMemcpyAsync(void* destination, const void* source, size_t size, cudaMemcpyKind,
                            cudaStream_t handle) {
  return call_in_context([&] {
    if (size == 0) return cudaSuccess;
    Operation copy;
    copy.destination = static_cast<char*>(destination);
    copy.source = static_cast<const char*>(source);
    copy.size = size;
    const Range from = range_at(source), to = range_at(destination);
    if (runs_past(from, copy.source, size) || runs_past(to, copy.destination, size)) {
      return cudaErrorInvalidValue;
    }
    if (to.kind == Kind::kDevice) count_upload(from.kind);

    // The device cannot reach pageable memory: the call is done with it before it returns.
    if (from.kind == Kind::kPageable) {
      copy.staging = std::make_shared<std::vector<char>>(copy.source, copy.source + size);
      copy.source = copy.staging->data();
    }
    const cudaError_t status = submit(handle, std::move(copy));
    Stream& stream = stream_of(handle);
    if (to.kind == Kind::kPageable && !stream.capture) stream.queue.end().run_to();
    return status;
  });
}

cudaError_t cudaMemcpy(void* destination, const void* source, size_t size, cudaMemcpyKind kind) {
  if (const cudaError_t error = cudaMemcpyAsync(destination, source, size, kind, nullptr)) {
    return error;
  }
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemcpyPeerAsync(void* destination, int, const void* source, int, size_t size,
                                cudaStream_t handle) {
  return cudaMemcpyAsync(destination, source, size, cudaMemcpyDeviceToDevice, handle);
}

cudaError_t cudaMemsetAsync(void* destination, int value, size_t size, cudaStream_t handle) {
  return call_in_context([&] {
    Operation fill;
    fill.destination = static_cast<char*>(destination);
    fill.size = size;
    fill.fill = value;
    return submit(handle, std::move(fill));
  });
}
