// Dtypes, devices and their memory.
#include <ferry/host.h>

#include "python/bindings/bindings.h"

namespace ferry::python {
namespace {

/// PyTorch spells out the letters before the width: "bf16" is "bfloat16".
std::string pytorch_name(DType dtype) {
  if (dtype == DType::f8_e4m3) return "float8_e4m3fn";
  const std::string name(to_string(dtype));
  for (const auto& [ours, theirs] : {std::pair{"bf", "bfloat"}, {"f", "float"}, {"i", "int"}, {"u", "uint"}}) {
    if (name.starts_with(ours)) return theirs + name.substr(std::string_view(ours).size());
  }
  return name;
}

void bind_dtype(nb::module_& module) {
  nb::enum_<DType> dtypes(module, "dtype", "The type of a tensor's elements.");
  for (int i = 0; i < detail::kDTypeCount; ++i) {
    dtypes.value(pytorch_name(static_cast<DType>(i)).c_str(), static_cast<DType>(i));
  }
  const auto qualified = [](DType dtype) { return "ferry." + pytorch_name(dtype); };
  dtypes.def("__repr__", qualified)
      .def("__str__", qualified)
      .def_prop_ro("is_floating_point", [](DType dtype) { return is_floating(dtype); })
      .def_prop_ro("itemsize", [](DType dtype) { return itemsize(dtype); });
  module.def("promote_types", [](DType a, DType b) { return promote_types(a, b); });
}

void bind_memory(nb::module_& module) {
  nb::class_<MemoryStats>(module, "MemoryStats", "Bytes that are live, were live at most, and are live or cached.")
      .def_ro("live_bytes", &MemoryStats::live_bytes)
      .def_ro("peak_bytes", &MemoryStats::peak_bytes)
      .def_ro("reserved_bytes", &MemoryStats::reserved_bytes);

  const auto of_device = [&]<class Result>(const char* name, Result (*call)(const Device&), const char* doc) {
    module.def(
        name, [call](const Place& place) { return call(device_of(place)); }, "device"_a, kNoGil, doc);
  };
  of_device("describe", describe, "The hardware behind a device.");
  of_device("synchronize", synchronize, "Waits for the device's queued work, and raises what that has found.");
  of_device("memory_stats", memory_stats, "How much of a device's memory ferry uses.");
  of_device("reset_peak_memory", reset_peak_memory, "Starts `peak_bytes` again from what is live.");
  of_device("empty_cache", empty_cache, "Gives the device's cached memory back to the system.");
  module.def(
      "set_memory_limit",
      [](const Place& place, std::optional<std::size_t> bytes) { set_memory_limit(device_of(place), bytes); },
      "device"_a, "bytes"_a.none(), kNoGil, "Caps the live bytes of a device. None lifts the cap.");
}

}  // namespace

Device device_of(const Place& place) {
  return std::visit([](const auto& given) { return Device(given); }, place);
}

std::optional<Device> device_of(const std::optional<Place>& place) {
  return place ? std::optional(device_of(*place)) : std::nullopt;
}

std::vector<Device> devices_of(const std::vector<Place>& places) {
  std::vector<Device> devices;
  for (const Place& place : places) devices.push_back(device_of(place));
  return devices;
}

void bind_devices(nb::module_& module) {
  bind_dtype(module);
  nb::class_<Device>(module, "device", "Where a tensor lives: \"cpu\", \"cpu:1\", \"cuda:0\", a group or a mesh.")
      .def(
          "__init__", [](Device* self, const Place& place) { new (self) Device(device_of(place)); }, "device"_a)
      .def(
          "__init__",
          [](Device* self, const std::string& type, int index) {
            new (self) Device(type + ':' + std::to_string(index));
          },
          "type"_a, "index"_a)
      .def_prop_ro("type", [](const Device& self) { return self.is_cuda() ? "cuda" : "cpu"; })
      .def_prop_ro("index", &Device::index)
      .def_prop_ro("is_group", &Device::is_group)
      .def("__eq__", &Device::operator==, nb::is_operator(), nb::sig("def __eq__(self, other: object, /) -> bool"))
      .def("__hash__", [](const Device& self) { return std::hash<std::string>()(to_string(self)); })
      .def("__str__", printed<Device>)
      .def("__repr__", [](const Device& self) { return "device('" + to_string(self) + "')"; })
      .def("__deepcopy__", [](const Device& self, nb::handle /*memo*/) { return self; })
      .def("__reduce__",
           [](const Device& self) { return nb::make_tuple(nb::type<Device>(), std::tuple(to_string(self))); });
  module.def("cuda_device_count", cuda_device_count, kNoGil);
  bind_memory(module);
}

}  // namespace ferry::python
