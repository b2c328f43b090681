// Turns torchvision's geometric steps into the operations for one image, with the same random
// draws.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "core/image/view.h"

namespace fastcollate::image {

enum class Filter : uint8_t { kNearest, kBilinear, kBicubic };

// Whose rounding, and order of passes, a resize has.
enum class Resizer : uint8_t {
  kPillow,           // across, then down
  kPillowTallFirst,  // down first, where that loses over twice as many rows as columns
  kTorch
};

enum class Border : uint8_t { kConstant, kEdge, kReflect, kSymmetric };

struct Step {
  enum class Kind : uint8_t {
    kResize,       // to `size`
    kResizeShort,  // the shorter side to size.height, and the longer to at most size.width if not 0
    kCenterCrop,
    kRandomCrop,    // v1's: pads in up to three goes, and draws for both sides or for none
    kRandomCropV2,  // pads once, and draws for each side that has room
    kRandomResizedCrop,
    kFlipAcross,
    kFlipDown,
    kPad
  };

  Kind kind{};
  Size size{};
  Filter filter{};
  Resizer resizer{};
  std::array<int64_t, 4> padding{};  // left, top, right, bottom
  bool pad_if_needed = false;
  Border border{};
  std::array<uint8_t, 3> fill{};
  float probability = 0;
  std::array<double, 2> ratio{};  // the least and the greatest

  // Of the generator, for one image.
  size_t most_words() const;
};

// The generator's next words. Every draw that these steps make takes exactly one.
struct Draws {
  const uint32_t* words;
  size_t count;
  // For each random resized crop, two rows of `count`: what each word would give as the share of
  // the area, and as the aspect ratio. Torch computes them, so that its last bits are kept.
  const float* crops;
  size_t used = 0;
};

struct Operation {
  enum class Kind : uint8_t { kCrop, kPad, kResize, kFlipAcross, kFlipDown };

  Kind kind;
  Size input;
  int64_t top = 0, left = 0;  // cut off, or added
  Step step = {};             // for its filter or its border
};

struct Geometry {
  std::vector<Operation> operations;
  Size size;  // of the result
};

// Null where torchvision would refuse an image of this size, or treat it in a special way.
// `draws` must have `most_words` left for each step.
std::optional<Geometry> plan(const std::vector<Step>& steps, Size size, Draws& draws);

}  // namespace fastcollate::image
