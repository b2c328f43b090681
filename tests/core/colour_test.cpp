// Colour operations and filters on exactly sized images with awkward arguments, for the sanitizers.
#include <doctest/doctest.h>

#include <limits>
#include <numeric>
#include <random>

#include "core/image/render.h"
#include "core/kernels/dispatch.h"

namespace fastcollate::image::colour_test {
namespace {

using Bytes = std::vector<uint8_t>;

void add(Recipe& recipe, std::string_view name, const std::vector<Argument>& arguments = {}) {
  recipe.add(name, recipe.size, arguments.data(), arguments.size());
}

struct Dice {
  std::mt19937 engine{1};

  int64_t below(int64_t count) { return static_cast<int64_t>(engine() % count); }

  template <class T>
  T one_of(std::initializer_list<T> choices) {
    return choices.begin()[below(static_cast<int64_t>(choices.size()))];
  }

  Span part_of(int64_t length) {
    const int64_t start = below(length);
    return {start, 1 + below(length - start)};
  }

  // The pixels are packed, interleaved or planar, and no byte follows the last one.
  View image(Size size, int channels) {
    View view = View::allocate(size, channels);
    int64_t bytes = size.height * view.row_stride;
    if (channels == 3 && below(2)) {
      view.packed = false;
      view.pixel_stride = one_of({1, 3, 4});
      view.row_stride = size.width * view.pixel_stride;
      view.channel_stride = view.pixel_stride == 1 ? size.height * size.width : 1;
      bytes = size.height * view.row_stride - view.pixel_stride + 2 * view.channel_stride + 1;
      view.owner.reset(new uint8_t[static_cast<size_t>(bytes)]);
      view.data = view.owner.get();
    }
    for (int64_t i = 0; i < bytes; ++i) view.owner[i] = static_cast<uint8_t>(engine());
    return view;
  }

  // Adds an operation, and returns the channels of its result.
  int add_operation(Recipe& recipe, int channels) {
    const auto sigma = [&] { return one_of({0.0, 5e-324, 0.5, -1.3, 2.0, 3.0, 9.0, 127.0}); };
    const int64_t kind = below(8);
    if (kind < 3) {
      add(recipe, one_of({"brightness", "contrast", "saturation", "sharpness"}),
          {one_of({0.0, 1.0, 0.6, 1.4, -0.5, 5e-324, 1e9, 3e38, -3e38})});
    } else if (kind == 3) {
      add(recipe, "gaussian_blur", {sigma(), sigma()});
    } else if (kind == 4 && channels == 3) {
      add(recipe, "hue", {below(256)});
    } else if (kind == 5) {
      std::string entries(static_cast<size_t>(256 * one_of({1, channels})), 0);
      for (char& entry : entries) entry = static_cast<char>(engine());
      add(recipe, "map_bytes", {std::string_view(entries)});
    } else if (kind == 6) {
      add(recipe, channels == 3 ? "to_grey" : "to_colour");
      return channels == 3 ? 1 : 3;
    } else {
      add(recipe, one_of({"equalize", "autocontrast", "flip_across", "flip_across", "flip_down"}));
    }
    return channels;
  }
};

// Returns planes of bytes. With `looks_up`, they are written through the destination's table.
Bytes rendered(const View& image, const Recipe& recipe, int channels, bool looks_up = false) {
  ByteTables table;
  std::iota(table.begin(), table.end(), uint8_t{0});
  Bytes planes(static_cast<size_t>(recipe.size.height * recipe.size.width * channels));
  render([&](const Rect& rect) { return image.cropped(rect); }, recipe,
         {reinterpret_cast<char*>(planes.data()), channels, 1,
          reinterpret_cast<const char*>(table.data()), 1, false, !looks_up});
  return planes;
}

Bytes cut_from(const Bytes& planes, Size size, const Rect& rect) {
  Bytes part;
  for (auto plane = planes.begin(); plane != planes.end(); plane += size.height * size.width) {
    for (int64_t row = rect.rows.start; row < rect.rows.stop(); ++row) {
      const auto first = plane + row * size.width + rect.cols.start;
      part.insert(part.end(), first, first + rect.cols.length);
    }
  }
  return part;
}

TEST_CASE("colour operations agree across builds and parts, and leave their source alone") {
  Dice dice;
  for (int round = 0; round < 600; ++round) {
    const Size size{1 + dice.below(round % 4 ? 30 : 3), 1 + dice.below(round % 5 ? 80 : 3)};
    const View image = dice.image(size, round % 3 ? 3 : 1);
    const Bytes original = rendered(image, {{}, size}, image.channels);
    Recipe recipe{{}, size};
    int channels = image.channels;
    for (int64_t left = 1 + dice.below(4); left; --left)
      channels = dice.add_operation(recipe, channels);
    const Rect part{dice.part_of(size.height), dice.part_of(size.width)};
    const Argument corner[] = {part.rows.start, part.cols.start};
    Recipe cropping = recipe;
    cropping.add("crop", part.size(), corner, 2);

    use_kernels("portable");
    const Bytes expected = rendered(image, recipe, channels);
    for (const Kernels* kernels : supported_kernels()) {
      use_kernels(kernels->name);
      CHECK((rendered(image, recipe, channels, round % 2) == expected));
      CHECK((rendered(image, cropping, channels) == cut_from(expected, size, part)));
    }
    CHECK((rendered(image, {{}, size}, image.channels) == original));
  }
  use_kernels(supported_kernels().front()->name);
}

TEST_CASE("pixels are edited in place only when nothing else holds them") {
  View view = View::allocate({2, 2}, 3);
  const uint8_t* pixels = view.data;
  CHECK((editable(View(view)).data != pixels));
  CHECK((editable(std::move(view)).data == pixels));
}

TEST_CASE("a colour operation refuses arguments that are out of range") {
  Recipe recipe{{}, {4, 4}};
  using Limits = std::numeric_limits<double>;
  for (const double bad : {Limits::quiet_NaN(), Limits::infinity(), -Limits::infinity(), 4e38}) {
    for (const char* name : {"brightness", "contrast", "saturation", "sharpness"}) {
      CHECK_THROWS_AS(add(recipe, name, {bad}), std::invalid_argument);
    }
    CHECK_THROWS_AS(add(recipe, "gaussian_blur", {1.0, bad}), std::invalid_argument);
  }
  CHECK_THROWS_AS(add(recipe, "gaussian_blur", {127.5, 1.0}), std::invalid_argument);
  CHECK_THROWS_AS(add(recipe, "hue", {int64_t{-1}}), std::invalid_argument);
  CHECK_THROWS_AS(add(recipe, "hue", {int64_t{256}}), std::invalid_argument);
  CHECK_THROWS_AS(add(recipe, "map_bytes", {std::string_view()}), std::invalid_argument);
  CHECK_THROWS_AS(recipe.add("equalize", {4, 5}, nullptr, 0), std::invalid_argument);
}

TEST_CASE("a grey image is refused by the operations that need colour") {
  const View grey = Dice().image({4, 4}, 1);
  Recipe hue{{}, grey.size}, tables = hue;
  add(hue, "hue", {int64_t{1}});
  add(tables, "map_bytes", {std::string_view(std::string(768, 0))});
  CHECK_THROWS_AS(rendered(grey, hue, 1), std::invalid_argument);
  CHECK_THROWS_AS(rendered(grey, tables, 1), std::invalid_argument);
}

}  // namespace
}  // namespace fastcollate::image::colour_test
