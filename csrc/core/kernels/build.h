// Puts one build of the kernels together. Each instruction set's source file includes this.
#pragma once

#include "core/kernels/colour.h"
#include "core/kernels/convert.h"
#include "core/kernels/layout.h"
#include "core/kernels/pack.h"
#include "core/kernels/pixels.h"
#include "core/kernels/warp.h"

namespace fastcollate {
namespace {

constexpr Kernels build_kernels(const char* name, decltype(Kernels::stream) stream_bytes,
                                decltype(Kernels::fence) fence_stores) {
  return {name,      stream_bytes, fence_stores, pack,    swap,           convert,     weigh,
          transpose, pack_pixels,  split_pixels, look_up, kColourKernels, kWarpKernels};
}

}  // namespace
}  // namespace fastcollate
