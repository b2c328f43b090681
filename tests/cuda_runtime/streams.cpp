#include "streams.h"

#include <utility>

namespace stand_in {

std::deque<Stream>& all_streams() {
  auto& streams = immortal<std::deque<Stream>>();
  while (streams.size() < kDevices) {  // the default streams come first
    const int device = static_cast<int>(streams.size());
    streams.emplace_back().device = device;
  }
  return streams;
}

Stream& stream_of(cudaStream_t handle) {
  if (handle == cudaStreamPerThread) fail("per-thread default streams are not implemented");
  return handle && handle != cudaStreamLegacy ? *handle : all_streams()[current_device()];
}

cudaError_t submit(cudaStream_t handle, Operation operation) {
  Stream& stream = stream_of(handle);
  if (!stream.capture) {
    stream.queue.push(std::move(operation));
  } else if (stream.capture->invalidated) {
    return cudaErrorStreamCaptureInvalidated;
  } else {
    stream.capture->operations.push_back(std::move(operation));
  }
  return cudaSuccess;
}

void drain_device(int device) {
  for (Stream& stream : all_streams()) {
    if (stream.device == device) stream.queue.end().run_to();
  }
}

}  // namespace stand_in

using namespace stand_in;

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return call_in_context([&] {
    *least = 0;
    *greatest = -5;
    return cudaSuccess;
  });
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* handle, unsigned flags, int) {
  return call_in_context([&] {
    if (flags != cudaStreamNonBlocking) fail("blocking streams are not implemented");
    *handle = &all_streams().emplace_back();
    (*handle)->device = current_device();
    return cudaSuccess;
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  return call_in_context([&] {
    Stream& stream = stream_of(handle);
    if (stream.capture) return stream.capture->invalidate(cudaErrorStreamCaptureUnsupported);
    if (const cudaError_t error = check_unsafe_call()) return error;
    stream.queue.end().run_to();
    return cudaSuccess;
  });
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
  return call_in_context([&] {
    Stream& stream = stream_of(handle);
    if (stream.capture) return stream.capture->invalidate(cudaErrorStreamCaptureUnsupported);
    if (const cudaError_t error = check_unsafe_call()) return error;
    return stream.queue.end().passed() ? cudaSuccess : cudaErrorNotReady;
  });
}

// This would wait for the capturing stream too, so no capture mode permits it.
cudaError_t cudaDeviceSynchronize() {
  return call_in_context([&] {
    for (Stream& stream : all_streams()) {
      if (stream.capture && stream.device == current_device()) {
        return stream.capture->invalidate(cudaErrorStreamCaptureUnsupported);
      }
    }
    drain_device(current_device());
    return cudaSuccess;
  });
}
