#include "bindings/images.h"

#include <pybind11/numpy.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include <algorithm>
#include <atomic>
#include <variant>

#include "bindings/column.h"
#include "bindings/gil.h"
#include "bindings/output.h"
#include "core/copy/thread_pool.h"
#include "core/image/jpeg.h"
#include "core/image/planner.h"

namespace fastcollate {
namespace {

using namespace image;

template <class T>
using Numbers = py::array_t<T, py::array::c_style>;

void require(bool condition, const char* message) {
  if (!condition) throw py::value_error(message);
}

// A JPEG that Pillow would decode without an error, if it takes the metadata.
struct Jpeg {
  py::object owner;  // of the bytes, unless they are `file`
  std::string file;
  std::string_view given;
  std::optional<JpegHeader> header;
  View decoded;  // A progressive file is only known to be whole once it has been decoded.

  std::string_view bytes() const { return owner ? given : file; }

  // Without `has_metadata`, this is equal for files that have the same `info` in Pillow.
  py::bytes plain_metadata() const {
    return header->plain_metadata + (header->progressive ? 'p' : 'b');
  }

  size_t held_bytes() const {
    return file.size() + static_cast<size_t>(decoded.size.height * decoded.row_stride);
  }

  // Returns whether the file is such a JPEG. It may also throw if not.
  bool open(const std::filesystem::path& path, double most_pixels) {
    if (!path.empty()) file = read_jpeg_file(path);
    header = read_header(bytes());
    if (!header || !header->decodable) return false;
    const auto [height, width] = header->size;
    if (static_cast<double>(height * width) > most_pixels) return false;
    if (!header->progressive) return has_valid_tables(bytes(), *header);
    decoded = decode(bytes(), *header, {{0, height}, {0, width}}, header->channels);
    return true;
  }

  View read(const Rect& rect, int channels) const {
    if (!decoded.data) return decode(bytes(), *header, rect, channels);
    View view = decoded.cropped(rect);
    if (view.channels < channels) {
      view.channels = channels;
      view.channel_stride = 0;
      view.packed = false;
    }
    return view;
  }
};

// Gives a Jpeg or None for each of the first paths or `bytes`. It stops once they hold `budget`
// bytes.
py::list read_jpegs(const py::tuple& items, size_t budget, double most_pixels,
                    const Target& target) {
  std::vector<Jpeg> jpegs(items.size());
  std::vector<std::filesystem::path> paths(items.size());
  for (size_t i = 0; i < jpegs.size(); ++i) {
    if (py::isinstance<py::bytes>(items[i])) {
      jpegs[i].owner = items[i];
      jpegs[i].given = items[i].cast<py::bytes>();
    } else {
      paths[i] = items[i].cast<std::filesystem::path>();
    }
  }
  std::atomic<size_t> next{0}, held{0};
  without_gil([&] {
    parallel_for(jpegs.size(), target.threads, [&](size_t) {
      if (held > budget) return;
      const size_t i = next++;  // so that those which are read have no gaps between them
      Jpeg& jpeg = jpegs[i];
      try {
        if (jpeg.open(paths[i], most_pixels)) {
          held += jpeg.held_bytes();
          return;
        }
      } catch (const std::exception&) {  // It is damaged or too large, so Pillow gets it.
      }
      jpeg.header.reset();
      std::string().swap(jpeg.file);
    });
  });
  py::list found;
  for (size_t i = 0; i < next; ++i) {
    found.append(jpegs[i].header ? py::cast(std::move(jpegs[i])) : py::none());
  }
  return found;
}

// For each channel, the 256 values that its bytes become.
struct Table {
  Table(std::string values, int channel_count)
      : entries(std::move(values)), channels(channel_count) {
    require(channels == 1 || channels == 3, "expected one channel or three");
    item = entries.size() / 256 / static_cast<size_t>(channels);
    require((item == 1 || item == 2 || item == 4 || item == 8) &&
                item * 256 * channels == entries.size(),
            "expected 256 values for each channel");
    keeps_values = item == 1;
    for (size_t i = 0; i < entries.size(); ++i) keeps_values &= entries[i] == static_cast<char>(i);
  }

  Destination writing_to(const char* data, size_t pixel_items, bool streaming) const {
    return {const_cast<char*>(data),
            channels,
            pixel_items,
            entries.data(),
            item,
            streaming,
            keeps_values};
  }

  std::string entries;
  int channels;
  size_t item;
  bool keeps_values;
};

// The planner's steps, and the table that follows them.
struct Program {
  std::vector<Step> steps;
  Table table;

  size_t most_words = 0;  // of the generator, for one image
  size_t rectangles = 0;  // how many steps draw one
};

// Adds an `Operation` of _images/recipe.py, which starts with its kernel, size and arguments.
void add_operation(Recipe& recipe, const py::tuple& operation) {
  const auto [height, width] = operation[1].cast<std::pair<int64_t, int64_t>>();
  std::vector<Argument> arguments;
  for (const py::handle each : operation[2].cast<py::tuple>()) {
    if (py::isinstance<py::int_>(each)) {
      arguments.emplace_back(each.cast<int64_t>());
    } else if (py::isinstance<py::float_>(each)) {
      arguments.emplace_back(each.cast<double>());
    } else {
      arguments.emplace_back(each.cast<std::string_view>());
    }
  }
  recipe.add(operation[0].cast<std::string>(), {height, width}, arguments.data(), arguments.size());
}

// Gives the reason why the engine would refuse an operation for an image of that size, or "".
std::string refusal_of(const py::tuple& operation, std::pair<int64_t, int64_t> size) {
  try {
    Recipe recipe{{}, {size.first, size.second}};
    add_operation(recipe, operation);
  } catch (const std::invalid_argument& error) {
    return error.what();
  }
  return {};
}

// Reads a `Choice` of _images/planner.py.
Choice read_choice(const py::tuple& given, Size size) {
  Recipe recipe{{}, size};
  for (const py::handle operation : given[0]) add_operation(recipe, operation.cast<py::tuple>());
  require(recipe.size == size, "a choice must keep the size");
  Choice choice{std::move(recipe.operations), {}, given[2].cast<std::optional<float>>()};
  for (const py::handle branch : given[1]) {
    choice.branches.push_back(read_choice(branch.cast<py::tuple>(), size));
  }
  return choice;
}

// Reads a `PlannerStep` of _images/planner.py.
Step read_step(py::handle given) {
  using Kind = Step::Kind;
  const auto text = [&](const char* name) { return given.attr(name).cast<std::string>(); };
  const auto size = given.attr("size").cast<std::array<int32_t, 2>>();
  const auto padding = given.attr("padding").cast<std::array<int32_t, 4>>();
  return {named<Kind>(text("name"), {{"resize", Kind::kResize},
                                     {"resize_short", Kind::kResizeShort},
                                     {"center_crop", Kind::kCenterCrop},
                                     {"random_crop", Kind::kRandomCrop},
                                     {"random_crop_v2", Kind::kRandomCropV2},
                                     {"random_resized_crop", Kind::kRandomResizedCrop},
                                     {"flip_across", Kind::kFlipAcross},
                                     {"flip_down", Kind::kFlipDown},
                                     {"pad", Kind::kPad},
                                     {"choose", Kind::kChoose},
                                     {"erase", Kind::kErase}}),
          {size[0], size[1]},
          text("filter"),
          text("resizer"),
          {padding[0], padding[1], padding[2], padding[3]},
          given.attr("pad_if_needed").cast<bool>(),
          text("border"),
          given.attr("fill").cast<std::array<uint8_t, 3>>(),
          given.attr("probability").cast<float>(),
          given.attr("ratio").cast<std::array<double, 2>>(),
          read_choice(given.attr("choice"), {size[0], size[1]}),
          text("values")};
}

std::shared_ptr<Program> make_program(const py::sequence& steps, const Table& table) {
  auto program = std::make_shared<Program>(Program{{}, table});
  for (const auto given : steps) {
    const Step& step = program->steps.emplace_back(read_step(given));
    require(step.kind != Step::Kind::kErase ||
                step.values.size() == table.item * static_cast<size_t>(table.channels),
            "expected a value for each channel");
    program->most_words += step.most_words();
    program->rectangles += step.draws_rectangle();
  }
  return program;
}

// (H, W), (H, W, C) or, with `planar`, (C, H, W). An unused fourth channel is allowed.
View view_of(const Array& array, bool planar, int channels) {
  const size_t rank = array.dims.size();
  require(channels == 1 || channels == 3, "expected one channel or three");
  require(array.dtype == &integer_dtype(1) && (rank == 3 || (rank == 2 && !planar)),
          "expected an image of bytes");
  const Dim &rows = array.dims[planar], &cols = array.dims[1 + planar];
  const Dim bands = rank == 2 ? Dim{1, 1, 0} : array.dims[planar ? 0 : 2];
  View view{reinterpret_cast<const uint8_t*>(array.data),
            {rows.size, cols.size},
            channels,
            rows.src_stride,
            cols.src_stride,
            bands.src_stride};
  require(bands.size >= channels, "the image has too few channels");
  view.packed = cols.src_stride == view.pixel_bytes() &&
                (channels == 1 || (bands.size == 4 && bands.src_stride == 1));
  return view;
}

struct Input {
  Source source;
  Size size;
};

Input input_of(const Array& array, bool planar, int channels) {
  const View view = view_of(array, planar, channels);
  return {[view](const Rect& rect) { return view.cropped(rect); }, view.size};
}

// Reads a Jpeg or an array, which the caller must keep alive.
Input input_of(py::handle pixels, bool planar, int channels) {
  if (py::isinstance<Jpeg>(pixels)) {
    const Jpeg* jpeg = &pixels.cast<const Jpeg&>();
    require(jpeg->header->channels <= channels, "a colour JPEG cannot be read as grey");
    return {[jpeg, channels](const Rect& rect) { return jpeg->read(rect, channels); },
            jpeg->header->size};
  }
  Array array;
  require(array.read(pixels.ptr()), "expected a JPEG or an array");
  return input_of(array, planar, channels);
}

// Calls `render_one` for each index on the threads. Gives the indices of damaged JPEGs.
template <class Render>
std::vector<size_t> render_each(size_t count, const Target& target, const Render& render_one) {
  std::vector<char> damaged(count);
  std::vector<std::exception_ptr> errors(count);
  without_gil([&] {
    parallel_for(count, target.threads, [&](size_t i) {
      try {
        render_one(i);
      } catch (const std::runtime_error&) {
        damaged[i] = true;
      } catch (const std::exception&) {
        errors[i] = std::current_exception();
      }
    });
  });
  std::vector<size_t> indices;
  for (size_t i = 0; i < count; ++i) {
    if (errors[i]) std::rethrow_exception(errors[i]);
    if (damaged[i]) indices.push_back(i);
  }
  return indices;
}

// Reads a (C, H, W) array without gaps, whose channels are planes or are interleaved.
Destination destination_of(py::handle given, Size size, const Table& table, bool streaming) {
  Array array;
  require(array.read(given.ptr()) && array.dims.size() == 3, "expected a (C, H, W) array");
  const int64_t bands = array.dims[0].size, item = static_cast<int64_t>(table.item);
  require((bands == table.channels || (bands == 4 && table.channels == 3)) &&
              Size{array.dims[1].size, array.dims[2].size} == size &&
              array.bytes() == static_cast<size_t>(bands * size.height * size.width * item),
          "the destination has another shape or dtype");
  const auto has_strides = [&](std::array<int64_t, 3> strides) {
    for (size_t i = 0; i < 3; ++i) {
      if (array.dims[i].size > 1 && array.dims[i].src_stride != strides[i] * item) return false;
    }
    return true;
  };
  const bool interleaved = has_strides({1, size.width * bands, bands});
  require(interleaved || has_strides({size.height * size.width, size.width, 1}),
          "the destination has gaps");
  return table.writing_to(array.data, interleaved ? static_cast<size_t>(bands) : 1, streaming);
}

// Each job is a tuple of pixels, whether they are planar, their channels, operations, a Table and a
// destination. `batch_bytes` is the size of the batch that is being written. Gives the indices of
// damaged JPEGs.
std::vector<size_t> render_images(const py::tuple& jobs, size_t batch_bytes, const Target& target) {
  struct Job {
    Source source;
    Recipe recipe;
    Destination destination;
  };
  std::vector<Job> read;
  for (const py::handle each : jobs) {
    const auto job = each.cast<py::tuple>();
    const Table& table = job[4].cast<const Table&>();
    Input input = input_of(job[0], job[1].cast<bool>(), job[2].cast<int>());
    Recipe recipe{{}, input.size};
    for (const py::handle operation : job[3]) add_operation(recipe, operation.cast<py::tuple>());
    const Destination destination =
        destination_of(job[5], recipe.size, table, exceeds_cache(batch_bytes));
    read.push_back({std::move(input.source), std::move(recipe), destination});
  }
  return render_each(read.size(), target, [&](size_t i) {
    render(read[i].source, read[i].recipe, read[i].destination);
  });
}

// A program and a recipe for each row of a batch. While `draw` runs, no other thread may use it.
class ImagePlans {
 public:
  ImagePlans(std::vector<std::shared_ptr<Program>> programs, const Indices& chosen,
             const Indices& sizes)
      : programs_(std::move(programs)) {
    require(sizes.size() == 2 * chosen.size(), "expected a size for each row");
    require(!std::count(programs_.begin(), programs_.end(), nullptr), "expected programs");
    for (py::ssize_t row = 0; row < chosen.size(); ++row) {
      const auto program = static_cast<size_t>(chosen.data()[row]);
      require(program < programs_.size(), "no such program");
      rows_.push_back({program, {sizes.data()[2 * row], sizes.data()[2 * row + 1]}});
    }
  }

  // Plans every row. Gives the words used, or None if a row cannot be planned, or its
  // result differs in size from the first.
  std::optional<size_t> draw(const Numbers<uint32_t>& words,
                             const std::vector<Numbers<float>>& crops) {
    require(crops.size() == programs_.size(), "expected crops for each program");
    planned_.clear();
    Draws draws{words.data(), static_cast<size_t>(words.size()), nullptr};
    for (const Row& row : rows_) {
      const Program& program = *programs_[row.program];
      require(draws.used + program.most_words <= draws.count &&
                  static_cast<size_t>(crops[row.program].size()) ==
                      2 * program.rectangles * draws.count,
              "too few random numbers");
      draws.crops = crops[row.program].data();
      std::optional<PlannedImage> recipe = plan(program.steps, row.size, draws);
      if (!recipe || !(planned_.empty() || recipe->size == planned_[0].size)) return std::nullopt;
      planned_.push_back(std::move(*recipe));
    }
    return draws.used;
  }

  std::pair<int64_t, int64_t> size() const {
    return {planned_.at(0).size.height, planned_.at(0).size.width};
  }

  // Source i goes to row rows[i] of `batch`. Gives the i of each damaged JPEG.
  std::vector<size_t> render_rows(const std::variant<const Column*, py::tuple>& sources,
                                  bool planar, const Indices& rows, py::handle batch,
                                  bool channels_last, const Target& target) const {
    Array output;
    require(!planned_.empty() && planned_.size() == rows_.size() && output.read(batch.ptr()) &&
                output.contiguous(),
            "expected a plan for each row, and a contiguous batch");
    const size_t row_bytes = output.bytes() / rows_.size();
    std::vector<Source> readers;
    std::vector<size_t> places;
    const auto add_row = [&](const auto& pixels) {
      require(places.size() < static_cast<size_t>(rows.size()), "expected a row for each source");
      const Row& row =
          rows_.at(places.emplace_back(static_cast<size_t>(rows.data()[places.size()])));
      const Table& table = programs_[row.program]->table;
      const auto [height, width] = size();
      require(row_bytes == static_cast<size_t>(height * width * table.channels) * table.item,
              "the batch has rows of another size");
      Input input = input_of(pixels, planar, table.channels);
      require(input.size == row.size, "an image has changed its size");
      readers.push_back(std::move(input.source));
    };
    if (const auto* column = std::get_if<const Column*>(&sources)) {
      require(*column, "expected sources");
      (*column)->each([&](const Array& array) { add_row(array); });
    } else {
      for (const py::handle item : std::get<py::tuple>(sources)) add_row(item);
    }

    const bool streaming = exceeds_cache(output.bytes());
    return render_each(readers.size(), target, [&](size_t i) {
      const Table& table = programs_[rows_[places[i]].program]->table;
      const auto pixel_items = static_cast<size_t>(channels_last ? table.channels : 1);
      const PlannedImage& planned = planned_[places[i]];
      const Destination row =
          table.writing_to(output.data + places[i] * row_bytes, pixel_items, streaming);
      render(readers[i], planned, row);
      erase(planned, row);
    });
  }

 private:
  struct Row {
    size_t program;
    Size size;  // of its source
  };

  std::vector<std::shared_ptr<Program>> programs_;
  std::vector<Row> rows_;
  std::vector<PlannedImage> planned_;
};

}  // namespace

void bind_images(py::module_& module) {
  py::class_<Jpeg>(module, "Jpeg")
      .def_property_readonly("size",
                             [](const Jpeg& jpeg) {
                               return std::pair(jpeg.header->size.height, jpeg.header->size.width);
                             })
      .def_property_readonly("channels", [](const Jpeg& jpeg) { return jpeg.header->channels; })
      .def_property_readonly("has_metadata",
                             [](const Jpeg& jpeg) { return jpeg.header->has_metadata; })
      .def_property_readonly("plain_metadata", &Jpeg::plain_metadata)
      .def_property_readonly("held_bytes", &Jpeg::held_bytes)
      .def_property_readonly("contents", [](const Jpeg& jpeg) { return py::bytes(jpeg.bytes()); })
      .def_property_readonly("header", [](const Jpeg& jpeg) {
        return py::bytes(jpeg.bytes().data(), jpeg.header->length);
      });
  py::class_<Table>(module, "ImageTable")
      .def(py::init<std::string, int>())
      .def_readonly("keeps_values", &Table::keeps_values);
  py::class_<Program, std::shared_ptr<Program>>(module, "ImageProgram")
      .def(py::init(&make_program))
      .def_readonly("most_words", &Program::most_words);
  py::class_<ImagePlans>(module, "ImagePlans")
      .def(py::init<std::vector<std::shared_ptr<Program>>, const Indices&, const Indices&>())
      .def("draw", &ImagePlans::draw)
      .def("render", &ImagePlans::render_rows)
      .def_property_readonly("size", &ImagePlans::size);
  module.def("refusal_of", &refusal_of);
  module.def("read_jpegs", &read_jpegs);
  module.def("render_images", &render_images);
  module.def("jpeg_decoder", &jpeg_decoder);
}

}  // namespace fastcollate
