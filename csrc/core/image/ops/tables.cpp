// Operations that put each byte through a table, as Pillow's do.
//
// They only add their tables to those that a view has pending. Some make them from the whole image.
#include <algorithm>
#include <numeric>

#include "core/image/operation.h"
#include "core/kernels/dispatch.h"

namespace fastcollate::image {
namespace {

using Histogram = std::array<int64_t, 256>;

// Returns the view with `tables` pending after its own.
View followed_by(View view, const ByteTables& tables) {
  auto both = std::make_shared<ByteTables>(tables);
  if (view.pending) {
    for (size_t i = 0; i < 256 * static_cast<size_t>(view.channels); ++i) {
      (*both)[i] = tables[i / 256 * 256 + (*view.pending)[i]];
    }
  }
  view.pending = std::move(both);
  return view;
}

// Returns the view's bytes as packed pixels, with its tables still pending.
View packed_as_stored(View view) {
  auto pending = std::exchange(view.pending, nullptr);
  view = packed(std::move(view));
  view.pending = std::move(pending);
  return view;
}

uint8_t after_pending(const View& view, size_t channel, size_t byte) {
  return view.pending ? (*view.pending)[256 * channel + byte] : static_cast<uint8_t>(byte);
}

Rect whole(Size size) { return {{0, size.height}, {0, size.width}}; }

ByteTables blends_from(int32_t level, float factor) {
  ByteTables tables;
  for (int32_t byte = 0; byte < 256; ++byte) tables[byte] = blend(level, byte, factor);
  for (size_t first : {256, 512}) std::copy_n(tables.begin(), 256, tables.begin() + first);
  return tables;
}

// Argument: 256 bytes for all channels, or 256 for each of three.
Operation map_bytes(const Parameters& given) {
  expect_same_size(given);
  const auto entries = given.at<std::string_view>(0);
  ByteTables tables;
  expect(entries.size() == 256 || entries.size() == tables.size(), "expected 256 or 768 entries");
  for (size_t first = 0; first < tables.size(); first += entries.size()) {
    std::copy(entries.begin(), entries.end(), tables.begin() + first);
  }
  return [tables, needs_colour = entries.size() > 256](const Source& input, const Rect& rect) {
    View view = input(rect);
    expect(view.channels == 3 || !needs_colour, "a grey image takes a table of 256 entries");
    return followed_by(std::move(view), tables);
  };
}

// Argument: the factor.
Operation brightness(const Parameters& given) {
  return [factor = blend_factor(given)](const Source& input, const Rect& rect) {
    return followed_by(input(rect), blends_from(0, factor));
  };
}

// Argument: the factor.
Operation contrast(const Parameters& given) {
  return [factor = blend_factor(given), size = given.input](const Source& input, const Rect& rect) {
    const View view = packed(input(whole(size)));
    uint64_t sum = 0;
    for_each_run(view, [&](const uint8_t* pixels, size_t count) {
      sum += active_kernels().colour.sum_grey(pixels, count, view.channels);
    });
    const double mean = static_cast<double>(sum) / static_cast<double>(size.height * size.width);
    return followed_by(view.cropped(rect), blends_from(static_cast<int32_t>(mean + 0.5), factor));
  };
}

// Whether each pending table only rises or only falls, and so takes extremes to extremes.
bool keeps_extremes(const View& view) {
  for (int channel = 0; view.pending && channel < view.channels; ++channel) {
    const uint8_t *first = view.pending->data() + 256 * channel, *end = first + 256;
    if (!std::is_sorted(first, end) && !std::is_sorted(first, end, std::greater<>())) return false;
  }
  return true;
}

// Writes the table that stretches the levels from `least` to `most` over the full range.
void write_stretching(uint8_t* table, int32_t least, int32_t most) {
  if (least == most) return std::iota(table, table + 256, uint8_t{0});
  const double scale = 255.0 / (most - least), offset = -least * scale;
  for (int32_t byte = 0; byte < 256; ++byte) {
    table[byte] =
        static_cast<uint8_t>(std::clamp(static_cast<int32_t>(byte * scale + offset), 0, 255));
  }
}

Operation autocontrast(const Parameters& given) {
  expect_same_size(given);
  return [size = given.input](const Source& input, const Rect& rect) {
    View view = packed_as_stored(input(whole(size)));
    if (!keeps_extremes(view)) view = packed(std::move(view));
    uint8_t least[3] = {255, 255, 255}, most[3] = {};
    for_each_run(view, [&](const uint8_t* pixels, size_t count) {
      active_kernels().colour.widen_ranges(pixels, count, view.channels, least, most);
    });
    ByteTables tables{};
    for (size_t c = 0; c < static_cast<size_t>(view.channels); ++c) {
      const uint8_t one = after_pending(view, c, least[c]), other = after_pending(view, c, most[c]);
      write_stretching(&tables[256 * c], std::min(one, other), std::max(one, other));
    }
    return followed_by(view.cropped(rect), tables);
  };
}

// Counts the levels of a packed view, as they are after its pending tables.
std::array<Histogram, 3> count_levels(const View& view) {
  // Each of eight adjacent bytes has its own counts, since a count cannot be raised again at once.
  constexpr size_t kLanes = 8;
  std::vector<Histogram> lanes(kLanes);
  for_each_run(view, [&](const uint8_t* bytes, size_t count) {
    const uint8_t* const end = bytes + count * view.pixel_bytes();
    const auto count_lanes = [&](auto... lane) {
      for (; end - bytes >= ptrdiff_t{kLanes}; bytes += kLanes) (++lanes[lane][bytes[lane]], ...);
    };
    view.channels == 1 ? count_lanes(0, 1, 2, 3, 4, 5, 6, 7) : count_lanes(0, 1, 2, 4, 5, 6);
    for (size_t lane = 0; bytes < end; ++lane) ++lanes[lane][*bytes++];
  });
  std::array<Histogram, 3> counts{};
  for (size_t c = 0; c < static_cast<size_t>(view.channels); ++c) {
    for (size_t lane = c + view.pixel_bytes(); lane < kLanes; lane += view.pixel_bytes()) {
      for (size_t byte = 0; byte < 256; ++byte) lanes[c][byte] += lanes[lane][byte];
    }
    for (size_t byte = 0; byte < 256; ++byte)
      counts[c][after_pending(view, c, byte)] += lanes[c][byte];
  }
  return counts;
}

// Writes the table that spreads the levels evenly, of an image that has this many `pixels`.
void write_equalizing(uint8_t* table, const Histogram& counts, int64_t pixels) {
  const int64_t brightest =
      *std::find_if(counts.rbegin(), counts.rend(), [](int64_t n) { return n != 0; });
  const int64_t step = (pixels - brightest) / 255;
  if (step == 0) return std::iota(table, table + 256, uint8_t{0});
  int64_t darker = step / 2;
  for (size_t byte = 0; byte < 256; darker += counts[byte++]) {
    table[byte] = static_cast<uint8_t>(std::min<int64_t>(darker / step, 255));
  }
}

Operation equalize(const Parameters& given) {
  expect_same_size(given);
  return [size = given.input](const Source& input, const Rect& rect) {
    const View view = packed_as_stored(input(whole(size)));
    const auto counts = count_levels(view);
    ByteTables tables{};
    for (size_t c = 0; c < static_cast<size_t>(view.channels); ++c) {
      write_equalizing(&tables[256 * c], counts[c], size.height * size.width);
    }
    return followed_by(view.cropped(rect), tables);
  };
}

}  // namespace

const Family& table_operations() {
  static const Family& family = *new Family{{"map_bytes", map_bytes},
                                            {"brightness", brightness},
                                            {"contrast", contrast},
                                            {"autocontrast", autocontrast},
                                            {"equalize", equalize}};
  return family;
}

}  // namespace fastcollate::image
