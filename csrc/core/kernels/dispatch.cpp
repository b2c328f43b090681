#include "core/kernels/dispatch.h"

#include <atomic>
#include <stdexcept>
#include <string>
#include <utility>

#include "core/kernels/cpu_x86.h"

namespace fastcollate {

extern const Kernels kPortableKernels, kAvx2Kernels, kAvx512Kernels, kAvx512PrefetchKernels,
    kNeonKernels;

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> supported;
#ifdef FASTCOLLATE_X86_KERNELS
  const X86Cpu cpu = detect_x86_cpu();
  if (cpu.avx512) {
    supported = {&kAvx512Kernels, &kAvx512PrefetchKernels};
    // A core of these servers writes faster through the cache, prefetching, than past it.
    if (cpu.skylake_server) std::swap(supported[0], supported[1]);
  }
  if (cpu.avx2) supported.push_back(&kAvx2Kernels);
#endif
#ifdef FASTCOLLATE_NEON_KERNELS
  supported.push_back(&kNeonKernels);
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
