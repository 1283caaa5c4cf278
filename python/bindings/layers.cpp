// Modules. Python keeps their tree, and the library moves, shards and loads their tensors. Each layer that has
// parameters gets them from its C++ constructor, and one whose forward is more than an op calls that too.
#include <ferry/activations.h>
#include <ferry/attention.h>
#include <ferry/conv.h>
#include <ferry/norms.h>
#include <ferry/parallel.h>
#include <ferry/recurrent.h>

#include <map>

#include "engine/tensor/tensor_impl.h"
#include "python/bindings/bindings.h"

namespace ferry::python {
namespace {

using nn::Module;
using Named = std::vector<std::pair<std::string, Tensor>>;
using Layer = std::unique_ptr<Module>;

/// The tensors of a Python module and of all below it.
struct FlatModule : Module {
  FlatModule(Named parameters, const Named& buffers)
      : own_parameters(std::move(parameters)), own_buffers(buffers.begin(), buffers.end()) {}

  void list_members(nn::Members& members) override {
    for (auto& [name, parameter] : own_parameters) members.add(name, parameter);
    for (auto& [name, buffer] : own_buffers) members.add(name, buffer);
  }

  Named own_parameters;
  std::vector<std::pair<std::string, nn::Buffer>> own_buffers;
};

/// A C++ module's own handles under all their names, with the parameters as objects of `parameter_type`.
nb::dict members_of(const Module& module, nb::handle parameter_type) {
  nb::dict members;
  std::map<const Storage*, nb::object> by_memory;  // a state dict has every name, but handles of its own
  for (const auto& [name, parameter] : module.named_parameters()) {
    members[name.c_str()] = by_memory[impl(parameter).storage.get()] = to_python(parameter, parameter_type);
  }
  for (const Tensor& buffer : module.buffers()) by_memory[impl(buffer).storage.get()] = to_python(buffer);
  for (const auto& [name, alias] : module.state_dict()) members[name.c_str()] = by_memory.at(impl(alias).storage.get());
  return members;
}

void bind_module(nb::module_& module) {
  nb::class_<Module>(module, "Module")
      .def("members", members_of, nb::sig("def members(self, parameter_type: type, /) -> dict[str, Tensor]"))
      .def_prop_rw("training", &Module::training, [](Module& self, bool training) { self.train(training); })
      .def(
          "to_device", [](Module& self, const Device& device) { self.to(device); }, kNoGil)
      .def(
          "to_dtype", [](Module& self, DType dtype) { self.to(dtype); }, kNoGil)
      .def(
          "to_format", [](Module& self, bool last) { self.to(last ? channels_last : MemoryFormat::contiguous); },
          kNoGil)
      .def(
          "requires_grad_", [](Module& self, bool required) { self.requires_grad_(required); }, kNoGil)
      .def("zero_grad", &Module::zero_grad, kNoGil)
      .def(
          "load_state_dict",
          [](Module& self, const StateDict& state, bool strict, bool lean) {
            const nn::LoadReport report = self.load_state_dict(state, {strict, lean});
            return std::pair(report.missing_keys, report.unexpected_keys);
          },
          kNoGil);

  module
      .def("flat_module",
           [](Named parameters, const Named& buffers) -> Layer {
             return std::make_unique<FlatModule>(std::move(parameters), buffers);
           })
      .def("fully_shard", nn::fully_shard, kNoGil)
      .def("split_parameter", nn::split_parameter, "parameter"_a, "group"_a, "dim"_a, kNoGil,
           "Tensor parallelism: splits a parameter along `dim`, and ops then work on its pieces where they lie.")
      .def(
          "accumulate_gradients",
          [](const Tensor& summed_loss, const TensorOrNumber& total, bool last) {
            return nn::accumulate_gradients(summed_loss, {total, last});
          },
          "summed_loss"_a, "total"_a, "last"_a, kNoGil,
          "Adds the gradients of one micro-batch's share of the mean over `total` samples, and returns that share.");
}

template <class Kind, class Base = Module>
std::unique_ptr<Base> boxed(Kind layer) {
  return std::make_unique<Kind>(std::move(layer));
}

/// The other options do not change the parameters, and the op checks them.
Layer convolution(bool transposed, int64_t in, int64_t out, const Shape& kernel, int64_t groups, bool bias) {
  if (kernel.size() == 1) {
    return transposed ? boxed(nn::ConvTranspose1d(in, out, kernel[0], {.groups = groups, .bias = bias}))
                      : boxed(nn::Conv1d(in, out, kernel[0], {.groups = groups, .bias = bias}));
  }
  if (kernel.size() == 2) {
    const PlaneSize plane(kernel[0], kernel[1]);
    return transposed ? boxed(nn::ConvTranspose2d(in, out, plane, {.groups = groups, .bias = bias}))
                      : boxed(nn::Conv2d(in, out, plane, {.groups = groups, .bias = bias}));
  }
  if (kernel.size() != 3) fail("Conv", "the kernel's size is ", kernel, "; give 1 to 3 numbers");
  const SpatialSize volume(kernel[0], kernel[1], kernel[2]);
  return transposed ? boxed(nn::ConvTranspose3d(in, out, volume, {.groups = groups, .bias = bias}))
                    : boxed(nn::Conv3d(in, out, volume, {.groups = groups, .bias = bias}));
}

void bind_constructors(nb::module_& module) {
  module
      .def(
          "linear", [](int64_t in, int64_t out, bool bias) { return boxed(nn::Linear(in, out, {bias})); }, kNoGil)
      .def(
          "embedding",
          [](int64_t count, int64_t width, std::optional<int64_t> padding_idx) {
            return boxed(nn::Embedding(count, width, {padding_idx}));
          },
          "count"_a, "width"_a, "padding_idx"_a.none(), kNoGil)
      .def("convolution", convolution, kNoGil)
      .def(
          "layer_norm",
          [](const Shape& shape, bool affine, bool bias) {
            return boxed(nn::LayerNorm(shape, {.elementwise_affine = affine, .bias = bias}));
          },
          kNoGil)
      .def(
          "rms_norm",
          [](const Shape& shape, bool affine) { return boxed(nn::RMSNorm(shape, {.elementwise_affine = affine})); },
          kNoGil)
      .def(
          "group_norm",
          [](int64_t groups, int64_t channels, bool affine) {
            return boxed(nn::GroupNorm(groups, channels, {.affine = affine}));
          },
          kNoGil)
      .def(
          "prelu", [](int64_t count, double init) { return boxed(nn::PReLU(count, init)); }, kNoGil);
}

/// The norms that keep running statistics come as three classes each, with one base and one set of options.
template <class Base, class In1d, class In2d, class In3d>
void bind_running_norm(nb::module_& module, const char* name) {
  using Options = decltype(Base::options);
  using Momentum = decltype(Options::momentum);
  nb::class_<Base, Module>(module, name)
      .def_static(
          "make",
          [](int dims, int64_t channels, double eps, Momentum momentum, bool affine, bool track_running_stats) {
            const Options options{eps, momentum, affine, track_running_stats};
            return dims == 1   ? boxed<In1d, Base>(In1d(channels, options))
                   : dims == 2 ? boxed<In2d, Base>(In2d(channels, options))
                               : boxed<In3d, Base>(In3d(channels, options));
          },
          "dims"_a, "channels"_a, "eps"_a, "momentum"_a.none(), "affine"_a, "track_running_stats"_a, kNoGil)
      .def(
          "set",
          [](Base& self, double eps, Momentum momentum) {
            self.options.eps = eps;
            self.options.momentum = momentum;
          },
          "eps"_a, "momentum"_a.none())
      .def("forward", &Base::forward, kNoGil);
}

template <class Kind>
nb::class_<Kind, Module> bind_recurrent(nb::module_& module, const char* name) {
  return nb::class_<Kind, Module>(module, name)
      .def(
          "__init__",
          [](Kind* self, int64_t input_size, int64_t hidden_size, int64_t layers, bool bias, bool batch_first,
             double dropout, bool bidirectional) {
            new (self) Kind(input_size, hidden_size, {layers, bias, batch_first, dropout, bidirectional});
          },
          kNoGil);
}

void bind_sequence_layers(nb::module_& module) {
  using Optional = std::optional<Tensor>;
  const auto given = [](const Optional& tensor) { return tensor.value_or(Tensor()); };
  bind_recurrent<nn::LSTM>(module, "LSTM")
      .def(
          "forward",
          [given](const nn::LSTM& self, const Tensor& x, const Optional& h, const Optional& c,
                  const Optional& lengths) {
            const nn::LSTMResult result = self.forward(x, {given(h), given(c)}, given(lengths));
            return std::pair(result.output, std::pair(result.state.h, result.state.c));
          },
          "input"_a, "h"_a.none(), "c"_a.none(), "lengths"_a.none(), kNoGil);
  bind_recurrent<nn::GRU>(module, "GRU")
      .def(
          "forward",
          [given](const nn::GRU& self, const Tensor& x, const Optional& h, const Optional& lengths) {
            const nn::GRUResult result = self.forward(x, given(h), given(lengths));
            return std::pair(result.output, result.state);
          },
          "input"_a, "h"_a.none(), "lengths"_a.none(), kNoGil);

  using Attention = nn::MultiheadAttention;
  using Count = std::optional<int64_t>;
  nb::class_<Attention, Module>(module, "MultiheadAttention")
      .def(
          "__init__",
          [](Attention* self, int64_t width, int64_t heads, double dropout, bool bias, Count kdim, Count vdim,
             bool batch_first, Count kv_heads) {
            new (self) Attention(width, heads, {dropout, bias, kdim, vdim, batch_first, kv_heads});
          },
          "width"_a, "heads"_a, "dropout"_a, "bias"_a, "kdim"_a.none(), "vdim"_a.none(), "batch_first"_a,
          "kv_heads"_a.none(), kNoGil)
      .def(
          "forward",
          [given](const Attention& self, const Tensor& query, const Tensor& key, const Tensor& value,
                  const Optional& key_padding_mask, const Optional& attn_mask, bool is_causal) {
            return self.forward(query, key, value, {given(key_padding_mask), given(attn_mask), is_causal});
          },
          "query"_a, "key"_a, "value"_a, "key_padding_mask"_a.none(), "attn_mask"_a.none(), "is_causal"_a, kNoGil);
}

}  // namespace

void bind_layers(nb::module_& module) {
  bind_module(module);
  bind_constructors(module);
  bind_running_norm<nn::BatchNorm, nn::BatchNorm1d, nn::BatchNorm2d, nn::BatchNorm3d>(module, "BatchNorm");
  bind_running_norm<nn::InstanceNorm, nn::InstanceNorm1d, nn::InstanceNorm2d, nn::InstanceNorm3d>(module,
                                                                                                  "InstanceNorm");
  bind_sequence_layers(module);
}

}  // namespace ferry::python
