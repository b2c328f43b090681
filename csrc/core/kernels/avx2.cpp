#include "core/kernels/build.h"
#include "core/kernels/stream_x86.h"

namespace fastcollate {
namespace {

void stream_line(char* dst, const char* src) {
  const __m256i low = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(src));
  const __m256i high = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(src + 32));
  _mm256_stream_si256(reinterpret_cast<__m256i*>(dst), low);
  _mm256_stream_si256(reinterpret_cast<__m256i*>(dst + 32), high);
}

}  // namespace

extern const Kernels kAvx2Kernels = build_kernels("avx2", stream<stream_line>, fence);

}  // namespace fastcollate
