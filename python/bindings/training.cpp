// Optimizers, schedules, loss scaling and checkpoints. The table makes the optimizers.
#include <ferry/checkpoint.h>
#include <ferry/grad_scaler.h>
#include <ferry/schedule.h>

#include "python/bindings/bindings.h"
#include "python/bindings/data.h"

namespace ferry::python {
namespace {

using optim::LRScheduler;
using optim::Optimizer;

template <class T>
nb::class_<T> stateful_class(nb::module_& module, const char* name) {
  return nb::class_<T>(module, name)
      .def("state_dict", &T::state_dict, kNoGil)
      .def("load_state_dict", &T::load_state_dict, kNoGil);
}

void bind_optimizer(nb::module_& module) {
  stateful_class<Optimizer>(module, "Optimizer")
      .def("step", &Optimizer::step, kNoGil)
      .def("zero_grad", &Optimizer::zero_grad, kNoGil)
      .def("lr", &Optimizer::lr)
      .def("set_lr", nb::overload_cast<double, std::size_t>(&Optimizer::set_lr), kNoGil)
      .def(
          "add_param_group",
          [](Optimizer& self, const List& parameters, double lr, double weight_decay) {
            return self.add_param_group(parameters, {lr, weight_decay});
          },
          kNoGil);
}

template <class Kind>
std::unique_ptr<LRScheduler> schedule(Kind made) {
  return std::make_unique<Kind>(std::move(made));
}

/// Each refers to its optimizer, which the Python class keeps.
void bind_schedules(nb::module_& module) {
  stateful_class<LRScheduler>(module, "LRScheduler")
      .def("step", &LRScheduler::step, kNoGil)
      .def("step_count", &LRScheduler::step_count)
      .def_static(
          "by_lambda",
          [](Optimizer& optimizer, const std::function<double(int64_t)>& factor) {
            return schedule(optim::LambdaLR(optimizer, factor));
          },
          kNoGil)
      .def_static(
          "by_steps",
          [](Optimizer& optimizer, int64_t step_size, double gamma, int64_t warmup_steps) {
            return schedule(optim::StepLR(optimizer, {step_size, gamma, warmup_steps}));
          },
          kNoGil)
      .def_static(
          "by_cosine",
          [](Optimizer& optimizer, int64_t steps, double eta_min, int64_t warmup_steps) {
            return schedule(optim::CosineAnnealingLR(optimizer, {steps, eta_min, warmup_steps}));
          },
          kNoGil)
      .def_static(
          "by_line",
          [](Optimizer& optimizer, double start_factor, double end_factor, int64_t steps, int64_t warmup_steps) {
            return schedule(optim::LinearLR(optimizer, {start_factor, end_factor, steps, warmup_steps}));
          },
          kNoGil);
}

void bind_scaler(nb::module_& module) {
  stateful_class<GradScaler>(module, "GradScaler")
      .def("__init__",
           [](GradScaler* self, double init_scale, double growth_factor, double backoff_factor, int64_t growth_interval,
              bool enabled) {
             new (self) GradScaler({init_scale, growth_factor, backoff_factor, growth_interval, enabled});
           })
      .def("scale", &GradScaler::scale, kNoGil)
      .def("unscale_", &GradScaler::unscale_, kNoGil)
      .def("step", &GradScaler::step, kNoGil)
      .def("update", &GradScaler::update, kNoGil)
      .def("get_scale", &GradScaler::get_scale, kNoGil);
}

/// Any Python object with the two methods.
struct OwnState {
  std::function<StateDict()> state_dict;
  std::function<void(const StateDict&)> load_state_dict;
};

/// A step count or the like, which a load overwrites.
struct Number {
  std::variant<int64_t, double> value;
};

using Part = std::variant<nn::Module*, Optimizer*, LRScheduler*, GradScaler*, LoaderObject*, OwnState*, Number*>;
using Parts = std::vector<std::pair<std::string, Part>>;

CheckpointParts parts_of(const Parts& given) {
  CheckpointParts parts;
  for (const auto& named : given) {
    const auto add = [&](auto& part) { parts.emplace_back(named.first, part); };
    std::visit(
        [&]<class T>(T* part) {
          if constexpr (std::is_same_v<T, LoaderObject>) {
            add(part->get());
          } else if constexpr (std::is_same_v<T, Number>) {
            std::visit(add, part->value);
          } else {
            add(*part);
          }
        },
        named.second);
  }
  return parts;
}

void bind_checkpoints(nb::module_& module) {
  nb::class_<OwnState>(module, "OwnState")
      .def(nb::init<std::function<StateDict()>, std::function<void(const StateDict&)>>());
  nb::class_<Number>(module, "Number").def(nb::init<std::variant<int64_t, double>>()).def_ro("value", &Number::value);
  nb::class_<PendingCheckpoint>(module, "PendingCheckpoint", "A save that runs beside training.")
      .def("wait", &PendingCheckpoint::wait, kNoGil,
           "Returns once the checkpoint is in place, or raises what the save did.")
      .def("poll", &PendingCheckpoint::poll, kNoGil, "Does as `wait` if all is written, and otherwise returns False.");

  module
      .def(
          "save_checkpoint",
          [](const std::string& path, const Parts& parts, bool sharded, const Metadata& metadata) {
            save_checkpoint(path, parts_of(parts), {.sharded = sharded, .metadata = metadata});
          },
          kNoGil)
      .def(
          "start_checkpoint",
          [](const std::string& path, const Parts& parts, bool sharded, const Metadata& metadata) {
            return start_checkpoint(path, parts_of(parts), {.sharded = sharded, .metadata = metadata});
          },
          kNoGil)
      .def(
          "load_checkpoint",
          [](const std::string& path, const Parts& parts, bool lean, bool same_bits) {
            load_checkpoint(path, parts_of(parts), {.lean = lean, .same_bits = same_bits});
          },
          kNoGil)
      .def("load_checkpoint_metadata", load_checkpoint_metadata, kNoGil);
}

}  // namespace

void bind_training(nb::module_& module) {
  bind_optimizer(module);
  bind_schedules(module);
  bind_scaler(module);
  bind_checkpoints(module);
}

}  // namespace ferry::python
