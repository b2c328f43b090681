// The few calls that torch makes to the driver. The library is named libcuda.so.1 to receive them.
#include <cuda.h>
#include <dlfcn.h>

#include "counters.h"

using namespace stand_in;

namespace {

CUresult not_implemented() { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult driver_call(const std::function<void()>& body) {
  const cudaError_t status = call_quietly([&] {
    body();
    return cudaSuccess;
  });
  return status == cudaSuccess ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

}  // namespace

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  if (device < 0 || device >= kDevices) return CUDA_ERROR_INVALID_DEVICE;
  return driver_call([&] {
    *flags = 0;
    *active = counters.contexts[device] != 0;
  });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return driver_call([&] {
    int64_t& made = counters.contexts[current_device()];
    *context = made ? reinterpret_cast<CUcontext>(&made) : nullptr;
  });
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error == CUDA_ERROR_NOT_INITIALIZED ? "initialization error" : "stand-in driver error";
  return CUDA_SUCCESS;
}

// Torch looks up its whole table of driver functions at once, and insists on finding each.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  void* found = dlsym(RTLD_DEFAULT, name);
  *function = found ? found : reinterpret_cast<void*>(&not_implemented);
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}
