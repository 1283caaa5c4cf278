// The traces of a compiled step. ../ferry/_compile.py takes its arguments and results apart.
#include <ferry/compile.h>

#include <iostream>

#include "python/bindings/bindings.h"

namespace ferry::python {
namespace {

using detail::StepCache;

/// `step` gives the tensors of its result, the result without them, and the numbers in that.
std::pair<List, nb::object> call_step(StepCache& cache, List tensors, std::string rest, const nb::callable& step,
                                      Profile* profile) {
  const auto traced = [&](const List& stand_ins) {
    const nb::gil_scoped_acquire gil;
    auto [results, form, numbers] = nb::cast<std::tuple<List, nb::object, std::vector<double>>>(step(stand_ins));
    return StepCache::Results{std::move(results), keep_for_library(form), {numbers.begin(), numbers.end()}};
  };
  StepCache::Results results = without_gil([&] {
    return cache.call({std::move(tensors), std::move(rest)}, std::cref(traced), profile);
  });
  return {std::move(results.tensors), *static_cast<const nb::object*>(results.rest.get())};
}

}  // namespace

void bind_compile(nb::module_& module) {
  nb::class_<Profile>(module, "Profile", "The kernels of one call, run one at a time. It prints as a table.")
      .def(nb::init<>())
      .def("save_chrome_trace", &Profile::save_chrome_trace, "path"_a, kNoGil)
      .def("__str__", printed<Profile>);

  nb::class_<StepCache>(module, "StepCache")
      .def(
          "__init__",
          [](StepCache* self, std::size_t cache_size, bool log, bool check, std::optional<std::size_t> memory_budget) {
            new (self) StepCache({cache_size, log ? &std::cerr : nullptr, check, memory_budget});
          },
          "cache_size"_a, "log"_a, "check"_a, "memory_budget"_a.none())
      .def_static("stands_aside", StepCache::stands_aside)
      .def("call", call_step, "tensors"_a, "rest"_a, "step"_a, "profile"_a.none())
      .def("traces", &StepCache::traces, kNoGil);
}

}  // namespace ferry::python
