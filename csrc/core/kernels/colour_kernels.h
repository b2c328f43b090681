// The inner loops of the colour operations and filters. colour.h has their code.
#pragma once

namespace fastcollate {

struct ColourKernels {};

}  // namespace fastcollate
