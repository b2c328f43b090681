#include "core/kernels/convert.h"
#include "core/kernels/pack.h"
#include "core/kernels/pixels.h"
#include "core/kernels/stream_x86.h"

namespace fastcollate {
namespace {

void stream_line(char* dst, const char* src) {
  _mm512_stream_si512(reinterpret_cast<__m512i*>(dst), _mm512_loadu_si512(src));
}

void store_line(char* dst, const char* src) { _mm512_store_si512(dst, _mm512_loadu_si512(src)); }

}  // namespace

extern const Kernels kAvx512Kernels{
    "avx512", stream<stream_line>, fence,       pack,   swap, convert,
    weigh,    transpose,           pack_pixels, look_up};
extern const Kernels kAvx512PrefetchKernels{"avx512-prefetch",
                                            stream<store_line, true>,
                                            fence,
                                            pack,
                                            swap,
                                            convert,
                                            weigh,
                                            transpose,
                                            pack_pixels,
                                            look_up};

}  // namespace fastcollate
