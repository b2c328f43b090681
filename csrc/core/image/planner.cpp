#include "core/image/planner.h"

#include <algorithm>
#include <cmath>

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
  Planner(Size size, Draws& draws) : recipe_{{}, size}, draws_(draws), crops_(draws.crops) {}

  Recipe finish() { return std::move(recipe_); }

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
    }
    return false;
  }

 private:
  int64_t draw_up_to(int64_t most) { return draws_.words[draws_.used++] % (most + 1); }

  bool add(std::string_view name, Size result, std::initializer_list<Argument> arguments) {
    if (!is_valid(result)) return false;
    if (!(result == size_)) recipe_.add(name, result, arguments.begin(), arguments.size());
    return true;
  }

  bool flip(std::string_view name, float probability) {
    const auto fraction = static_cast<float>(draws_.words[draws_.used++] & 0xffffff) / (1 << 24);
    if (fraction < probability) recipe_.add(name, size_, nullptr, 0);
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
    const float *shares = crops_, *ratios = shares + draws_.count;
    crops_ = ratios + draws_.count;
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

  Recipe recipe_;
  const Size& size_ = recipe_.size;
  Draws& draws_;
  const float* crops_;
};

}  // namespace

size_t Step::most_words() const {
  if (kind == Kind::kRandomResizedCrop) return 2 * kCropAttempts + 2;
  if (kind == Kind::kRandomCrop || kind == Kind::kRandomCropV2) return 2;
  return kind == Kind::kFlipAcross || kind == Kind::kFlipDown;
}

std::optional<Recipe> plan(const std::vector<Step>& steps, Size size, Draws& draws) {
  Planner planner(size, draws);
  if (!is_valid(size)) return std::nullopt;
  for (const Step& step : steps) {
    if (!planner.apply(step)) return std::nullopt;
  }
  return planner.finish();
}

}  // namespace fastcollate::image
