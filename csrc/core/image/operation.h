// The operations of a recipe, which are found by name.
//
// An operation asks its input for only the rectangle that it needs. So a crop, wherever it comes,
// also limits what is decoded and resized. One that needs a histogram asks for the whole input.
//
// Each file in ops/ holds one family of operations, and ends with the table of their names.
#pragma once

#include <array>
#include <functional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "core/image/view.h"

namespace fastcollate::image {

// Beyond this, torch's sizes are no longer exact as floats.
inline constexpr int64_t kLongestSide = 1 << 24;

// Gives the pixels of a rectangle that lies within the image. It may throw.
using Source = std::function<View(const Rect&)>;

// Gives a rectangle of an operation's result. It draws nothing, and any thread may call it.
using Operation = std::function<View(const Source& input, const Rect& wanted)>;

using Argument = std::variant<int64_t, double, std::string_view>;

// What an operation is made from. The operation must copy whatever it keeps.
struct Parameters {
  Size input, result;
  const Argument* arguments;
  size_t count;

  // Throws if the argument is missing or has another type.
  template <class T>
  T at(size_t index) const {
    if (index >= count) throw std::invalid_argument("an image operation lacks an argument");
    return std::get<T>(arguments[index]);
  }
};

// Throws std::invalid_argument if the parameters would reach outside the input.
Operation make_operation(std::string_view name, const Parameters& parameters);

// For the files in ops/.

using Family = std::vector<std::pair<std::string_view, Operation (*)(const Parameters&)>>;

const Family& colour_operations();
const Family& filter_operations();
const Family& geometry_operations();
const Family& resize_operations();
const Family& table_operations();
const Family& warp_operations();

inline void expect(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

template <class T>
T named(std::string_view name, std::initializer_list<std::pair<std::string_view, T>> choices) {
  for (const auto& choice : choices) {
    if (choice.first == name) return choice.second;
  }
  throw std::invalid_argument("unknown name: " + std::string(name));
}

// Returns the image as packed pixels with no pending tables, which may be the view's own pixels.
View packed(const View& view);
View packed(View&& view);

// As `packed`, but the result may be written to. It is a copy unless only `view` holds its pixels.
View editable(View&& view);

// Calls visit(first pixel, count) for each row of a packed view, or once if the rows have no gaps.
template <class Visit>
void for_each_run(const View& view, Visit visit) {
  const auto [height, width] = view.size;
  const int64_t at_once = view.row_stride == width * view.pixel_bytes() ? height : 1;
  for (int64_t row = 0; row < height; row += at_once) {
    visit(view.writable(row), static_cast<size_t>(at_once * width));
  }
}

// Reads the only argument of an operation that is one of Pillow's blends.
float blend_factor(const Parameters& given);

inline void expect_same_size(const Parameters& given) {
  expect(given.input == given.result, "this image operation keeps the size");
}

using Positions = std::vector<int64_t>;
inline constexpr int64_t kFill = -1;  // in place of a position
using Colour = std::array<uint8_t, 4>;

// Returns the image whose pixel (i, j) is the input's (rows[i], cols[j]).
View pick(const Source& input, const Positions& rows, const Positions& cols, Colour fill = {});

}  // namespace fastcollate::image
