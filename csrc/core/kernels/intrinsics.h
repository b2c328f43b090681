// The intrinsics that a source file may use, under the same names for every compiler.
#pragma once

// MSVC has no macro for either of these: x64 implies the first, and /arch:AVX2 the second.
#if defined(__SSE2__) || defined(_M_X64)
#define FASTCOLLATE_SSE2
#include <immintrin.h>
#endif
#if defined(__F16C__) || (defined(_MSC_VER) && defined(__AVX2__))
#define FASTCOLLATE_F16C
#endif

#ifdef FASTCOLLATE_NEON
#include <arm_neon.h>
#endif

namespace fastcollate {

// Asks for a line to be read into the second-level cache. Any address is allowed.
static inline void prefetch_line([[maybe_unused]] const char* address) {
#if defined(__GNUC__) || defined(__clang__)
  __builtin_prefetch(address, 0, 2);
#elif defined(FASTCOLLATE_SSE2)
  _mm_prefetch(address, _MM_HINT_T1);
#endif
}

}  // namespace fastcollate
