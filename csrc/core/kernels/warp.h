// The code of warp_kernels.h. As in pack.h, everything has internal linkage.
#pragma once

#include "core/kernels/warp_kernels.h"

namespace fastcollate {
namespace {

constexpr WarpKernels kWarpKernels{};

}  // namespace
}  // namespace fastcollate
