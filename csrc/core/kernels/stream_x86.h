// The streaming copy for x86, around one instruction set's way to move a cache line.
#pragma once

#include <cstring>

#include "core/kernels/intrinsics.h"
#include "core/kernels/kernels.h"

namespace fastcollate {
namespace {

// The address may lie past the end of its array.
void prefetch(const char* base, size_t offset) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(base) + offset;
  prefetch_line(reinterpret_cast<const char*>(address));
}

template <void (*MoveLine)(char*, const char*), bool ThroughCache = false>
void stream(char* dst, const char* src, size_t bytes) {
  // Only whole lines are streamed: a partial one would be flushed to memory in pieces.
  size_t at = (0 - reinterpret_cast<uintptr_t>(dst)) % kCacheLine;
  if (at > bytes) at = bytes;
  if (at) std::memcpy(dst, src, at);

  // The hardware prefetcher follows one stream a page, so reading several pages in lockstep keeps
  // more loads in flight. On Zen 3, streaming in shorter bursts is up to four times slower when the
  // source and the destination have nearly the same offset in their pages, as they often do.
  constexpr size_t kPage = 4096, kPages = 4, kAhead = 8 * kCacheLine;
  constexpr size_t kBurst = (ThroughCache ? 2 : 8) * kCacheLine;
  const auto move = [&](size_t offset, size_t ahead) {
    prefetch(src, offset + ahead);
    if constexpr (ThroughCache) prefetch(dst, offset + ahead);
    MoveLine(dst + offset, src + offset);
  };
  const auto move_until = [&](size_t end) {
    for (; at + kCacheLine <= end; at += kCacheLine) move(at, (ThroughCache ? 4 : 1) * kAhead);
  };
  // The lockstep starts where a page of the source does: the prefetcher starts anew at each.
  const size_t first_page = at + (0 - reinterpret_cast<uintptr_t>(src + at)) % kPage;
  if (first_page + kPages * kPage <= bytes) move_until(first_page + kCacheLine - 1);
  for (; at + kPages * kPage <= bytes; at += kPages * kPage) {
    for (size_t offset = 0; offset < kPage; offset += kBurst) {
      const size_t ahead = offset + kAhead < kPage ? kAhead : kAhead + (kPages - 1) * kPage;
      for (size_t page = 0; page < kPages; ++page) {
        for (size_t line = 0; line < kBurst; line += kCacheLine) {
          move(at + page * kPage + offset + line, ahead);
        }
      }
    }
  }
  move_until(bytes);
  if (at < bytes) std::memcpy(dst + at, src + at, bytes - at);
}

void fence() { _mm_sfence(); }

}  // namespace
}  // namespace fastcollate
