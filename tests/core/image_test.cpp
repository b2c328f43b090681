// Random steps on exactly sized images, and mutated JPEGs, for the sanitizers.
#include <doctest/doctest.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <stdexcept>

#include "core/image/jpeg.h"
#include "core/image/planner.h"
#include "core/kernels/dispatch.h"

#ifdef FASTCOLLATE_JPEG
#include <jpeglib.h>
#endif

namespace fastcollate::image::test {
namespace {

using Bytes = std::vector<uint8_t>;

struct Dice {
  std::mt19937 engine{1};

  int64_t below(int64_t count) { return static_cast<int64_t>(engine() % count); }

  template <class Enum>
  Enum one_of(int count) {
    return static_cast<Enum>(below(count));
  }

  std::string name(std::initializer_list<const char*> names) {
    return names.begin()[below(static_cast<int64_t>(names.size()))];
  }

  Bytes bytes(int64_t count) {
    Bytes made(static_cast<size_t>(count));
    for (uint8_t& byte : made) byte = static_cast<uint8_t>(engine());
    return made;
  }

  std::optional<PlannedImage> recipe(Size size) {
    std::vector<Step> steps(static_cast<size_t>(below(4)));
    for (Step& step : steps) {
      step = {one_of<Step::Kind>(9),
              {1 + below(70), 1 + below(70)},
              name({"nearest", "bilinear", "bicubic"}),
              name({"pillow", "pillow_tall_first", "torch"}),
              {below(9), below(9), below(9), below(9)},
              true,
              name({"constant", "edge", "reflect", "symmetric"}),
              {1, 2, 3},
              0.5f,
              {0.75, 1.33}};
    }
    std::vector<uint32_t> words(100);
    for (uint32_t& word : words) word = static_cast<uint32_t>(engine());
    std::vector<float> crops(6 * words.size());
    for (float& value : crops) value = 0.1f + static_cast<float>(below(100)) / 80;
    Draws draws{words.data(), words.size(), crops.data()};
    return plan(steps, size, draws);
  }
};

std::vector<uint32_t> rendered(const Source& source, const Recipe& recipe, int channels,
                               bool streaming = false) {
  std::vector<uint32_t> table(static_cast<size_t>(256 * channels));
  std::iota(table.begin(), table.end(), 0);
  std::vector<uint32_t> row(static_cast<size_t>(recipe.size.height * recipe.size.width * channels));
  render(source, recipe,
         {reinterpret_cast<char*>(row.data()), channels, 1,
          reinterpret_cast<const char*>(table.data()), 4, streaming});
  return row;
}

TEST_CASE("every kernel renders the same pixels, within the source and the row") {
  Dice dice;
  for (int round = 0; round < 400; ++round) {
    const Size size{1 + dice.below(90), 1 + dice.below(90)};
    const int channels = round % 3 ? 3 : 1;
    const Bytes pixels = dice.bytes(size.height * size.width * channels);
    const View view =
        round % 2 ? View{pixels.data(), size, channels, size.width * channels, channels, 1}
                  : View{pixels.data(), size, channels, size.width, 1, size.height * size.width};
    const auto recipe = dice.recipe(size);
    if (!recipe) continue;
    const Source source = [&](const Rect& rect) { return view.cropped(rect); };
    use_kernels("portable");
    const auto expected = rendered(source, *recipe, channels);
    for (const Kernels* kernels : supported_kernels()) {
      use_kernels(kernels->name);
      CHECK((rendered(source, *recipe, channels, round % 5 == 0) == expected));
    }
  }
  use_kernels(supported_kernels().front()->name);
}

TEST_CASE("planned erasures stay inside the image, and overwrite only their rectangles") {
  Dice dice;
  Step step;
  step.kind = Step::Kind::kErase;
  step.probability = 1;
  step.values = "abc";
  for (int round = 0; round < 400; ++round) {
    const Size size{1 + dice.below(20), 1 + dice.below(20)};
    std::vector<uint32_t> words(step.most_words());
    for (uint32_t& word : words) word = static_cast<uint32_t>(dice.engine());
    std::vector<float> rectangles(2 * words.size());
    for (float& value : rectangles) value = 0.01f + static_cast<float>(dice.below(100)) / 80;
    Draws draws{words.data(), words.size(), rectangles.data()};
    const std::vector<Step> steps{step};
    const auto planned = plan(steps, size, draws);
    REQUIRE(planned);
    std::vector<char> image(static_cast<size_t>(3 * size.height * size.width));
    erase(*planned, {image.data(), 3, round % 2 ? 3u : 1u, nullptr, 1, false});
    const Size erased = planned->erasures.empty() ? Size{} : planned->erasures[0].rect.size();
    for (const char value : step.values) {
      CHECK(std::count(image.begin(), image.end(), value) == erased.height * erased.width);
    }
  }
}

TEST_CASE("an operation that would read outside its input is refused") {
  Recipe recipe{{}, {4, 4}};
  const Argument corner[] = {int64_t{2}, int64_t{2}};
  CHECK_THROWS(recipe.add("crop", {3, 2}, corner, 2));
  CHECK_THROWS(recipe.add("crop", {2, 2}, corner, 1));
  CHECK_THROWS(recipe.add("flip_down", {5, 4}, nullptr, 0));
  CHECK_THROWS(recipe.add("no such operation", {4, 4}, nullptr, 0));
  recipe.add("crop", {2, 2}, corner, 2);
  CHECK(recipe.operations.size() == 1);
}

#ifdef FASTCOLLATE_JPEG
std::string random_jpeg(Dice& dice) {
  jpeg_compress_struct state{};
  jpeg_error_mgr errors{};
  state.err = jpeg_std_error(&errors);
  jpeg_create_compress(&state);
  unsigned char* file = nullptr;
  unsigned long length = 0;
  jpeg_mem_dest(&state, &file, &length);
  state.image_height = static_cast<JDIMENSION>(1 + dice.below(70));
  state.image_width = static_cast<JDIMENSION>(1 + dice.below(70));
  state.input_components = dice.below(4) ? 3 : 1;
  state.in_color_space = state.input_components == 3 ? JCS_RGB : JCS_GRAYSCALE;
  jpeg_set_defaults(&state);
  if (state.input_components == 3) {
    state.comp_info[0].h_samp_factor = 1 + static_cast<int>(dice.below(2));
    state.comp_info[0].v_samp_factor =
        1 + static_cast<int>(dice.below(state.comp_info[0].h_samp_factor));
  }
  state.restart_interval = static_cast<unsigned>(dice.below(3));
  if (!dice.below(3)) jpeg_simple_progression(&state);
  jpeg_start_compress(&state, TRUE);
  while (state.next_scanline < state.image_height) {
    Bytes row = dice.bytes(3 * state.image_width);
    JSAMPROW line = row.data();
    jpeg_write_scanlines(&state, &line, 1);
  }
  jpeg_finish_compress(&state);
  jpeg_destroy_compress(&state);
  std::string bytes(reinterpret_cast<const char*>(file), length);
  std::free(file);
  return bytes;
}

TEST_CASE("decoding a crop gives the pixels of decoding the whole") {
  Dice dice;
  for (int round = 0; round < 300; ++round) {
    const std::string file = random_jpeg(dice);
    const JpegHeader header = read_header(file).value();
    REQUIRE(header.decodable);
    const auto recipe = dice.recipe(header.size);
    if (!recipe) continue;
    const View whole = decode(file, header, {{0, header.size.height}, {0, header.size.width}}, 3);
    CHECK((rendered([&](const Rect& rect) { return decode(file, header, rect, 3); }, *recipe, 3) ==
           rendered([&](const Rect& rect) { return whole.cropped(rect); }, *recipe, 3)));
  }
}

TEST_CASE("a mutated JPEG is decoded or refused") {
  Dice dice;
  int decoded = 0, refused = 0;
  for (int round = 0; round < 3000; ++round) {
    const std::string whole = random_jpeg(dice);
    const auto length = static_cast<int64_t>(whole.size());
    std::vector<char> file(whole.begin(), whole.end() - (round % 10 ? 0 : dice.below(length)));
    for (int64_t changes = 1 + dice.below(4); changes > 0; --changes) {
      const int64_t at = dice.below(round % 2 ? 200 : length);
      file[static_cast<size_t>(at) % file.size()] =
          static_cast<char>(dice.below(4) ? dice.below(256) : 255);
    }
    const std::string_view bytes(file.data(), file.size());
    const auto header = read_header(bytes);
    // Python holds the size to Pillow's limit before anything is decoded.
    if (!header || !header->decodable || header->size.height * header->size.width > 1 << 18)
      continue;
    const auto recipe = dice.recipe(header->size);
    if (!recipe || recipe->size.height * recipe->size.width > 1 << 18) continue;
    try {
      rendered([&](const Rect& rect) { return decode(bytes, *header, rect, 3); }, *recipe, 3);
      ++decoded;
    } catch (const std::runtime_error&) {
      ++refused;
    }
  }
  CHECK(decoded > 100);
  CHECK(refused > 100);
}
#endif

}  // namespace
}  // namespace fastcollate::image::test
