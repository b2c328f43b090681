// Warps and resizes of exactly sized images with awkward arguments, for the sanitizers.
#include <doctest/doctest.h>

#include <cmath>
#include <cstring>
#include <limits>
#include <random>

#include "core/image/operation.h"
#include "core/kernels/dispatch.h"

namespace fastcollate::image::warp_test {
namespace {

using Arguments = std::vector<Argument>;

struct Dice {
  std::mt19937 engine{1};

  int64_t below(int64_t count) { return static_cast<int64_t>(engine() % count); }
  Size size(int64_t longest) { return {1 + below(longest), 1 + below(longest)}; }

  template <class T>
  T one_of(std::initializer_list<T> choices) {
    return choices.begin()[below(static_cast<int64_t>(choices.size()))];
  }

  double entry(double usual) {
    if (below(8)) return below(3) ? usual * static_cast<double>(below(401) - 100) / 200 : 0;
    return one_of({1.0, -1.0, 0.5, -2.0, 1e-300, 5e-324, 300.0, -16000.0, 1e9, -1e9});
  }

  Span part_of(int64_t length) {
    const int64_t start = below(length);
    return {start, 1 + below(length - start)};
  }

  View image(Size size, int channels) {
    const View view = View::allocate(size, channels);
    for (int64_t i = 0; i < size.height * view.row_stride; ++i)
      view.writable(0)[i] = static_cast<uint8_t>(engine());
    return view;
  }
};

Operation made(std::string_view name, Size from, Size to, const Arguments& arguments) {
  return make_operation(name, {from, to, arguments.data(), arguments.size()});
}

Arguments warp_arguments(std::string_view filter, std::initializer_list<double> matrix) {
  Arguments arguments{filter, int64_t{1}, int64_t{2}, int64_t{3}};
  arguments.insert(arguments.end(), matrix.begin(), matrix.end());
  return arguments;
}

// Gives each rectangle in memory of its own, so that a read outside it is caught. Its rows are
// stored backwards if `upside_down`.
Source exact_parts_of(const View& image, bool upside_down) {
  return [image, upside_down](const Rect& rect) {
    REQUIRE(
        (rect.rows.start >= 0 && rect.rows.length > 0 && rect.rows.stop() <= image.size.height));
    REQUIRE((rect.cols.start >= 0 && rect.cols.length > 0 && rect.cols.stop() <= image.size.width));
    View part = View::allocate(rect.size(), image.channels);
    const int64_t last = rect.rows.length - 1;
    for (int64_t row = 0; row <= last; ++row) {
      std::memcpy(part.writable(upside_down ? last - row : row),
                  image.at(rect.rows.start + row, rect.cols.start),
                  static_cast<size_t>(part.row_stride));
    }
    if (upside_down) {
      part.data = part.at(last, 0);
      part.row_stride = -part.row_stride;
    }
    return part;
  };
}

std::vector<uint8_t> bytes_of(const View& view) {
  std::vector<uint8_t> bytes;
  for (int64_t row = 0; row < view.size.height; ++row) {
    for (int64_t col = 0; col < view.size.width; ++col)
      bytes.insert(bytes.end(), view.at(row, col), view.at(row, col) + view.channels);
  }
  return bytes;
}

void check_builds_and_parts(Dice& dice, std::string_view name, Size from, Size to,
                            const Arguments& arguments) {
  const Operation operation = made(name, from, to, arguments);
  const Source source = exact_parts_of(dice.image(from, dice.one_of({1, 3})), dice.below(2));
  const Rect whole{{0, to.height}, {0, to.width}};
  use_kernels("portable");
  const View expected = operation(source, whole);
  for (const Kernels* kernels : supported_kernels()) {
    use_kernels(kernels->name);
    const Rect part{dice.part_of(to.height), dice.part_of(to.width)};
    CHECK((bytes_of(operation(source, whole)) == bytes_of(expected)));
    CHECK((bytes_of(operation(source, part)) == bytes_of(expected.cropped(part))));
  }
  use_kernels(supported_kernels().front()->name);
}

TEST_CASE("a warp has the same pixels in every build and in every part") {
  Dice dice;
  for (int round = 0; round < 1500; ++round) {
    const int64_t longest = round % 50 ? dice.one_of({2, 9, 40}) : 200;
    const auto shift = static_cast<double>(longest) / 4;
    const Arguments arguments = warp_arguments(
        dice.one_of({"nearest", "bilinear", "bicubic"}),
        {dice.below(3) ? dice.entry(1) : 1, dice.entry(0.5), dice.entry(shift), dice.entry(0.5),
         dice.entry(1), dice.entry(shift), dice.entry(0.02), dice.entry(0.02)});
    check_builds_and_parts(dice, round % 3 ? "affine" : "perspective", dice.size(longest),
                           dice.size(longest), arguments);
  }
}

TEST_CASE("fixed-point positions that wrap around stay within the image") {
  Dice dice;
  const double step = 1 - 0.4 / 65536;  // which rounds up, and so overtakes the limit
  check_builds_and_parts(dice, "affine", {2, 33000}, {1, 65535},
                         warp_arguments("nearest", {-step, 1e-9, 32766.6, 0, 1, 0}));
  check_builds_and_parts(dice, "affine", {2, 33000}, {1, 60000},
                         warp_arguments("nearest", {-0.6 / 65536, 1e-9, -32767.3, 0, 1, 0}));
}

TEST_CASE("a transposition has the same pixels in every build and in every part") {
  Dice dice;
  for (int round = 0; round < 100; ++round) {
    const Size size = dice.size(70);
    check_builds_and_parts(dice, "transpose", size, {size.width, size.height}, {});
  }
}

TEST_CASE("a resize has the same pixels in every build and in every part") {
  Dice dice;
  for (int round = 0; round < 400; ++round) {
    const bool by_torch = round % 3 == 0;
    const std::string_view filter =
        by_torch ? dice.one_of({"nearest-exact", "bilinear", "bicubic", "lanczos"})
                 : dice.one_of({"box", "bilinear", "hamming", "bicubic", "lanczos"});
    const std::string_view resizer =
        by_torch ? "torch" : dice.one_of({"pillow", "pillow_tall_first"});
    check_builds_and_parts(dice, "resize", dice.size(dice.one_of({3, 60, 300})),
                           dice.size(dice.one_of({3, 30, 120})), {filter, resizer});
  }
}

TEST_CASE("arguments that a warp or a resize cannot follow are refused") {
  const Size size{4, 5};
  const auto refuses = [](std::string_view name, Size from, Size to, const Arguments& arguments) {
    CHECK_THROWS_AS(made(name, from, to, arguments), std::invalid_argument);
  };
  for (const double entry : {std::nan(""), std::numeric_limits<double>::infinity(), -1e300}) {
    refuses("affine", size, size, warp_arguments("nearest", {1, 0, entry, 0, 1, 0}));
    refuses("perspective", size, size, warp_arguments("bicubic", {1, 0, 0, 0, 1, 0, 0, entry}));
  }
  refuses("affine", size, {1, 1}, warp_arguments("nearest", {40000, 1, -20000, 0, 1, 0}));
  refuses("affine", {1 << 15, 1 << 14}, size, warp_arguments("bilinear", {1, 0, 0, 0, 1, 0}));
  refuses("affine", size, size, warp_arguments("lanczos", {1, 0, 0, 0, 1, 0}));
  refuses("perspective", size, size, warp_arguments("nearest", {1, 0, 0, 0, 1, 0}));
  refuses("transpose", size, size, {});
  refuses("resize", size, size, {std::string_view("box"), std::string_view("torch")});
  refuses("resize", size, size, {std::string_view("nearest-exact"), std::string_view("pillow")});
}

}  // namespace
}  // namespace fastcollate::image::warp_test
