// Carries out an image's operations, from its source to its row in the batch.
//
// Each operation asks the one before it for only the rectangle that it needs. So a crop, wherever
// it comes, also limits what is decoded and resized.
#pragma once

#include <functional>

#include "core/image/geometry.h"

namespace fastcollate::image {

// The pixels of a rectangle that lies within the image. It may throw.
using Source = std::function<View(const Rect&)>;

struct Destination {
  char* data;
  bool channels_last;  // or else one plane after the other. There are no gaps
  const char* table;   // for each channel, the 256 values that its bytes become
  size_t item;         // the size of those values: 1, 2, 4 or 8 bytes
  bool streaming;
};

void render(const Source& source, const Geometry& geometry, const Destination& destination);

}  // namespace fastcollate::image
