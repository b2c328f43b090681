#include "core/image/planner.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace fastcollate::image {
namespace {

using namespace std::string_view_literals;

constexpr int kCropAttempts = 10;

// As Python's round: halves go to the even side.
int64_t rounded(double value) {
  return std::fabs(value) <= 2 * kLongestSide ? static_cast<int64_t>(std::nearbyint(value)) : -1;
}

bool is_valid(Size size) {
  return std::min(size.height, size.width) > 0 && std::max(size.height, size.width) <= kLongestSide;
}

class Planner {
 public:
  Planner(Size size, Draws& draws) : recipe_{{{}, size}, {}}, draws_(draws), crops_(draws.crops) {}

  PlannedImage finish() { return std::move(recipe_); }

  bool apply(const Step& step) {
    switch (step.kind) {
      case Step::Kind::kResize:
        return resize(step, step.size);
      case Step::Kind::kResizeShort:
        return resize_short_side(step);
      case Step::Kind::kCenterCrop:
        return center_crop(step.size);
      case Step::Kind::kRandomCrop:
        return random_crop(step);
      case Step::Kind::kRandomCropV2:
        return random_crop_v2(step);
      case Step::Kind::kRandomResizedCrop:
        return random_resized_crop(step);
      case Step::Kind::kFlipAcross:
        return flip("flip_across", step.probability);
      case Step::Kind::kFlipDown:
        return flip("flip_down", step.probability);
      case Step::Kind::kPad:
        return pad(step, step.padding);
      case Step::Kind::kChoose:
        return size_ == step.size && choose(step.choice);
      case Step::Kind::kErase:
        return erase(step);
    }
    return false;
  }

 private:
  int64_t draw_up_to(int64_t most) { return draws_.words[draws_.used++] % (most + 1); }

  float draw_fraction() {
    return static_cast<float>(draws_.words[draws_.used++] & 0xffffff) / (1 << 24);
  }

  // Returns the shares of the area and the ratios for the next step that draws a rectangle.
  std::pair<const float*, const float*> next_rectangles() {
    const float* shares = crops_;
    crops_ += 2 * draws_.count;
    return {shares, shares + draws_.count};
  }

  bool add(std::string_view name, Size result, std::initializer_list<Argument> arguments) {
    if (!is_valid(result)) return false;
    if (!(result == size_)) recipe_.add(name, result, arguments.begin(), arguments.size());
    return true;
  }

  bool flip(std::string_view name, float probability) {
    if (draw_fraction() < probability) recipe_.add(name, size_, nullptr, 0);
    return true;
  }

  bool crop(int64_t top, int64_t left, Size size) {
    return top >= 0 && left >= 0 && top + size.height <= size_.height &&
           left + size.width <= size_.width && add("crop", size, {top, left});
  }

  bool pad(const Step& step, const std::array<int64_t, 4>& padding) {
    const auto [left, top, right, bottom] = padding;
    if (!(left | top | right | bottom)) return true;
    if (*std::min_element(padding.begin(), padding.end()) < 0) return false;
    if (step.border == "reflect"sv || step.border == "symmetric"sv) {
      if (std::max(left, right) >= size_.width || std::max(top, bottom) >= size_.height)
        return false;
    }
    const Size padded{top + size_.height + bottom, left + size_.width + right};
    return add("pad", padded,
               {top, left, std::string_view(step.border), int64_t{step.fill[0]},
                int64_t{step.fill[1]}, int64_t{step.fill[2]}});
  }

  bool resize(const Step& step, Size size) {
    // Some versions of Pillow go down first for these alone.
    if (step.resizer == "pillow"sv && size_.height > 100 * size_.width) return false;
    return add("resize", size, {std::string_view(step.filter), std::string_view(step.resizer)});
  }

  bool resize_short_side(const Step& step) {
    const auto scaled = [](int64_t length, int64_t times, int64_t over) {
      return static_cast<int64_t>(static_cast<double>(length * times) / static_cast<double>(over));
    };
    const int64_t most = step.size.width;
    int64_t shorter = step.size.height;
    int64_t longer =
        scaled(shorter, std::max(size_.height, size_.width), std::min(size_.height, size_.width));
    if (most && most <= shorter) return false;
    if (most && longer > most) {
      shorter = scaled(most, shorter, longer);
      longer = most;
    }
    return resize(step,
                  size_.width <= size_.height ? Size{longer, shorter} : Size{shorter, longer});
  }

  Size lacking(Size wanted) const {
    return {std::max<int64_t>(wanted.height - size_.height, 0),
            std::max<int64_t>(wanted.width - size_.width, 0)};
  }

  bool center_crop(Size size) {
    const auto [rows, cols] = lacking(size);
    return pad({}, {cols / 2, rows / 2, cols - cols / 2, rows - rows / 2}) &&
           crop(rounded(static_cast<double>(size_.height - size.height) / 2),
                rounded(static_cast<double>(size_.width - size.width) / 2), size);
  }

  bool crop_anywhere(Size size, bool draws_top, bool draws_left) {
    if (!(lacking(size) == Size{0, 0})) return false;
    const int64_t top = draws_top ? draw_up_to(size_.height - size.height) : 0;
    return crop(top, draws_left ? draw_up_to(size_.width - size.width) : 0, size);
  }

  bool random_crop(const Step& step) {
    if (!pad(step, step.padding)) return false;
    const auto [rows, cols] = step.pad_if_needed ? lacking(step.size) : Size{0, 0};
    if (!pad(step, {cols, 0, cols, 0}) || !pad(step, {0, rows, 0, rows})) return false;
    return size_ == step.size || crop_anywhere(step.size, true, true);
  }

  bool random_crop_v2(const Step& step) {
    const auto [left, top, right, bottom] = step.padding;
    const Size inner{step.size.height - top - bottom, step.size.width - left - right};
    const auto [rows, cols] = step.pad_if_needed ? lacking(inner) : Size{0, 0};
    return pad(step, {left + cols, top + rows, right + cols, bottom + rows}) &&
           crop_anywhere(step.size, size_.height > step.size.height, size_.width > step.size.width);
  }

  bool random_resized_crop(const Step& step) {
    const auto [shares, ratios] = next_rectangles();
    const auto height = static_cast<double>(size_.height), width = static_cast<double>(size_.width);
    for (int attempt = 0; attempt < kCropAttempts; ++attempt) {
      const double area = height * width * shares[draws_.used++], ratio = ratios[draws_.used++];
      if (!(area >= 0 && ratio > 0)) return false;
      const Size size{rounded(std::sqrt(area / ratio)), rounded(std::sqrt(area * ratio))};
      if (size.height > 0 && size.width > 0 && lacking(size) == Size{0, 0}) {
        return crop_anywhere(size, true, true) && resize(step, step.size);
      }
    }
    Size size = size_;
    if (width / height < step.ratio[0]) {
      size.height = rounded(width / step.ratio[0]);
    } else if (width / height > step.ratio[1]) {
      size.width = rounded(height * step.ratio[1]);
    }
    return crop((size_.height - size.height) / 2, (size_.width - size.width) / 2, size) &&
           resize(step, step.size);
  }

  bool choose(const Choice& choice) {
    auto& operations = recipe_.operations;
    operations.insert(operations.end(), choice.operations.begin(), choice.operations.end());
    if (choice.branches.empty()) return true;
    const int64_t last = static_cast<int64_t>(choice.branches.size()) - 1;
    const int64_t branch = !choice.bound                     ? draw_up_to(last)
                           : draw_fraction() < *choice.bound ? 0
                                                             : last;
    return choose(choice.branches[static_cast<size_t>(branch)]);
  }

  bool erase(const Step& step) {
    const auto [shares, ratios] = next_rectangles();
    if (!(draw_fraction() < step.probability)) return true;
    for (int attempt = 0; attempt < kCropAttempts; ++attempt) {
      const double area = static_cast<double>(size_.height * size_.width) * shares[draws_.used++];
      const double ratio = ratios[draws_.used++];
      const Size size{rounded(std::sqrt(area * ratio)), rounded(std::sqrt(area / ratio))};
      if (size.height < 0 || size.width < 0) return false;
      if (size.height >= size_.height || size.width >= size_.width) continue;
      const int64_t top = draw_up_to(size_.height - size.height);
      const int64_t left = draw_up_to(size_.width - size.width);
      recipe_.erasures.push_back({{{top, size.height}, {left, size.width}}, step.values.data()});
      break;
    }
    return true;
  }

  PlannedImage recipe_;
  const Size& size_ = recipe_.size;
  Draws& draws_;
  const float* crops_;
};

}  // namespace

size_t Choice::depth() const {
  size_t most = 0;
  for (const Choice& branch : branches) most = std::max(most, 1 + branch.depth());
  return most;
}

size_t Step::most_words() const {
  if (kind == Kind::kChoose) return choice.depth();
  if (kind == Kind::kErase) return 2 * kCropAttempts + 3;
  if (kind == Kind::kRandomResizedCrop) return 2 * kCropAttempts + 2;
  if (kind == Kind::kRandomCrop || kind == Kind::kRandomCropV2) return 2;
  return kind == Kind::kFlipAcross || kind == Kind::kFlipDown;
}

std::optional<PlannedImage> plan(const std::vector<Step>& steps, Size size, Draws& draws) {
  Planner planner(size, draws);
  if (!is_valid(size)) return std::nullopt;
  bool has_erased = false;
  for (const Step& step : steps) {
    if (has_erased && step.kind != Step::Kind::kErase) return std::nullopt;
    has_erased = step.kind == Step::Kind::kErase;
    if (!planner.apply(step)) return std::nullopt;
  }
  return planner.finish();
}

void erase(const PlannedImage& plan, const Destination& image) {
  const auto height = static_cast<size_t>(plan.size.height);
  const auto width = static_cast<size_t>(plan.size.width);
  const size_t step = image.pixel_items * image.item;
  const size_t channel_step = image.pixel_items == 1 ? height * width * image.item : image.item;
  const auto fill = [&](auto item) {
    for (const auto& [rect, values] : plan.erasures) {
      for (size_t channel = 0; channel < static_cast<size_t>(image.channels); ++channel) {
        std::memcpy(&item, values + channel * sizeof item, sizeof item);
        for (int64_t row = rect.rows.start; row < rect.rows.stop(); ++row) {
          char* at = image.data + channel * channel_step +
                     static_cast<size_t>(row * plan.size.width + rect.cols.start) * step;
          for (int64_t col = 0; col < rect.cols.length; ++col, at += step) {
            std::memcpy(at, &item, sizeof item);
          }
        }
      }
    }
  };
  if (image.item == 1) return fill(uint8_t{});
  if (image.item == 2) return fill(uint16_t{});
  if (image.item == 4) return fill(uint32_t{});
  fill(uint64_t{});
}

}  // namespace fastcollate::image
