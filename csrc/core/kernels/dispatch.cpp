#include "core/kernels/dispatch.h"

#include <atomic>
#include <stdexcept>
#include <string>
#include <utility>

namespace fastcollate {

extern const Kernels kPortableKernels, kAvx2Kernels, kAvx512Kernels, kAvx512PrefetchKernels;

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> supported;
#ifdef FASTCOLLATE_X86_KERNELS
  // These also check that the operating system saves the registers. Every AVX2 CPU has F16C.
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    supported = {&kAvx512Kernels, &kAvx512PrefetchKernels};
    // A core of these servers writes faster through the cache, prefetching, than past it.
    if (__builtin_cpu_is("skylake-avx512") || __builtin_cpu_is("cascadelake")) {
      std::swap(supported[0], supported[1]);
    }
  }
  if (__builtin_cpu_supports("avx2")) supported.push_back(&kAvx2Kernels);
#endif
  supported.push_back(&kPortableKernels);
  return supported;
}

namespace {
std::atomic<const Kernels*> active{supported_kernels().front()};
}

const Kernels& active_kernels() { return *active.load(std::memory_order_relaxed); }

void use_kernels(std::string_view name) {
  for (const Kernels* kernels : supported_kernels()) {
    if (name == kernels->name) return active.store(kernels, std::memory_order_relaxed);
  }
  throw std::invalid_argument("this CPU has no kernel named " + std::string(name));
}

}  // namespace fastcollate
