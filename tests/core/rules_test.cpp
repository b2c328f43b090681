// Gathers, padding and conversion. Sources and outputs are exactly sized, for the sanitizers.
#include <doctest/doctest.h>

#include <cstring>
#include <numeric>
#include <random>
#include <vector>

#include "core/copy/conversion.h"
#include "core/copy/engine.h"
#include "core/copy/padding.h"
#include "core/kernels/dispatch.h"

namespace fastcollate::test {
namespace {

template <class Check>
void in_every_mode(const Check& check) {
  for (const Kernels* kernels : supported_kernels()) {
    use_kernels(kernels->name);
    for (const bool streaming : {false, true}) check(CopyOptions{3, streaming});
  }
  use_kernels(supported_kernels().front()->name);
}

std::vector<char> random_bytes(size_t count) {
  std::mt19937 random(1);
  std::vector<char> bytes(count);
  for (char& byte : bytes) byte = static_cast<char>(random());
  return bytes;
}

TEST_CASE("a gather copies the rows that it is asked for") {
  for (const size_t row_bytes : {1, 4, 8, 100, 1024, 1025, 300001}) {
    const std::vector<char> array = random_bytes(5 * row_bytes);
    std::vector<int64_t> indices(row_bytes < 100 ? 999 : 1 + 700000 / row_bytes);
    std::vector<char> expected(indices.size() * row_bytes);
    for (size_t i = 0; i < indices.size(); ++i) {
      indices[i] = static_cast<int64_t>(i * i % 5);
      std::memcpy(&expected[i * row_bytes], &array[indices[i] * row_bytes], row_bytes);
    }
    in_every_mode([&](CopyOptions options) {
      std::vector<char> output(expected.size());
      const auto stride = static_cast<int64_t>(row_bytes);
      run(Gather{array.data(), stride, row_bytes, indices.data(), indices.size()}, output.data(),
          options);
      CHECK((output == expected));
    });
  }
}

TEST_CASE("a gather converts its rows on the way") {
  for (const size_t row_bytes : {3, 129, 1023, 1026, 300003}) {
    const std::vector<char> array = random_bytes(5 * row_bytes);
    std::vector<int64_t> indices(1 + 700000 / std::max<size_t>(row_bytes, 100));
    std::vector<float> expected;
    for (size_t i = 0; i < indices.size(); ++i) {
      indices[i] = static_cast<int64_t>(i * i % 5);
      for (size_t at = 0; at < row_bytes; ++at) {
        const auto value = static_cast<uint8_t>(array[indices[i] * row_bytes + at]);
        expected.push_back(static_cast<float>(value) - static_cast<float>(at / (row_bytes / 3)));
      }
    }
    Converter converter(Scalar::kUInt8, Scalar::kFloat32);
    converter.normalize(1, {0, 1, 2}, {1, 1, 1}, row_bytes / 3);
    in_every_mode([&](CopyOptions options) {
      std::vector<float> output(expected.size());
      run(Gather{array.data(), static_cast<int64_t>(row_bytes), row_bytes, indices.data(),
                 indices.size(), converter.get()},
          reinterpret_cast<char*>(output.data()), options);
      CHECK((output == expected));
    });
  }
}

TEST_CASE("padding surrounds the array with the value") {
  constexpr int64_t kHeight = 900, kWidth = 700;
  const char value = 7;
  for (const bool left : {false, true}) {
    for (const auto& [height, width] : {std::pair<int64_t, int64_t>{0, 5}, {899, 1}, {300, 700}}) {
      const std::vector<char> array = random_bytes(height * width);
      std::vector<char> expected(kHeight * kWidth, value);
      const int64_t corner = left ? (kHeight - height) * kWidth + kWidth - width : 0;
      for (int64_t r = 0; r < height; ++r) {
        std::memcpy(&expected[corner + r * kWidth], &array[r * width], width);
      }
      Plan plan;
      Padding padding({kHeight, kWidth}, &value, 1, left);
      padding.add(plan, array.data(), 0, {{height, width, 0}, {width, 1, 0}}, {1});
      in_every_mode([&](CopyOptions options) {
        std::vector<char> output(expected.size());
        run(plan, output.data(), options);
        CHECK((output == expected));
      });
    }
  }
}

TEST_CASE("padding refuses an array that does not fit") {
  Plan plan;
  const char value = 0;
  CHECK_THROWS(Padding({2}, &value, 1, false).add(plan, &value, 0, {{3, 0, 0}}, {1}));
}

TEST_CASE("normalising uses each element's channel") {
  const std::vector<double> mean{1, 2, 3}, deviation{2, 4, 8};
  for (const size_t channel_run : {1, 5, 64, 50001}) {
    const std::vector<char> array = random_bytes(150003);
    std::vector<float> expected(array.size());
    for (size_t i = 0; i < array.size(); ++i) {
      const size_t channel = i / channel_run % 3;
      expected[i] = static_cast<float>((static_cast<uint8_t>(array[i]) * 0.5 - mean[channel]) /
                                       deviation[channel]);
    }
    Converter converter(Scalar::kUInt8, Scalar::kFloat32);
    converter.normalize(0.5, mean, deviation, channel_run);
    std::vector<Dim> dims{{static_cast<int64_t>(array.size()), 1, 4}};
    Plan plan;
    plan.add(array.data(), 0, dims, {1, 0, converter.get()});
    in_every_mode([&](CopyOptions options) {
      std::vector<float> output(expected.size());
      run(plan, reinterpret_cast<char*>(output.data()), options);
      CHECK((output == expected));
    });
  }
}

template <class To, class From>
std::vector<To> converted(const Kernels& kernels, const std::vector<From>& values, Scalar from,
                          Scalar to) {
  std::vector<To> result(values.size());
  kernels.convert(reinterpret_cast<char*>(result.data()),
                  reinterpret_cast<const char*>(values.data()), values.size(),
                  *Converter(from, to).get(), 0);
  return result;
}

// NaNs are left out: the hardware keeps their payloads, and the portable code does not.
TEST_CASE("every kernel gives the same bits for each float16, and on both sides of each tie") {
  std::vector<uint16_t> halves(2 * 0x7c01);
  std::iota(halves.begin(), halves.begin() + 0x7c01, uint16_t{0});
  std::iota(halves.begin() + 0x7c01, halves.end(), uint16_t{0x8000});
  std::vector<uint32_t> floats;
  for (uint32_t high = 0; high < 0x7f800; ++high) {
    const uint32_t bits = uint32_t{high % 3 == 0} << 31 | high << 12;
    floats.insert(floats.end(), {bits, bits + 1, bits + 0xfff});
  }
  const auto widened = [&](const Kernels* kernels) {
    return converted<uint32_t>(*kernels, halves, Scalar::kFloat16, Scalar::kFloat32);
  };
  const auto rounded = [&](const Kernels* kernels) {
    return converted<uint16_t>(*kernels, floats, Scalar::kFloat32, Scalar::kFloat16);
  };
  const Kernels* portable = supported_kernels().back();
  for (const Kernels* kernels : supported_kernels()) {
    CHECK((widened(kernels) == widened(portable)));
    CHECK((rounded(kernels) == rounded(portable)));
  }
}

}  // namespace
}  // namespace fastcollate::test
