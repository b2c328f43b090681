// Graph capture, and the calls that break it.
#pragma once

#include <thread>
#include <vector>

#include "call.h"
#include "queue.h"

// A graph is its operations in the order of their capture, which respects every dependency.
struct CUgraph_st {
  std::vector<stand_in::Operation> operations;
};

namespace stand_in {

struct Capture : CUgraph_st {
  unsigned long long id = 0;
  cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
  std::thread::id thread = std::this_thread::get_id();
  cudaStream_t origin = nullptr;
  bool invalidated = false;
  bool ended = false;

  cudaError_t invalidate(cudaError_t cause) {
    invalidated = true;
    return cause;
  }
};

// For the calls that CUDA names "potentially unsafe": those that allocate, lock pages, or ask after
// queued work. Fails if a capture forbids them to this thread, and invalidates that capture.
cudaError_t check_unsafe_call();

}  // namespace stand_in
