#include "core/kernels/convert.h"
#include "core/kernels/pack.h"
#include "core/kernels/pixels.h"

namespace fastcollate {
namespace {

void copy(char* dst, const char* src, size_t bytes) { std::memcpy(dst, src, bytes); }
void fence() {}

}  // namespace

extern const Kernels kPortableKernels{"portable", copy,  fence,     pack,        swap,
                                      convert,    weigh, transpose, pack_pixels, look_up};

}  // namespace fastcollate
