#include "core/kernels/build.h"

namespace fastcollate {
namespace {

void copy(char* dst, const char* src, size_t bytes) { std::memcpy(dst, src, bytes); }
void fence() {}

}  // namespace

extern const Kernels kPortableKernels = build_kernels("portable", copy, fence);

}  // namespace fastcollate
