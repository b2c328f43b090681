// Operations that move pixels and compute none.
#include <algorithm>

#include "core/image/operation.h"

namespace fastcollate::image {
namespace {

enum class Border : uint8_t { kConstant, kEdge, kReflect, kSymmetric };

// The original position of each wanted one, along an axis that has `before` added at its start.
Positions padded(Border border, int64_t before, int64_t length, Span wanted) {
  Positions positions(static_cast<size_t>(wanted.length));
  const int64_t repeats_edge = border == Border::kSymmetric;
  int64_t next = wanted.start - before;
  for (int64_t& at : positions) {
    at = next++;
    if (at >= 0 && at < length) continue;
    if (border == Border::kConstant) {
      at = kFill;
    } else if (border == Border::kEdge) {
      at = at < 0 ? 0 : length - 1;
    } else {
      at = at < 0 ? -at - repeats_edge : 2 * (length - 1) - at + repeats_edge;
    }
  }
  return positions;
}

// Arguments: top, left.
Operation crop(const Parameters& given) {
  const auto top = given.at<int64_t>(0), left = given.at<int64_t>(1);
  expect(top >= 0 && left >= 0 && top <= given.input.height - given.result.height &&
             left <= given.input.width - given.result.width,
         "a crop lies outside the image");
  return [top, left](const Source& input, Rect rect) {
    rect.rows.start += top;
    rect.cols.start += left;
    return input(rect);
  };
}

Operation flip_across(const Parameters& given) {
  expect(given.input == given.result, "a flip keeps the size");
  return [width = given.input.width](const Source& input, Rect rect) {
    rect.cols.start = width - rect.cols.stop();
    View view = input(rect);
    view.data = view.at(0, rect.cols.length - 1);
    view.pixel_stride = -view.pixel_stride;
    view.packed = false;
    return view;
  };
}

Operation flip_down(const Parameters& given) {
  expect(given.input == given.result, "a flip keeps the size");
  return [height = given.input.height](const Source& input, Rect rect) {
    rect.rows.start = height - rect.rows.stop();
    View view = input(rect);
    view.data = view.at(rect.rows.length - 1, 0);
    view.row_stride = -view.row_stride;
    return view;
  };
}

// Arguments: top, left, the border's name, and the fill's red, green and blue.
Operation pad(const Parameters& given) {
  const Size size = given.input;
  const auto top = given.at<int64_t>(0), left = given.at<int64_t>(1);
  const auto border =
      named<Border>(given.at<std::string_view>(2), {{"constant", Border::kConstant},
                                                    {"edge", Border::kEdge},
                                                    {"reflect", Border::kReflect},
                                                    {"symmetric", Border::kSymmetric}});
  expect(top >= 0 && left >= 0, "padding cannot be negative");
  const int64_t bottom = given.result.height - size.height - top;
  const int64_t right = given.result.width - size.width - left;
  expect(border == Border::kConstant || border == Border::kEdge ||
             (std::max(top, bottom) < size.height && std::max(left, right) < size.width),
         "a mirrored border must be narrower than the image");
  Colour fill{};
  for (size_t i = 0; i < 3; ++i) fill[i] = static_cast<uint8_t>(given.at<int64_t>(3 + i));
  return [=](const Source& input, const Rect& rect) {
    return pick(input, padded(border, top, size.height, rect.rows),
                padded(border, left, size.width, rect.cols), fill);
  };
}

}  // namespace

const Family& geometry_operations() {
  static const Family& family = *new Family{
      {"crop", crop}, {"flip_across", flip_across}, {"flip_down", flip_down}, {"pad", pad}};
  return family;
}

}  // namespace fastcollate::image
