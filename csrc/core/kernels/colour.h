// Gathers the code of colour_kernels.h. As in pack.h, everything has internal linkage.
#pragma once

#include "core/kernels/blends.h"
#include "core/kernels/blur.h"
#include "core/kernels/hue.h"
#include "core/kernels/tables.h"

namespace fastcollate {
namespace {

constexpr ColourKernels kColourKernels{map_bytes, widen_ranges, sum_grey, to_grey,
                                       saturate,  shift_hue,    sharpen,  to_line,
                                       from_line, blur_across,  blur_down};

}  // namespace
}  // namespace fastcollate
