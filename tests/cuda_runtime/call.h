// A stand-in for the CUDA runtime, preloaded under torch's CUDA build by the script `run`. Torch's
// allocators, streams, events and pin thread all run on it. Device memory is host memory, kernels
// compute nothing, and queued work runs as late as CUDA's ordering rules allow, so that a race
// which a GPU would lose now and then is lost every time.
//
// It shows what torch does with our calls. It cannot show what a driver accepts, or how fast.
//
// This header has what every entry point shares. One lock guards the state of all the files.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>

namespace stand_in {

constexpr int kDevices = 2;

// The body of an entry point. It fails in a child forked after the runtime's first use. A failure
// is kept for this thread's next cudaGetLastError.
cudaError_t call(const std::function<cudaError_t()>& body);

// As `call`, and first makes a context on this thread's device if that has none.
cudaError_t call_in_context(const std::function<cudaError_t()>& body);

// As `call`, but leaves the last error alone, as the driver's own functions do.
cudaError_t call_quietly(const std::function<cudaError_t()>& body);

int current_device();

// For a misuse that real CUDA would let pass, or punish only by chance.
[[noreturn]] void fail(const char* reason);

// Never destroyed: torch still calls the runtime from its own static destructors.
template <typename T>
T& immortal() {
  static T* value = new T;
  return *value;
}

}  // namespace stand_in
