// Events: the only way in which one stream is ordered after another.
#include <chrono>

#include "streams.h"

using namespace stand_in;

struct CUevent_st {
  int device = current_device();
  Position position;
  std::shared_ptr<Capture> capture;  // the one in which it was last recorded, if any
  std::chrono::steady_clock::time_point recorded_at;
  int polls = 0;
};

namespace {

// Work is put off for as long as possible, but a loop that only polls must end some time.
constexpr int kMostPolls = 1000;

cudaError_t check_host_may_ask(const CUevent_st& event) {
  return event.capture ? event.capture->invalidate(cudaErrorCapturedEvent) : check_unsafe_call();
}

}  // namespace

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return call_in_context([&] {
    *event = new CUevent_st;
    return cudaSuccess;
  });
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return call([&] {
    delete event;
    return cudaSuccess;
  });
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t handle, unsigned) {
  return call_in_context([&] {
    Stream& stream = stream_of(handle);
    if (stream.device != event->device) return cudaErrorInvalidResourceHandle;
    event->position = stream.queue.end();
    event->capture = stream.capture;
    event->recorded_at = std::chrono::steady_clock::now();
    event->polls = 0;
    return cudaSuccess;
  });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  return cudaEventRecordWithFlags(event, handle, 0);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return call([&] {
    if (const cudaError_t error = check_host_may_ask(*event)) return error;
    if (++event->polls == kMostPolls) event->position.run_to();
    return event->position.passed() ? cudaSuccess : cudaErrorNotReady;
  });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return call([&] {
    if (const cudaError_t error = check_host_may_ask(*event)) return error;
    event->position.run_to();
    return cudaSuccess;
  });
}

// The time between the two calls that recorded them, which says nothing of the work.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return call([&] {
    if (!start->position.passed() || !end->position.passed()) return cudaErrorNotReady;
    const std::chrono::duration<float, std::milli> elapsed = end->recorded_at - start->recorded_at;
    *milliseconds = elapsed.count();
    return cudaSuccess;
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
  return call_in_context([&] {
    Stream& stream = stream_of(handle);
    if (event->capture) {  // which draws the waiting stream into that capture
      if (event->capture->ended) return cudaErrorInvalidValue;
      if (stream.capture && stream.capture != event->capture) {
        return stream.capture->invalidate(cudaErrorStreamCaptureMerge);
      }
      stream.capture = event->capture;
    } else if (event->position.queue) {
      if (stream.capture) return stream.capture->invalidate(cudaErrorStreamCaptureIsolation);
      Operation wait;
      wait.after = event->position;
      stream.queue.push(wait);
    }
    return cudaSuccess;
  });
}
