// The scopes of a thread, and the calls that take a function: custom derivatives, checks and transforms.
#include <ferry/autograd.h>
#include <ferry/comm.h>
#include <ferry/deferred.h>
#include <ferry/precision.h>
#include <ferry/recompute.h>
#include <ferry/transforms.h>

#include "engine/dispatch/stages/built_in.h"
#include "python/bindings/bindings.h"

namespace ferry::python {
namespace {

using ListFunction = std::function<List(const List&)>;

/// One of C++'s scopes, which a `with` block closes.
struct Scope {
  std::shared_ptr<void> held;
};

template <class Kind, class... Arguments>
Scope open_scope(Arguments... arguments) {
  return {std::make_shared<Kind>(arguments...)};
}

void bind_scopes(nb::module_& module) {
  nb::class_<Scope>(module, "Scope").def("close", [](Scope& self) { self.held.reset(); });
  module.def("open_grad_mode", open_scope<GradMode, bool>)
      .def(
          "open_autocast",
          [](std::optional<DType> dtype, bool fp8) { return open_scope<Autocast>(dtype, AutocastOptions{fp8}); },
          "dtype"_a.none(), "fp8"_a)
      .def("open_allow_tf32", open_scope<AllowTf32, bool>)
      .def("open_deterministic", open_scope<Deterministic, bool>)
      .def("open_detect_anomaly", open_scope<DetectAnomaly>)
      .def("set_grad_enabled", set_grad_enabled)
      .def("is_grad_enabled", is_grad_enabled, "Whether the calling thread records ops for backward.")
      .def("autocast_dtype", autocast_dtype, "None where autocast is off.")
      .def("is_tf32_allowed", is_tf32_allowed, "Whether the calling thread is in an `allow_tf32` block.")
      .def("is_deterministic", is_deterministic, "Whether the calling thread is in a `deterministic` block.");
}

/// What is wrong, or nothing.
std::optional<std::string> check_gradients(const ListFunction& function, const List& inputs,
                                           const std::optional<comm::Group>& group, int order, double eps, double atol,
                                           double rtol) {
  const GradcheckOptions options{order, eps, atol, rtol};
  const GradcheckReport report =
      group ? comm::gradcheck(function, inputs, *group, options) : detail::gradcheck(function, inputs, options);
  return report.ok ? std::nullopt : std::optional(printed(report));
}

List map_over(const ListFunction& function, const std::vector<List>& arguments,
              std::vector<std::optional<int64_t>> in_dims, std::vector<std::optional<int64_t>> out_dims,
              VmapRandomness randomness) {
  return detail::flat_vmap(function, arguments, {std::move(in_dims), std::move(out_dims), randomness});
}

}  // namespace

void bind_autograd(nb::module_& module) {
  bind_scopes(module);
  nb::enum_<VmapRandomness>(module, "VmapRandomness")
      .value("error", VmapRandomness::error)
      .value("same", VmapRandomness::same)
      .value("different", VmapRandomness::different);
  module
      .def(
          "apply_function",
          [](std::string name, ListFunction forward, decltype(Function::backward) backward, const List& inputs) {
            return Function{std::move(name), std::move(forward), std::move(backward)}(inputs);
          },
          kNoGil)
      .def(
          "recompute", [](const ListFunction& function, const List& inputs) { return checkpoint(function, inputs); },
          kNoGil)
      .def("gradcheck", check_gradients, "function"_a, "inputs"_a, "group"_a.none(), "order"_a, "eps"_a, "atol"_a,
           "rtol"_a, kNoGil)
      .def("jvp", detail::flat_jvp, kNoGil)
      .def("vmap", map_over, kNoGil)
      .def("run_deferred", detail::run_deferred, kNoGil)
      .def("tape_to_text", tape_to_text, "output"_a, kNoGil, "The recorded ops that `output` depends on, one a line.")
      .def("tape_to_dot", tape_to_dot, "output"_a, kNoGil, "The same as a Graphviz graph, coloured by device.");
}

}  // namespace ferry::python
