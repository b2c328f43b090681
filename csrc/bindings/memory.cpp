#include "bindings/memory.h"

#include <pybind11/stl.h>

#include <cstring>
#include <optional>
#include <string_view>
#include <tuple>

#include "bindings/gil.h"
#include "bindings/output.h"
#include "core/memory/alias.h"

namespace fastcollate {
namespace {

using namespace py::literals;

// A Ticket, and the range within its slab.
using Message = std::tuple<int64_t, uint64_t, uint64_t, uint64_t, uint64_t, size_t, size_t, size_t,
                           size_t, size_t>;

Message message_for(const Ticket& ticket, size_t offset, size_t bytes) {
  const auto& [file, token, generation, capacity, slabs, index] = ticket;
  return {file.pid, file.handle, file.identity, token,  generation,
          capacity, slabs,       index,         offset, bytes};
}

// In Python, as pin_memory is given: None for Pinning::kWithLoader.
using PinFlag = std::optional<bool>;

PinFlag to_flag(Pinning pinning) {
  return pinning == Pinning::kWithLoader ? PinFlag() : pinning == Pinning::kAlways;
}

Pinning from_flag(PinFlag flag) {
  return !flag ? Pinning::kWithLoader : *flag ? Pinning::kAlways : Pinning::kNever;
}

py::object depart(uintptr_t address, size_t bytes) {
  const char* data = reinterpret_cast<const char*>(address);
  const auto [way, pin, ticket, offset] = Block::depart(data, bytes);
  if (way == Departure::kNotOurs) return py::none();
  if (way == Departure::kByValue) return py::make_tuple(py::bytes(data, bytes), to_flag(pin));
  return py::make_tuple(message_for(ticket, offset, bytes), to_flag(pin));
}

// A ticket for the tensor's storage, if that lies in a slab of this process.
std::optional<Message> lend(py::handle tensor) {
  const std::shared_ptr<Block> block = block_of(tensor);
  Slab* slab = block ? block->own_slab() : nullptr;
  if (!slab) return std::nullopt;
  return message_for(slab->send(), 0, block->size());
}

void recall(py::handle tensor) {
  const std::shared_ptr<Block> block = block_of(tensor);
  if (Slab* slab = block ? block->own_slab() : nullptr) slab->recall();
}

// The tensor's file, if that has only one slab. Valid while the tensor is.
const SlabFileView* slab_of(py::handle tensor) {
  const std::shared_ptr<Block> block = block_of(tensor);
  const SlabFileView* file = block ? block->slab_file() : nullptr;
  return file && file->slabs == 1 ? file : nullptr;
}

// The name of the slab that the tensor lies in, and the tensor's offset there. None also for a slab
// that will not be used again.
py::object find_slab(py::handle tensor) {
  const auto slab = slab_of(tensor);
  if (!slab || slab->header(0).retired) return py::none();
  const auto address = tensor.attr("data_ptr")().cast<uintptr_t>();
  return py::make_tuple(py::make_tuple(slab->address.pid, slab->header().token),
                        address - reinterpret_cast<uintptr_t>(slab->data));
}

void bind_alias(py::module_& module) {
  py::class_<Alias>(module, "Alias", py::buffer_protocol())
      .def(py::init([](py::handle tensor) {
        const auto slab = slab_of(tensor);
        if (!slab) throw py::value_error("the tensor does not lie in a slab");
        return std::make_unique<Alias>(*slab);
      }))
      .def("finished", &Alias::finished)
      .def_buffer([](const Alias& alias) {
        return py::buffer_info(reinterpret_cast<uint8_t*>(alias.data()),
                               static_cast<py::ssize_t>(alias.capacity()));
      });
}

py::object receive(const Message& message) {
  const auto& [pid, handle, identity, token, generation, capacity, slabs, index, start, size] =
      message;
  const Ticket ticket{{pid, handle, identity}, token, generation, capacity, slabs, index};
  const size_t offset = start, bytes = size;
  std::unique_ptr<Block> block;
  without_gil([&] { block = Block::receive(ticket, offset, bytes); });
  start_tending();
  return wrap(std::move(block), integer_dtype(1), {static_cast<int64_t>(bytes)}, true);
}

py::object from_bytes(const py::bytes& object, const Target& target) {
  const std::string_view bytes = object;
  const Output output =
      make_output(target, integer_dtype(1), {static_cast<int64_t>(bytes.size())}, true);
  Plan plan;
  plan.add_bytes(bytes.data(), 0, bytes.size());
  fill(output, plan, target);
  return output.tensor;
}

// Reused, allocated and unkept, in both pools. Its cost does not grow with them.
std::tuple<uint64_t, uint64_t, uint64_t> pool_counts() {
  const PoolStats a = pool_for(Place::kPrivate).stats(false),
                  b = pool_for(Place::kShared).stats(false);
  return {a.reused + b.reused, a.allocated + b.allocated, a.unkept + b.unkept};
}

py::dict pool_stats(bool shared) {
  const PoolStats stats = pool_for(shared ? Place::kShared : Place::kPrivate).stats();
  return py::dict("reused"_a = stats.reused, "allocated"_a = stats.allocated,
                  "unkept"_a = stats.unkept, "buffers"_a = stats.buffers,
                  "bytes_in_use"_a = stats.bytes_in_use, "bytes_idle"_a = stats.bytes_idle);
}

py::dict mapping_stats() {
  const MappingStats stats = slab_mappings().stats();
  return py::dict("mapped"_a = stats.mapped, "buffers"_a = stats.slabs,
                  "bytes_in_use"_a = stats.bytes_in_use, "bytes_idle"_a = stats.bytes_idle);
}

}  // namespace

void bind_memory(py::module_& module) {
  py::class_<Target>(module, "Target")
      .def(py::init([](int threads, bool shared, PinFlag pin_on_arrival, py::object allocate,
                       bool keeps_channels_last) {
             return Target{shared ? Place::kShared : Place::kPrivate, threads,
                           from_flag(pin_on_arrival), std::move(allocate), keeps_channels_last};
           }),
           "threads"_a, "shared"_a = false, "pin_on_arrival"_a = false, "allocate"_a = py::none(),
           "keeps_channels_last"_a = false)
      .def_readonly("keeps_channels_last", &Target::keeps_channels_last)
      .def("with_channels_last",
           [](Target target, bool keeps) {
             target.keeps_channels_last = keeps;
             return target;
           })
      .def_readonly("threads", &Target::threads)
      .def_readonly("allocate", &Target::allocate)
      .def_property_readonly("ordinary", [](const Target& target) {  // neither shared nor pinned
        return target.place == Place::kPrivate && target.allocate.is_none();
      });

  module.attr("SMALL_BYTES") = kSmallBytes;
  module.def("set_memory_limit", &set_memory_limit);
  module.def("make_room", [](size_t bytes) {
    bool room = false;
    without_gil([&] { room = make_room(bytes); });
    return room;
  });
  module.def("count_outside", [](int64_t bytes) {  // memory that is not in the pools, more or less
    bytes < 0 ? rank_ledger().remove(static_cast<size_t>(-bytes))
              : rank_ledger().add(static_cast<size_t>(bytes));
  });
  module.def("pool_counts", &pool_counts);
  module.def("mapped_files", [] { return slab_mappings().file_count(); });
  module.def("free_idle_memory", [] { without_gil(free_idle_memory); });
  module.def("forget_dead_workers", [] { without_gil([] { slab_mappings().forget_dead(); }); });
  module.def("pool_stats", &pool_stats);
  module.def("mapping_stats", &mapping_stats);
  module.def("can_share_files", &platform::can_share_files);
  module.def("depart", &depart);
  module.def("wait_for_idle", [](bool shared, size_t bytes, size_t count, double seconds) {
    BufferPool& pool = pool_for(shared ? Place::kShared : Place::kPrivate);
    bool idle = false;
    without_gil(
        [&] { idle = pool.wait_for_idle(bytes, count, std::chrono::duration<double>(seconds)); });
    return idle;
  });
  module.def("owns", [](py::handle tensor) { return block_of(tensor) != nullptr; });
  module.def("lend", &lend);
  module.def("recall", &recall);
  module.def("find_slab", &find_slab);
  bind_alias(module);
  module.def("receive", &receive);
  module.def("from_bytes", &from_bytes);
}

}  // namespace fastcollate
