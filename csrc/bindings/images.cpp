#include "bindings/images.h"

#include <pybind11/numpy.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include <algorithm>
#include <variant>

#include "bindings/column.h"
#include "bindings/gil.h"
#include "bindings/output.h"
#include "core/copy/thread_pool.h"
#include "core/image/jpeg.h"
#include "core/image/render.h"

namespace fastcollate {
namespace {

using namespace image;

template <class T>
using Numbers = py::array_t<T, py::array::c_style>;

void require(bool condition, const char* message) {
  if (!condition) throw py::value_error(message);
}

struct Jpeg {
  py::object owner;  // of the bytes, unless they are `file`
  std::string file;
  std::string_view given;
  std::optional<JpegHeader> header;

  std::string_view bytes() const { return owner ? given : file; }
};

// For each path or `bytes`, a Jpeg, or None if `read_header` gives nothing.
py::list read_jpegs(const py::tuple& items, const Target& target) {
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
  without_gil([&] {
    parallel_for(jpegs.size(), target.threads, [&](size_t i) {
      Jpeg& jpeg = jpegs[i];
      try {
        if (!paths[i].empty()) jpeg.file = read_jpeg_file(paths[i]);
      } catch (const std::bad_alloc&) {
        return;
      }
      jpeg.header = read_header(jpeg.bytes());
      if (!jpeg.header || !jpeg.header->decodable) std::string().swap(jpeg.file);
    });
  });
  py::list found;
  for (Jpeg& jpeg : jpegs) found.append(jpeg.header ? py::cast(std::move(jpeg)) : py::none());
  return found;
}

// Some geometric steps, and then a table for each channel.
struct Program {
  std::vector<Step> steps;
  std::string table;
  int channels;

  size_t item() const { return table.size() / 256 / static_cast<size_t>(channels); }

  size_t most_words() const {
    size_t words = 0;
    for (const Step& step : steps) words += step.most_words();
    return words;
  }

  size_t crops() const {
    return static_cast<size_t>(std::count_if(steps.begin(), steps.end(), [](const Step& step) {
      return step.kind == Step::Kind::kRandomResizedCrop;
    }));
  }
};

// From a `Step` of _images/steps.py.
Step read_step(py::handle given) {
  const auto number = [&](const char* name) { return given.attr(name).cast<uint8_t>(); };
  const auto size = given.attr("size").cast<std::array<int32_t, 2>>();
  const auto padding = given.attr("padding").cast<std::array<int32_t, 4>>();
  return {static_cast<Step::Kind>(number("kind")),
          {size[0], size[1]},
          static_cast<Filter>(number("filter")),
          static_cast<Resizer>(number("resizer")),
          {padding[0], padding[1], padding[2], padding[3]},
          given.attr("pad_if_needed").cast<bool>(),
          static_cast<Border>(number("border")),
          given.attr("fill").cast<std::array<uint8_t, 3>>(),
          given.attr("probability").cast<float>(),
          given.attr("ratio").cast<std::array<double, 2>>()};
}

std::shared_ptr<Program> make_program(const py::sequence& steps, std::string table, int channels) {
  auto program = std::make_shared<Program>(Program{{}, std::move(table), channels});
  require(channels == 1 || channels == 3, "expected one channel or three");
  const size_t item = program->item();
  require((item == 1 || item == 2 || item == 4 || item == 8) &&
              item * 256 * channels == program->table.size(),
          "expected 256 values for each channel");
  for (const auto step : steps) program->steps.push_back(read_step(step));
  return program;
}

// (H, W), (H, W, C) or, with `planar`, (C, H, W). An unused fourth channel is allowed.
View view_of(const Array& array, bool planar, int channels) {
  const size_t rank = array.dims.size();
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

// A program and a geometry for each row of a batch. While `draw` runs, no other thread may use it.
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

  // Plans the next `count` rows. Gives the words used, or None if a row cannot be planned, or its
  // result differs in size from the first.
  std::optional<size_t> draw(size_t count, const Numbers<uint32_t>& words,
                             const std::vector<Numbers<float>>& crops) {
    require(count <= rows_.size() - planned_.size() && crops.size() == programs_.size(),
            "expected fewer rows, and crops for each program");
    Draws draws{words.data(), static_cast<size_t>(words.size()), nullptr};
    for (; count > 0; --count) {
      const Row& row = rows_[planned_.size()];
      const Program& program = *programs_[row.program];
      require(
          draws.used + program.most_words() <= draws.count &&
              static_cast<size_t>(crops[row.program].size()) == 2 * program.crops() * draws.count,
          "too few random numbers");
      draws.crops = crops[row.program].data();
      std::optional<Geometry> geometry = plan(program.steps, row.size, draws);
      if (!geometry || !(planned_.empty() || geometry->size == planned_[0].size))
        return std::nullopt;
      planned_.push_back(std::move(*geometry));
    }
    return draws.used;
  }

  std::pair<int64_t, int64_t> size() const {
    return {planned_.at(0).size.height, planned_.at(0).size.width};
  }

  // Source i goes to row rows[i] of `batch`. Gives the i of each that was damaged, or found no
  // memory.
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
    const auto next_row = [&](const auto& check) {
      require(places.size() < static_cast<size_t>(rows.size()), "expected a row for each source");
      const Row& row =
          rows_.at(places.emplace_back(static_cast<size_t>(rows.data()[places.size()])));
      const Program& program = *programs_[row.program];
      const auto [height, width] = size();
      require(row_bytes == static_cast<size_t>(height * width * program.channels) * program.item(),
              "the batch has rows of another size");
      require(check(program.channels) == row.size, "an image has changed its size");
    };
    if (const auto* column = std::get_if<const Column*>(&sources)) {
      require(*column, "expected sources");
      (*column)->each([&](const Array& array) {
        next_row([&](int channels) {
          const View view = view_of(array, planar, channels);
          readers.emplace_back([view](const Rect& rect) { return view.cropped(rect); });
          return view.size;
        });
      });
    } else {
      for (const py::handle item : std::get<py::tuple>(sources)) {
        const Jpeg* jpeg = &item.cast<const Jpeg&>();
        require(jpeg->header->decodable, "expected a decodable JPEG");
        next_row([&](int channels) {
          readers.emplace_back([jpeg, channels](const Rect& rect) {
            return decode(jpeg->bytes(), *jpeg->header, rect, channels);
          });
          return jpeg->header->size;
        });
      }
    }

    std::vector<char> failed(readers.size());
    const bool streaming = exceeds_cache(output.bytes());
    without_gil([&] {
      parallel_for(readers.size(), target.threads, [&](size_t i) {
        const Program& program = *programs_[rows_[places[i]].program];
        char* data = const_cast<char*>(output.data) + places[i] * row_bytes;
        try {
          render(readers[i], planned_[places[i]],
                 {data, channels_last, program.table.data(), program.item(), streaming});
        } catch (const std::exception&) {
          failed[i] = true;
        }
      });
    });
    std::vector<size_t> failures;
    for (size_t i = 0; i < failed.size(); ++i) {
      if (failed[i]) failures.push_back(i);
    }
    return failures;
  }

 private:
  struct Row {
    size_t program;
    Size size;  // of its source
  };

  std::vector<std::shared_ptr<Program>> programs_;
  std::vector<Row> rows_;
  std::vector<Geometry> planned_;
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
      .def_property_readonly("decodable", [](const Jpeg& jpeg) { return jpeg.header->decodable; });
  py::class_<Program, std::shared_ptr<Program>>(module, "ImageProgram")
      .def(py::init(&make_program))
      .def_property_readonly("most_words", &Program::most_words);
  py::class_<ImagePlans>(module, "ImagePlans")
      .def(py::init<std::vector<std::shared_ptr<Program>>, const Indices&, const Indices&>())
      .def("draw", &ImagePlans::draw)
      .def("render", &ImagePlans::render_rows)
      .def_property_readonly("size", &ImagePlans::size);
  module.def("read_jpegs", &read_jpegs);
  module.def("jpeg_decoder", &jpeg_decoder);
}

}  // namespace fastcollate
