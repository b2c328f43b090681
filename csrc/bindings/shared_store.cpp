#include "bindings/shared_store.h"

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <cstring>
#include <optional>
#include <tuple>

#include "bindings/gil.h"
#include "core/memory/shared_store.h"

namespace fastcollate {
namespace {

namespace py = pybind11;
using Address = std::tuple<int64_t, uint64_t, uint64_t>;

SharedStore::Key key_of(std::string_view digest) {
  SharedStore::Key key;
  if (digest.size() != sizeof key) throw py::value_error("expected a key of 16 bytes");
  std::memcpy(key.data(), digest.data(), sizeof key);
  return key;
}

// The array keeps the store mapped.
py::array array_over(const char* data, size_t bytes, py::handle store) {
  return py::array_t<uint8_t>(static_cast<py::ssize_t>(bytes),
                              reinterpret_cast<const uint8_t*>(data), store);
}

std::unique_ptr<SharedStore> make_store(size_t bytes, const std::optional<Address>& address) {
  if (!address) return std::make_unique<SharedStore>(bytes);
  const auto [pid, handle, identity] = *address;
  return std::make_unique<SharedStore>(bytes, platform::FileAddress{pid, handle, identity});
}

py::object find(const py::object& self, std::string_view key) {
  const std::string_view found = self.cast<const SharedStore&>().find(key_of(key));
  if (!found.data()) return py::none();
  const py::array array = array_over(found.data(), found.size(), self);
  array.attr("setflags")(false);
  return array;
}

// Has `fill` write the entry, and publishes it unless that raises. Gives false if there is no room.
bool add(const py::object& self, std::string_view digest, size_t bytes, const py::function& fill) {
  SharedStore& store = self.cast<SharedStore&>();
  const SharedStore::Key key = key_of(digest);
  char* room = nullptr;
  without_gil([&] { room = store.claim(key, bytes); });
  if (!room) return false;
  fill(array_over(room, bytes, self));
  store.publish(room);
  return true;
}

}  // namespace

void bind_shared_store(py::module_& module) {
  py::class_<SharedStore>(module, "SharedStore")
      .def(py::init(&make_store))
      .def_property_readonly("address",
                             [](const SharedStore& store) {
                               const auto& [pid, handle, identity] = store.address();
                               return Address{pid, handle, identity};
                             })
      .def("counts",
           [](const SharedStore& store) {
             return std::tuple(store.hits().load(), store.misses().load(), store.used());
           })
      .def("count", [](const SharedStore& store,
                       bool is_hit) { ++(is_hit ? store.hits() : store.misses()); })
      .def("find", &find)
      .def("add", &add)
      .attr("LEAST_BYTES") = SharedStore::kLeastBytes;
}

}  // namespace fastcollate
