#include "core/kernels/build.h"
#include "core/kernels/stream_x86.h"

namespace fastcollate {
namespace {

void stream_line(char* dst, const char* src) {
  _mm512_stream_si512(reinterpret_cast<__m512i*>(dst), _mm512_loadu_si512(src));
}

void store_line(char* dst, const char* src) { _mm512_store_si512(dst, _mm512_loadu_si512(src)); }

}  // namespace

extern const Kernels kAvx512Kernels = build_kernels("avx512", stream<stream_line>, fence);
extern const Kernels kAvx512PrefetchKernels =
    build_kernels("avx512-prefetch", stream<store_line, true>, fence);

}  // namespace fastcollate
