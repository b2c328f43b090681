// Plans, the engine and the kernels, against an element-by-element copy.
#include "core/copy/engine.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>
#include <stdexcept>
#include <string>

#include "core/kernels/dispatch.h"
#include "support.h"

namespace fastcollate::test {
namespace {

using Random = std::mt19937_64;
using Ints = std::vector<int64_t>;
using Bytes = std::vector<char>;

constexpr size_t kGuardBytes = 2 * kCacheLine;
constexpr char kUntouched = 0x5a;

// The standard distributions differ between libraries, and a seed must name one case everywhere.
int64_t between(Random& random, int64_t low, int64_t high) {
  return low + static_cast<int64_t>(random() % static_cast<uint64_t>(high - low + 1));
}

int64_t one_of(Random& random, const Ints& choices) { return choices[random() % choices.size()]; }

Bytes noise(Random& random, size_t size) {
  Bytes bytes(size);
  for (size_t at = 0; at < size; at += sizeof(uint64_t)) {
    const uint64_t word = random();
    std::memcpy(&bytes[at], &word, std::min(sizeof word, size - at));
  }
  return bytes;
}

Element element_of(size_t size, size_t swap_width = 0) {
  Element element{};
  element.size = size;
  element.swap_width = swap_width;
  return element;
}

Element random_element(Random& random) {
  const size_t size = one_of(random, {1, 2, 4, 8, 16});
  if (size == 1 || random() % 3) return element_of(size);
  const bool complex = size == 16 || (size > 2 && random() % 2);
  return element_of(size, complex ? size / 2 : size);
}

Ints random_shape(Random& random, int64_t most_elements) {
  Ints shape(between(random, 0, 5));
  for (int64_t& size : shape) {
    size = random() % 3 ? one_of(random, {1, 2, 3, 4, 5, 16, 17, 64}) : between(random, 0, 1100);
    size = std::min(size, most_elements);
    most_elements /= std::max<int64_t>(size, 1);
  }
  if (!shape.empty()) std::swap(shape[0], shape[random() % shape.size()]);
  return shape;
}

// A dense array that may have been permuted, sliced, stepped, flipped and expanded.
Ints random_strides(Random& random, const Ints& shape, int64_t item) {
  std::vector<size_t> order(shape.size());
  std::iota(order.rbegin(), order.rend(), 0);
  if (random() % 2) {
    for (size_t d = order.size(); d > 1; --d) std::swap(order[d - 1], order[random() % d]);
  }
  Ints strides(shape.size());
  int64_t stride = item;
  for (const size_t d : order) {
    if (random() % 8 == 0) stride *= 2;
    if (random() % 8 == 0) stride += between(random, 1, 2 * item);  // as in a record array
    strides[d] = stride * one_of(random, {1, 1, 1, 1, 1, -1, -1, 0});
    if (strides[d]) stride *= std::max<int64_t>(shape[d], 1);
  }
  return strides;
}

// A plan, the sources that it reads, and the output that it should give.
class Batch {
 public:
  explicit Batch(Random& random) : random_(random) {}

  // Strides are in bytes. With `gaps`, the destination is a corner of a larger array.
  void add(const Ints& shape, const Ints& strides, Element element, bool gaps = false) {
    std::vector<Dim> dims(shape.size());
    const auto item = static_cast<int64_t>(element.size);
    int64_t extent = item, low = 0, high = item;
    for (size_t d = dims.size(); d-- > 0;) {
      if (gaps && random_() % 2) extent += item * between(random_, 1, 3);
      dims[d].size = shape[d];
      dims[d].src_stride = strides[d];
      dims[d].dst_stride = extent;
      extent *= shape[d];
      (strides[d] < 0 ? low : high) += std::max<int64_t>(shape[d] - 1, 0) * strides[d];
    }
    const char* src = source(high - low) - low;
    const size_t dst = grow(extent);
    copy_naively(&expected_[dst], src, dims, 0, element);
    plan_.add(src, dst, dims, element);
  }

  void add_bytes(size_t bytes) {
    const char* src = source(bytes);
    const size_t dst = grow(bytes);
    std::copy_n(src, bytes, &expected_[dst]);
    plan_.add_bytes(src, dst, bytes);
  }

  void add_random(int64_t most_elements) {
    const Element element = random_element(random_);
    const Ints shape = random_shape(random_, most_elements);
    const Ints strides = random_strides(random_, shape, static_cast<int64_t>(element.size));
    add(shape, strides, element, random_() % 3 == 0);
  }

  size_t weight() const { return plan_.weight(); }

  // Compares the gaps, and the guards at both ends, too.
  bool comes_out_right(int threads, bool streaming) const {
    CopyOptions options;
    options.threads = threads;
    options.streaming = streaming;
    Bytes output(expected_.size(), kUntouched);
    run(plan_, output.data(), options);
    return output == expected_;
  }

  void check_with_every_kernel(std::initializer_list<int> thread_counts = {1}) const {
    const char* before = active_kernels().name;
    for (const Kernels* kernels : supported_kernels()) {
      // ThreadSanitizer is slow, and the kernels share no state: one of them shows every race.
      if (kThreadSanitizer && kernels != supported_kernels().back()) continue;
      use_kernels(kernels->name);
      for (const int threads : thread_counts) {
        for (const bool streaming : {false, true}) {
          INFO(std::string(kernels->name), ", threads ", threads, ", streaming ", streaming);
          CHECK(comes_out_right(threads, streaming));
        }
      }
    }
    use_kernels(before);
  }

 private:
  // Ends where its allocation does, and half the time starts there too, so that AddressSanitizer
  // sees a read of one byte too many. The other half are misaligned.
  const char* source(size_t bytes) {
    const size_t skew = random_() % 2 ? 0 : between(random_, 1, kCacheLine - 1);
    return sources_.emplace_back(noise(random_, skew + bytes)).data() + skew;
  }

  size_t grow(size_t bytes) {
    const size_t skew = random_() % 2 ? 0 : between(random_, 1, kCacheLine - 1);
    const size_t dst = expected_.size() - kGuardBytes + skew;
    expected_.resize(dst + bytes + kGuardBytes, kUntouched);
    return dst;
  }

  static void copy_naively(char* dst, const char* src, const std::vector<Dim>& dims, size_t d,
                           const Element& element) {
    if (d == dims.size()) {
      const size_t flip = element.swap_width ? element.swap_width - 1 : 0;
      for (size_t byte = 0; byte < element.size; ++byte) dst[byte] = src[byte ^ flip];
      return;
    }
    for (int64_t i = 0; i < dims[d].size; ++i) {
      copy_naively(dst + i * dims[d].dst_stride, src + i * dims[d].src_stride, dims, d + 1,
                   element);
    }
  }

  Random& random_;
  Plan plan_;
  std::vector<Bytes> sources_;
  Bytes expected_ = Bytes(2 * kGuardBytes, kUntouched);
};

TEST_CASE("a plan of empty arrays writes nothing") {
  Random random(1);
  Batch batch(random);
  batch.add_bytes(0);
  batch.add({3, 0, 2}, {4, 24, 12}, element_of(4));
  CHECK(batch.weight() == 0);
  batch.check_with_every_kernel({1, 4});
}

TEST_CASE("runs of bytes are copied at any length and alignment") {
  Random random(2);
  Batch batch(random);
  for (size_t bytes = 0; bytes < 520; ++bytes) batch.add_bytes(bytes);
  for (size_t bytes = 16384 - 70; bytes < 16384 + 140; bytes += 7) batch.add_bytes(bytes);
  batch.check_with_every_kernel({1, 3});
}

TEST_CASE("streaming less than a cache line writes no more than that") {
  Random random(5);
  for (const Kernels* kernels : supported_kernels()) {
    for (size_t bytes = 1; bytes < kCacheLine; bytes += 5) {
      const Bytes source = noise(random, bytes);
      for (size_t skew = 0; skew < kCacheLine; skew += 3) {
        Bytes output(3 * kCacheLine, kUntouched), expected = output;
        std::copy(source.begin(), source.end(), &expected[skew]);
        kernels->stream(&output[skew], source.data(), bytes);
        kernels->fence();
        CHECK(output == expected);
      }
    }
  }
}

TEST_CASE("streaming copies its bytes alone, from anywhere in a page") {
  constexpr size_t kPage = 4096;
  Random random(6);
  const Bytes source = noise(random, 12 * kPage);
  const size_t page_start = (0 - reinterpret_cast<uintptr_t>(source.data())) % kPage;
  for (const Kernels* kernels : supported_kernels()) {
    for (const size_t offset : {0, 1, 63, 64, 2000, 4032, 4033, 4095}) {
      const char* from = &source[page_start + offset];
      // Around the lengths at which one and two groups of four whole pages first fit.
      for (const size_t whole : {5 * kPage - offset, 9 * kPage - offset}) {
        for (const size_t bytes : {whole - 64, whole - 1, whole, whole + 1, whole + 64}) {
          for (size_t skew = 0; skew < kCacheLine; skew += 21) {
            Bytes output(bytes + 2 * kCacheLine, kUntouched), expected = output;
            std::copy_n(from, bytes, &expected[skew]);
            kernels->stream(&output[skew], from, bytes);
            kernels->fence();
            CHECK((output == expected));
          }
        }
      }
    }
  }
}

TEST_CASE("random layouts match the naive copy") {
  for (int seed = 0; seed < (kThreadSanitizer ? 40 : 400); ++seed) {
    CAPTURE(seed);
    Random random(seed);
    Batch batch(random);
    for (int i = 0; i < 3; ++i) batch.add_random(seed % 10 ? 1200 : 20000);
    batch.check_with_every_kernel();
  }
}

TEST_CASE("image layouts match the naive copy") {
  Random random(3);
  constexpr int64_t height = 9, width = 131;
  for (const int64_t item : {1, 2, 4, 8, 16}) {
    for (const int64_t channels : {1, 2, 3, 4, 5}) {
      INFO("item ", item, ", channels ", channels);
      const int64_t pixel = channels * item, row = width * pixel, plane = height * width * item;
      const Ints chw{channels, height, width}, hwc{height, width, channels};
      const Element element = element_of(item);
      Batch batch(random);
      batch.add(chw, {item, row, pixel}, element);           // HWC to CHW
      batch.add(chw, {-item, row, pixel}, element);          // and BGR to RGB
      batch.add(chw, {item, row, -pixel}, element);          // and mirrored
      batch.add(hwc, {width * item, item, plane}, element);  // CHW to HWC
      batch.add(hwc, {row, pixel, -item}, element);          // BGR to RGB
      batch.add(hwc, {row, -pixel, item}, element);          // mirrored
      batch.add(hwc, {-row, pixel, item}, element);          // upside down
      batch.add(hwc, {row, pixel, item}, element, true);     // padded
      batch.check_with_every_kernel();
    }
  }
}

TEST_CASE("threads split one large array") {
  Random random(4);
  Batch batch(random);
  SUBCASE("flat") { batch.add_bytes(1000003); }
  SUBCASE("transposed") { batch.add({331, 347}, {8, 331 * 8}, element_of(8)); }
  SUBCASE("interleaved") { batch.add({3, 70001}, {4, 12}, element_of(4)); }
  SUBCASE("swapped") { batch.add({100003}, {8}, element_of(8, 8)); }
  SUBCASE("padded") { batch.add({5, 7, 6007}, {-168280, 24040, 4}, element_of(4), true); }
  batch.check_with_every_kernel({1, 3});
}

TEST_CASE("threads split a plan of many random arrays") {
  for (int seed = 0; seed < 4; ++seed) {
    CAPTURE(seed);
    Random random(seed);
    Batch batch(random);
    while (batch.weight() < size_t{1} << 20) batch.add_random(30000);
    batch.check_with_every_kernel({2, 4});
  }
}

TEST_CASE("many threads run plans at once") {
  on_threads(4, [](int caller) {
    Random random(caller);
    Batch batch(random);
    batch.add_bytes(800000);
    for (int i = 0; i < 10; ++i) batch.add_random(2000);
    for (int i = 0; i < 10; ++i) CHECK(batch.comes_out_right(3, i % 2));
  });
}

TEST_CASE("the portable kernel is always supported and an unknown one is refused") {
  CHECK(std::string(supported_kernels().back()->name) == "portable");
  CHECK_THROWS_AS(use_kernels("unknown"), std::invalid_argument);
}

#if defined(__x86_64__) && defined(__GNUC__)
TEST_CASE("the best kernel is the one for the CPU that the compiler's runtime detects") {
  std::string expected = __builtin_cpu_supports("avx2") ? "avx2" : "portable";
  if (__builtin_cpu_supports("avx512vl")) expected = "avx512";
  if (__builtin_cpu_is("skylake-avx512") || __builtin_cpu_is("cascadelake") ||
      __builtin_cpu_is("cooperlake")) {
    expected += "-prefetch";
  }
  CHECK(supported_kernels().front()->name == expected);
}
#elif defined(__aarch64__)
TEST_CASE("the best kernel is NEON") {
  CHECK(std::string(supported_kernels().front()->name) == "neon");
}
#endif

}  // namespace
}  // namespace fastcollate::test
