// Groups, meshes and placements, and the collectives that the table lacks because they take those.
#include <ferry/comm.h>
#include <ferry/fingerprint.h>

#include "engine/tensor/check.h"
#include "python/bindings/bindings.h"

namespace ferry::python {
namespace {

using comm::Group;
using comm::Mesh;
using comm::Placement;

constexpr const char* kEquals = "def __eq__(self, other: object, /) -> bool";

/// Such a class is a value that never changes.
template <class T>
nb::class_<T> value_class(nb::module_& module, const char* name, const char* doc) {
  return nb::class_<T>(module, name, doc)
      .def(
          "__eq__", [](const T& self, const T& other) { return self == other; }, nb::is_operator(), nb::sig(kEquals))
      .def("__hash__", [](const T& self) { return std::hash<std::string>()(printed(self)); })
      .def("__deepcopy__", [](const T& self, nb::handle /*memo*/) { return self; })
      .def("__repr__", printed<T>, kNoGil);
}

std::optional<comm::TransportKind> transport_named(const std::optional<std::string>& name) {
  if (!name) return std::nullopt;
  if (name == "copies") return comm::TransportKind::copies;
  if (name == "nccl") return comm::TransportKind::nccl;
  fail("Group", "the transport is \"", *name, "\"; use \"copies\" or \"nccl\", or None to have it chosen");
}

void bind_group(nb::module_& module) {
  value_class<Group>(module, "Group", "An ordered list of ranks, each with a device. It can be given for a device.")
      .def(
          "__init__",
          [](Group* self, const std::vector<Place>& devices, int logical_ranks, bool round_terms,
             const std::optional<std::string>& transport) {
            new (self) Group(devices_of(devices), {transport_named(transport), round_terms, logical_ranks});
          },
          "devices"_a, nb::kw_only(), "logical_ranks"_a = 0, "round_terms"_a = false, "transport"_a = nb::none(),
          kNoGil, "With `logical_ranks`, results have the same bits on any number of devices up to that one.")
      .def("size", &Group::size)
      .def("ranks", &Group::ranks, "Those that this process owns.")
      .def("devices", &Group::devices, nb::rv_policy::copy, "Of the ranks that this process owns.")
      .def("rank", &Group::rank, "For a process that owns one rank.")
      .def("device", &Group::device, "For a process that owns one rank.")
      .def("subgroup", &Group::subgroup, "ranks"_a, kNoGil, "The given ranks, numbered from 0 in that order.");

  module
      .def(
          "world",
          [](std::optional<int> communicator, const std::vector<Place>& devices, int logical_ranks, bool round_terms) {
            const comm::WorldOptions options{devices_of(devices), round_terms, logical_ranks};
            return communicator ? comm::from_mpi(*communicator, options) : comm::world(options);
          },
          "communicator"_a.none(), "devices"_a, "logical_ranks"_a, "round_terms"_a, kNoGil)
      .def("set_timeout", comm::set_timeout, "seconds"_a, "How long this process waits for another before it raises.")
      .def("timeout", comm::timeout)
      .def("set_agreement_interval", comm::set_agreement_interval, "calls"_a,
           "After how many collectives the processes compare their calls.");
}

void bind_mesh(nb::module_& module) {
  value_class<Mesh>(module, "Mesh", "A group with named axes. It can be given for a device.")
      .def(
          "__init__",
          [](Mesh* self, const Group& group, const nb::dict& sizes) {
            std::vector<Mesh::Axis> axes;
            for (const auto [name, size] : sizes)
              axes.push_back({nb::str(name).c_str(), static_cast<int>(nb::int_(size))});
            new (self) Mesh(without_gil([&] { return Mesh(group, std::move(axes)); }));
          },
          "group"_a, "axes"_a, nb::sig("def __init__(self, group: Group, axes: dict[str, int]) -> None"),
          "The ranks fill it in row-major order. One size may be -1.")
      .def("group", &Mesh::group, nb::rv_policy::copy)
      .def("__getitem__", &Mesh::operator[], kNoGil, "An axis, which goes wherever a group does.")
      .def("flatten", &Mesh::flatten, "axes"_a, kNoGil, "Several axes as one.")
      .def("slice", &Mesh::slice, "axis"_a, "index"_a, kNoGil, "The other axes, at `index` along this one.");

  value_class<Placement>(module, "Placement", "How a tensor lies on the ranks of a group or of an axis.")
      .def_static("replicated", Placement::replicated, "Each rank holds all of it.")
      .def_static("split", Placement::split, "dim"_a, "Each rank holds a share of `dim`.")
      .def_static("partial", Placement::partial, "It is the sum of what the ranks hold.");
}

void bind_placing(nb::module_& module) {
  using Placements = std::vector<Placement>;
  module
      .def("distribute", nb::overload_cast<const Tensor&, const Group&, const Placement&>(comm::distribute), "input"_a,
           "group"_a, "placement"_a, kNoGil, "The tensor, laid out so.")
      .def("distribute", nb::overload_cast<const Tensor&, const Mesh&, const Placements&>(comm::distribute), "input"_a,
           "mesh"_a, "placements"_a, kNoGil)
      .def("from_local", nb::overload_cast<const List&, const Group&, const Placement&>(comm::from_local), "pieces"_a,
           "group"_a, "placement"_a, kNoGil, "A tensor from a piece for each rank that this process owns.")
      .def("from_local", nb::overload_cast<const List&, const Mesh&, const Placements&>(comm::from_local), "pieces"_a,
           "mesh"_a, "placements"_a, kNoGil)
      .def("group_of", comm::group_of, "input"_a, kNoGil, "None for a plain tensor.")
      .def("placement_of", comm::placement_of, "input"_a, kNoGil, "Replicated for a plain tensor.")
      .def("placements_of", comm::placements_of, "input"_a, kNoGil, "One for each axis of the tensor's mesh.")
      .def("fingerprint", nb::overload_cast<const Tensor&>(comm::fingerprint), "input"_a, kNoGil,
           "16 hexadecimal digits that stand for every bit of the values, wherever they lie.")
      .def("fingerprint", nb::overload_cast<const StateDict&>(comm::fingerprint), "state"_a, kNoGil);
}

}  // namespace

void bind_groups(nb::module_& module) {
  bind_group(module);
  bind_mesh(module);
}

void bind_collectives(nb::module_& module) {
  using Devices = std::vector<Device>;
  bind_placing(module);
  module.def("broadcast_to_devices", nb::overload_cast<const Tensor&, const Devices&>(comm::broadcast), kNoGil)
      .def("scatter_to_devices", nb::overload_cast<const Tensor&, const Devices&, int64_t>(comm::scatter), kNoGil)
      .def("gather_on_device", nb::overload_cast<const List&, const Device&, int64_t>(comm::gather), kNoGil)
      .def("reduce_add_on_device", nb::overload_cast<const List&, const Device&>(comm::reduce_add), kNoGil);
}

}  // namespace ferry::python
