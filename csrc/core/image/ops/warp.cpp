// Operations that read each pixel from a position which a matrix gives.
#include "core/image/operation.h"

namespace fastcollate::image {

const Family& warp_operations() {
  static const Family& family = *new Family{};
  return family;
}

}  // namespace fastcollate::image
