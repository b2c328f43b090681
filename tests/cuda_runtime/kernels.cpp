// A kernel takes a place in its stream's queue, and computes nothing.
#include "streams.h"

using namespace stand_in;

namespace {

// What `<<<...>>>` pushes, for the stub that nvcc wrote to pop.
struct LaunchShape {
  dim3 grid, block;
  size_t shared_bytes = 0;
  cudaStream_t stream = nullptr;
};

thread_local LaunchShape next_launch;

cudaError_t launch(cudaStream_t handle) {
  return call_in_context([&] { return submit(handle, {}); });
}

}  // namespace

cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t handle) {
  return launch(handle);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void*, void**) {
  return launch(config->stream);
}

extern "C" {

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes,
                                     cudaStream_t handle) {
  next_launch = {grid, block, shared_bytes, handle};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes,
                                       cudaStream_t* handle) {
  *grid = next_launch.grid;
  *block = next_launch.block;
  *shared_bytes = next_launch.shared_bytes;
  *handle = next_launch.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t handle) {
  return launch(handle);
}

}  // extern "C"
