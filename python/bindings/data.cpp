// The loader, over tensors or over Python's functions. ../ferry/data.py turns samples into lists of tensors.
#include "python/bindings/data.h"

#include "python/bindings/bindings.h"

namespace ferry::python {
namespace {

using data::Loader;
using data::LoaderOptions;
using data::Sample;
using Collate = std::function<data::Batch(const std::vector<Sample>&)>;
using Next = std::function<std::optional<Sample>()>;

thread_local bool has_served_loader = false;

/// `function`, for a loader's workers to call. Python's BadSample becomes the library's, which they can skip.
template <class Result, class... Arguments>
std::function<Result(Arguments...)> for_workers(std::function<Result(Arguments...)> function) {
  return [function = std::move(function)](Arguments... arguments) {
    has_served_loader = true;
    try {
      return function(arguments...);
    } catch (const nb::python_error& error) {
      const nb::gil_scoped_acquire gil;
      if (!error.matches(nb::module_::import_("ferry._core").attr("BadSample"))) throw;
      throw data::BadSample(nb::str(error.value()).c_str());
    }
  };
}

Collate for_workers_if_any(const std::optional<Collate>& collate) {
  return collate ? for_workers(*collate) : Collate();
}

std::unique_ptr<LoaderObject> over_tensors(const List& tensors, const LoaderOptions& options) {
  return std::make_unique<LoaderObject>(Loader(tensors, options));
}

std::unique_ptr<LoaderObject> over_samples(int64_t size, const std::function<Sample(int64_t)>& get,
                                           const std::optional<Collate>& collate, const LoaderOptions& options) {
  const data::Dataset dataset{.size = size, .get = for_workers(get), .collate = for_workers_if_any(collate)};
  return std::make_unique<LoaderObject>(Loader(dataset, options));
}

std::unique_ptr<LoaderObject> over_stream(const std::function<Next()>& open, const std::optional<Collate>& collate,
                                          const LoaderOptions& options) {
  using Stream = data::IterableDataset;
  const auto from_start = [open = for_workers(open)](int64_t /*epoch*/, const Stream::Cursor& /*cursor*/) {
    return [next = for_workers(open())](Stream::Cursor& /*cursor*/) { return next(); };
  };
  return std::make_unique<LoaderObject>(
      Loader(Stream{.open = from_start, .collate = for_workers_if_any(collate)}, options));
}

/// One `for` over a loader.
struct Loop {
  std::optional<data::Batch> next() {
    if (at) {
      ++*at;
    } else {
      at = loader->begin();
    }
    return *at == loader->end() ? std::nullopt : std::optional(**at);
  }

  Loader* loader;
  std::optional<Loader::Iterator> at = {};
};

}  // namespace

LoaderObject::~LoaderObject() {
  const auto destroy = [](void* loader) {
    without_gil([&] { delete static_cast<Loader*>(loader); });
    return 0;
  };
  // The cycle collector may run on a worker, which cannot wait for itself. The main thread then does it.
  if (has_served_loader && Py_AddPendingCall(destroy, loader_.get()) == 0) {
    [[maybe_unused]] const Loader* handed_over = loader_.release();
  } else {
    destroy(loader_.release());
  }
}

void bind_data(nb::module_& module) {
  nb::class_<LoaderOptions>(module, "LoaderOptions")
      .def(nb::init<>())
      .def_rw("batch_size", &LoaderOptions::batch_size)
      .def_rw("shuffle", &LoaderOptions::shuffle)
      .def_rw("seed", &LoaderOptions::seed)
      .def_rw("device", &LoaderOptions::device, nb::for_setter(nb::arg("device").none()))
      .def_rw("drop_last", &LoaderOptions::drop_last)
      .def_rw("prefetch", &LoaderOptions::prefetch)
      .def_rw("batch_dim", &LoaderOptions::batch_dim)
      .def_rw("num_workers", &LoaderOptions::num_workers)
      .def_rw("skip_bad_samples", &LoaderOptions::skip_bad_samples);

  nb::class_<Loop>(module, "Loop").def("next", &Loop::next, kNoGil);
  nb::class_<LoaderObject>(module, "Loader")
      .def_static("over_tensors", over_tensors, kNoGil)
      .def_static("over_samples", over_samples, "size"_a, "get"_a, "collate"_a.none(), "options"_a, kNoGil)
      .def_static("over_stream", over_stream, "open"_a, "collate"_a.none(), "options"_a, kNoGil)
      .def(
          "loop", [](const LoaderObject& self) { return Loop{&self.get()}; }, nb::keep_alive<0, 1>())
      .def("size", [](const LoaderObject& self) { return self.get().size(); })
      .def("epoch", [](const LoaderObject& self) { return self.get().epoch(); })
      .def("skipped", [](const LoaderObject& self) { return self.get().skipped(); })
      .def(
          "set_epoch", [](const LoaderObject& self, int64_t epoch) { self.get().set_epoch(epoch); }, kNoGil)
      .def(
          "state_dict", [](const LoaderObject& self) { return self.get().state_dict(); }, kNoGil)
      .def(
          "load_state_dict",
          [](const LoaderObject& self, const StateDict& state) { self.get().load_state_dict(state); }, kNoGil);
}

}  // namespace ferry::python
