// Operations that mix the channels of each pixel, as Pillow's do.
#include <algorithm>

#include "core/image/operation.h"
#include "core/kernels/dispatch.h"

namespace fastcollate::image {
namespace {

// Argument: the factor.
Operation saturation(const Parameters& given) {
  return [factor = blend_factor(given)](const Source& input, const Rect& rect) {
    View view = input(rect);
    if (view.channels == 1) return view;
    view = editable(std::move(view));
    for_each_run(view, [&](uint8_t* pixels, size_t count) {
      active_kernels().colour.saturate(pixels, count, factor);
    });
    return view;
  };
}

// Argument: what is added to the byte of each hue, modulo 256.
Operation hue(const Parameters& given) {
  expect_same_size(given);
  const auto shift = given.at<int64_t>(0);
  expect(shift >= 0 && shift <= 255, "a hue's shift must be from 0 to 255");
  return [shift](const Source& input, const Rect& rect) {
    View view = editable(input(rect));
    expect(view.channels == 3, "a grey image has no hue");
    for_each_run(view, [&](uint8_t* pixels, size_t count) {
      active_kernels().colour.shift_hue(pixels, count, static_cast<uint8_t>(shift));
    });
    return view;
  };
}

Operation to_grey(const Parameters& given) {
  expect_same_size(given);
  return [](const Source& input, const Rect& rect) {
    View view = input(rect);
    if (view.channels == 1) return view;
    View grey = View::allocate(view.size, 1);
    uint8_t* next = grey.writable(0);
    for_each_run(packed(std::move(view)), [&](const uint8_t* pixels, size_t count) {
      active_kernels().colour.to_grey(next, pixels, count);
      next += count;
    });
    return grey;
  };
}

// All three channels are views of the one.
Operation to_colour(const Parameters& given) {
  expect_same_size(given);
  return [](const Source& input, const Rect& rect) {
    View view = input(rect);
    if (view.channels == 3) return view;
    view.channels = 3;
    view.channel_stride = 0;
    view.packed = false;
    if (view.pending) {
      auto tables = std::make_shared<ByteTables>();
      for (size_t first : {0, 256, 512})
        std::copy_n(view.pending->begin(), 256, tables->begin() + first);
      view.pending = std::move(tables);
    }
    return view;
  };
}

}  // namespace

const Family& colour_operations() {
  static const Family& family = *new Family{
      {"saturation", saturation}, {"hue", hue}, {"to_grey", to_grey}, {"to_colour", to_colour}};
  return family;
}

}  // namespace fastcollate::image
