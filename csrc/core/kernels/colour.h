// The code of colour_kernels.h. As in pack.h, everything has internal linkage.
#pragma once

#include "core/kernels/colour_kernels.h"

namespace fastcollate {
namespace {

constexpr ColourKernels kColourKernels{};

}  // namespace
}  // namespace fastcollate
