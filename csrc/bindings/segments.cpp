#include "bindings/segments.h"

#include <algorithm>
#include <cstdint>
#include <new>

#include "bindings/column.h"
#include "bindings/output.h"

namespace fastcollate {
namespace {

int64_t total_of(const Indices& lengths) {
  int64_t total = 0;
  const int64_t* length = lengths.data();
  for (py::ssize_t i = 0, count = lengths.size(); i < count; ++i) {
    if (length[i] < 0) throw py::value_error("a length is negative");
    if (length[i] > INT64_MAX - total) throw std::bad_alloc();
    total += length[i];
  }
  return total;
}

// Returns an int64 vector with an element for each of the segments', which `write` fills in.
template <class Write>
py::object for_each_segment(const Indices& lengths, const Target& target, const Write& write) {
  const Output output = make_output(target, int64_dtype(), {total_of(lengths)});
  auto* out = reinterpret_cast<int64_t*>(output.data);
  const int64_t* length = lengths.data();
  for (py::ssize_t i = 0, count = lengths.size(); i < count; ++i) {
    write(out, out + length[i], static_cast<int64_t>(i));
    out += length[i];
  }
  return output.tensor;
}

// Returns the number of the segment that each element is in.
py::object segment_numbers(const Indices& lengths, const Target& target) {
  return for_each_segment(lengths, target, [](int64_t* begin, int64_t* end, int64_t number) {
    std::fill(begin, end, number);
  });
}

// Returns each element's position in its segment, counted from `first`.
py::object segment_positions(const Indices& lengths, int64_t first, const Target& target) {
  return for_each_segment(lengths, target, [first](int64_t* begin, int64_t* end, int64_t) {
    auto position = static_cast<uint64_t>(first);
    while (begin != end) *begin++ = static_cast<int64_t>(position++);
  });
}

// Returns where each segment starts, and then where the last one ends.
py::object segment_bounds(const Indices& lengths, const Target& target) {
  const auto count = static_cast<int64_t>(lengths.size());
  const Output output = make_output(target, int64_dtype(), {count + 1});
  auto* out = reinterpret_cast<int64_t*>(output.data);
  const int64_t* length = lengths.data();
  uint64_t end = 0;  // wraps around as torch's cumsum does
  out[0] = 0;
  for (int64_t i = 0; i < count; ++i) {
    end += static_cast<uint64_t>(length[i]);
    out[i + 1] = static_cast<int64_t>(end);
  }
  return output.tensor;
}

// Reads a new batch of integers that these segments make up along `axis`.
Array segmented(py::handle batch, size_t axis, const Indices& lengths) {
  Array array;
  if (!array.read(batch.ptr()) || !array.contiguous() || array.swapped ||
      (array.dtype != &int64_dtype() && array.dtype != &integer_dtype(4)) ||
      axis >= array.dims.size() || array.dims[axis].size != total_of(lengths)) {
    throw py::value_error("expected contiguous int32 or int64 that the segments make up");
  }
  return array;
}

template <class Unsigned>
void shift(const Array& array, size_t axis, const Indices& lengths, const Indices& steps) {
  int64_t outer = 1, inner = 1;
  for (size_t d = 0; d < array.dims.size(); ++d) {
    if (d != axis) (d < axis ? outer : inner) *= array.dims[d].size;
  }
  auto* value = reinterpret_cast<Unsigned*>(const_cast<char*>(array.data));
  const int64_t *length = lengths.data(), *step = steps.data();
  const py::ssize_t count = lengths.size();
  while (outer-- > 0) {
    Unsigned sum = 0;
    for (py::ssize_t i = 0; i < count; ++i) {
      for (const Unsigned* end = value + length[i] * inner; value != end; ++value) *value += sum;
      sum += static_cast<Unsigned>(step[i]);
    }
  }
}

// Adds to each segment, in place, the sum of the steps of the segments before it.
void shift_segments(py::handle batch, size_t axis, const Indices& lengths, const Indices& steps) {
  if (steps.size() != lengths.size()) throw py::value_error("expected a step for each segment");
  const Array array = segmented(batch, axis, lengths);
  (array.dtype->size == 8 ? shift<uint64_t> : shift<uint32_t>)(array, axis, lengths, steps);
}

// Overwrites the first element of each segment of an int64 vector that has one.
void mark_segments(py::handle batch, const Indices& lengths, int64_t mark) {
  const Array array = segmented(batch, 0, lengths);
  if (array.dims.size() != 1 || array.dtype->size != 8) {
    throw py::value_error("expected a vector of int64");
  }
  auto* value = reinterpret_cast<int64_t*>(const_cast<char*>(array.data));
  const int64_t* length = lengths.data();
  for (py::ssize_t i = 0, count = lengths.size(); i < count; value += length[i++]) {
    if (length[i] > 0) *value = mark;
  }
}

}  // namespace

void bind_segments(py::module_& module) {
  module.def("segment_numbers", &segment_numbers);
  module.def("segment_positions", &segment_positions);
  module.def("segment_bounds", &segment_bounds);
  module.def("shift_segments", &shift_segments);
  module.def("mark_segments", &mark_segments);
}

}  // namespace fastcollate
