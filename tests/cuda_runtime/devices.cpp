// What the devices say of themselves: enough for torch to start, and to work out a launch's shape.
#include <algorithm>
#include <cstring>
#include <iterator>

#include "call.h"

using namespace stand_in;

namespace {

constexpr size_t kDeviceBytes = size_t{8} << 30;

template <typename T>
cudaError_t answer(T* result, T value) {
  return call([&] {
    *result = value;
    return cudaSuccess;
  });
}

}  // namespace

cudaError_t cudaGetDeviceCount(int* count) { return answer(count, kDevices); }

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return answer(can, 0); }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) { return answer(value, 1); }

// Unlike the rest, this leaves the runtime unused, so that a later fork is harmless.
cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  cudaDeviceProp device{};
  std::strcpy(device.name, "stand-in");
  device.major = 9;
  device.totalGlobalMem = kDeviceBytes;
  device.multiProcessorCount = 16;
  device.warpSize = 32;
  device.maxThreadsPerBlock = 1024;
  device.maxThreadsPerMultiProcessor = 2048;
  device.sharedMemPerBlock = 48 << 10;
  std::fill(std::begin(device.maxThreadsDim), std::end(device.maxThreadsDim), 1024);
  std::fill(std::begin(device.maxGridSize), std::end(device.maxGridSize), 65535);
  return answer(properties, device);
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return call_in_context([&] {
    *free = *total = kDeviceBytes;
    return cudaSuccess;
  });
}
