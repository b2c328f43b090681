// Streams. None is ordered with another unless an event says so, as is true of those in torch's
// pool.
#pragma once

#include <deque>
#include <memory>

#include "call.h"
#include "capture.h"
#include "queue.h"

struct CUstream_st {
  int device = 0;
  stand_in::Queue queue;
  std::shared_ptr<stand_in::Capture> capture;  // set while its work goes into a graph
};

namespace stand_in {

using Stream = CUstream_st;

// A null handle means the default stream of this thread's device.
Stream& stream_of(cudaStream_t handle);

std::deque<Stream>& all_streams();

// Queues the operation, or adds it to the graph that the stream is capturing.
cudaError_t submit(cudaStream_t handle, Operation operation);

// Runs all the work queued on a device.
void drain_device(int device);

}  // namespace stand_in
