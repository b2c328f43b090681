// Carries out an image's operations, from its source to its row in the batch.
#pragma once

#include "core/image/operation.h"

namespace fastcollate::image {

struct Recipe {
  std::vector<Operation> operations;
  Size size;  // of the result

  void add(std::string_view name, Size result, const Argument* arguments, size_t count) {
    operations.push_back(make_operation(name, {size, result, arguments, count}));
    size = result;
  }
};

struct Destination {
  char* data;
  int channels;
  size_t pixel_items;  // 1 for one plane after the other, or 3 or 4 for interleaved channels
  const char* table;   // for each channel, the 256 values that its bytes become
  size_t item;         // the size of those values: 1, 2, 4 or 8 bytes
  bool streaming;
  bool keeps_values = false;  // whether the table maps each byte to itself
};

void render(const Source& source, const Recipe& recipe, const Destination& destination);

}  // namespace fastcollate::image
