// Records the usual steps for a whole batch, with torchvision's random draws.
//
// This is only a shortcut: for a small image, recording in Python costs more than the pixels do.
// A new operation needs nothing here.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "core/image/render.h"

namespace fastcollate::image {

// A node in the tree of all that a step may do. A leaf has operations, which keep the size.
struct Choice {
  std::vector<Operation> operations;
  std::vector<Choice> branches;
  std::optional<float> bound;  // If set, a fraction below it takes the first of two branches.

  size_t depth() const;
};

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
    kPad,
    kChoose,  // for an image of `size`
    kErase    // It works on the result, so only others of its kind may follow it.
  };

  Kind kind{};
  Size size{};
  std::string filter, resizer;
  std::array<int64_t, 4> padding{};  // left, top, right, bottom
  bool pad_if_needed = false;
  std::string border = "constant";
  std::array<uint8_t, 3> fill{};
  float probability = 0;
  std::array<double, 2> ratio{};  // the least and the greatest
  Choice choice = {};
  std::string values = {};  // that an erased pixel gets, one channel after the other

  bool draws_rectangle() const { return kind == Kind::kRandomResizedCrop || kind == Kind::kErase; }

  // Of the generator, for one image.
  size_t most_words() const;
};

// The generator's next words. Every draw that these steps make takes exactly one.
struct Draws {
  const uint32_t* words;
  size_t count;
  // For each step that draws a rectangle, two rows of `count`: what each word would give as the
  // share of the area, and as the aspect ratio. Torch computes them, so that its last bits are
  // kept.
  const float* crops;
  size_t used = 0;
};

struct Erasure {
  Rect rect;
  const char* values;  // in its step
};

struct PlannedImage : Recipe {
  std::vector<Erasure> erasures;
};

// Null where torchvision would refuse an image of this size, or treat it in a special way.
// `draws` must have `most_words` left for each step.
std::optional<PlannedImage> plan(const std::vector<Step>& steps, Size size, Draws& draws);

// Overwrites the plan's erasures in its rendered image.
void erase(const PlannedImage& plan, const Destination& image);

}  // namespace fastcollate::image
