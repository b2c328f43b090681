// The inner loops of the rotations and other warps. warp.h has their code.
#pragma once

namespace fastcollate {

struct WarpKernels {};

}  // namespace fastcollate
