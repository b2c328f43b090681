// Every aarch64 CPU has NEON, so no compiler flag tells this build from the portable one.
#define FASTCOLLATE_NEON

#include "core/kernels/build.h"

namespace fastcollate {
namespace {

// STNP has no intrinsic.
void stream_pair(char* dst, const char* src) {
  const auto* from = reinterpret_cast<const uint8_t*>(src);
  __asm__("stnp %q1, %q2, %0"
          : "=Q"(*reinterpret_cast<char (*)[32]>(dst))
          : "w"(vld1q_u8(from)), "w"(vld1q_u8(from + 16)));
}

// In address order, which is what lets a core see that it need not read the lines that it fills.
void stream(char* dst, const char* src, size_t bytes) {
  size_t at = (0 - reinterpret_cast<uintptr_t>(dst)) % kCacheLine;
  if (at > bytes) at = bytes;
  if (at) std::memcpy(dst, src, at);
  for (; at + kCacheLine <= bytes; at += kCacheLine) {
    stream_pair(dst + at, src + at);
    stream_pair(dst + at + 32, src + at + 32);
  }
  if (at < bytes) std::memcpy(dst + at, src + at, bytes - at);
}

// Non-temporal stores obey the same barriers as any other store.
void fence() { __asm__ volatile("dmb ishst" ::: "memory"); }

}  // namespace

extern const Kernels kNeonKernels = build_kernels("neon", stream, fence);

}  // namespace fastcollate
