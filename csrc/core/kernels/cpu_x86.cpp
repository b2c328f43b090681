#include "core/kernels/cpu_x86.h"

#include <cstdint>

#ifdef _MSC_VER
#include <intrin.h>
#else
#include <cpuid.h>
#endif

namespace fastcollate {
namespace {

// CPUID leaf 1, in ECX.
constexpr uint32_t kFma = 1u << 12, kOsXsave = 1u << 27, kAvx = 1u << 28, kF16c = 1u << 29;
// CPUID leaf 7, in EBX.
constexpr uint32_t kBmi1 = 1u << 3, kAvx2 = 1u << 5, kBmi2 = 1u << 8;
constexpr uint32_t kAvx512F = 1u << 16, kAvx512Dq = 1u << 17, kAvx512Cd = 1u << 28,
                   kAvx512Bw = 1u << 30, kAvx512Vl = 1u << 31;
// XCR0: the registers that the operating system saves.
constexpr uint32_t kYmmState = 0x06, kZmmState = 0xe0;
// CPUID leaf 1, in EAX: family 6, model 0x55. No other vendor has AVX-512 in that family.
constexpr uint32_t kFamilyAndModel = 0x0fff0ff0, kSkylakeServer = 0x00050650;

struct Registers {
  uint32_t eax, ebx, ecx, edx;
};

Registers cpuid(int leaf) {
#ifdef _MSC_VER
  int words[4];
  __cpuidex(words, leaf, 0);
  return {static_cast<uint32_t>(words[0]), static_cast<uint32_t>(words[1]),
          static_cast<uint32_t>(words[2]), static_cast<uint32_t>(words[3])};
#else
  Registers result;
  __cpuid_count(leaf, 0, result.eax, result.ebx, result.ecx, result.edx);
  return result;
#endif
}

// Faults unless the CPU reports kOsXsave.
uint32_t xcr0() {
#if defined(__GNUC__) || defined(__clang__)
  uint32_t low;  // their intrinsic needs -mxsave
  __asm__ volatile("xgetbv" : "=a"(low) : "c"(0) : "edx");
  return low;
#else
  return static_cast<uint32_t>(_xgetbv(0));
#endif
}

bool has_all(uint32_t bits, uint32_t wanted) { return (bits & wanted) == wanted; }

}  // namespace

// MSVC's /arch:AVX2 also allows FMA and BMI instructions, and /arch:AVX512 allows AVX-512CD.
X86Cpu detect_x86_cpu() {
  X86Cpu cpu;
  const Registers basic = cpuid(1);
  if (cpuid(0).eax < 7 || !has_all(basic.ecx, kOsXsave | kAvx | kFma | kF16c)) return cpu;
  const uint32_t extended = cpuid(7).ebx, saved = xcr0();
  cpu.avx2 = has_all(saved, kYmmState) && has_all(extended, kAvx2 | kBmi1 | kBmi2);
  cpu.avx512 = cpu.avx2 && has_all(saved, kZmmState) &&
               has_all(extended, kAvx512F | kAvx512Dq | kAvx512Cd | kAvx512Bw | kAvx512Vl);
  cpu.skylake_server = (basic.eax & kFamilyAndModel) == kSkylakeServer;
  return cpu;
}

}  // namespace fastcollate
