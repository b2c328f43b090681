#include "capture.h"

#include <utility>

#include "streams.h"

struct CUgraphExec_st : CUgraph_st {};

namespace stand_in {
namespace {

thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;
unsigned long long captures_begun = 0;

// The rules documented under cudaThreadExchangeStreamCaptureMode.
bool forbids_this_thread(const Capture& capture) {
  if (thread_mode == cudaStreamCaptureModeRelaxed) return false;
  if (capture.thread == std::this_thread::get_id()) {
    return capture.mode != cudaStreamCaptureModeRelaxed;
  }
  return thread_mode == cudaStreamCaptureModeGlobal && capture.mode == cudaStreamCaptureModeGlobal;
}

cudaStreamCaptureStatus status_of(const Stream& stream) {
  if (!stream.capture) return cudaStreamCaptureStatusNone;
  return stream.capture->invalidated ? cudaStreamCaptureStatusInvalidated
                                     : cudaStreamCaptureStatusActive;
}

}  // namespace

cudaError_t check_unsafe_call() {
  cudaError_t status = cudaSuccess;
  for (Stream& stream : all_streams()) {
    if (stream.capture && forbids_this_thread(*stream.capture)) {
      status = stream.capture->invalidate(cudaErrorStreamCaptureUnsupported);
    }
  }
  return status;
}

}  // namespace stand_in

using namespace stand_in;

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return call([&] {
    std::swap(*mode, thread_mode);
    return cudaSuccess;
  });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  return call_in_context([&] {
    if (!handle || handle == cudaStreamLegacy) return cudaErrorStreamCaptureUnsupported;
    auto& capture = stream_of(handle).capture;
    if (capture) return cudaErrorIllegalState;
    capture = std::make_shared<Capture>();
    capture->id = ++captures_begun;
    capture->mode = mode;
    capture->origin = handle;
    return cudaSuccess;
  });
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  return call_in_context([&] {
    *graph = nullptr;
    const auto capture = stream_of(handle).capture;
    if (!capture) return cudaErrorIllegalState;
    if (capture->origin != handle) return capture->invalidate(cudaErrorStreamCaptureUnmatched);
    if (capture->mode != cudaStreamCaptureModeRelaxed &&
        capture->thread != std::this_thread::get_id()) {
      return capture->invalidate(cudaErrorStreamCaptureWrongThread);
    }
    capture->ended = true;
    for (Stream& stream : all_streams()) {
      if (stream.capture == capture) stream.capture.reset();
    }
    if (capture->invalidated) return cudaErrorStreamCaptureInvalidated;
    *graph = new CUgraph_st{std::move(capture->operations)};
    return cudaSuccess;
  });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(handle, status);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** dependencies,
                                     const cudaGraphEdgeData** edges, size_t* dependency_count) {
  return call_in_context([&] {
    const Stream& stream = stream_of(handle);
    *status = status_of(stream);
    if (id) *id = stream.capture ? stream.capture->id : 0;
    if (graph) *graph = stream.capture.get();
    if (dependencies) *dependencies = nullptr;
    if (edges) *edges = nullptr;
    if (dependency_count) *dependency_count = 0;
    return cudaSuccess;
  });
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  return call([&] {
    if (nodes) return cudaErrorNotSupported;
    *count = graph->operations.size();
    return cudaSuccess;
  });
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long) {
  return call_in_context([&] {
    *executable = new CUgraphExec_st{*graph};
    return cudaSuccess;
  });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t handle) {
  return call_in_context([&] {
    for (const Operation& operation : executable->operations) {
      if (const cudaError_t error = submit(handle, operation)) return error;
    }
    return cudaSuccess;
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return call([&] {
    delete graph;
    return cudaSuccess;
  });
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return call([&] {
    delete executable;
    return cudaSuccess;
  });
}
