// The basic layers. Names, defaults, initialisation and state-dict keys are PyTorch's.
#pragma once

#include <ferry/module.h>
#include <ferry/ops.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

namespace ferry::nn {

struct LinearOptions {
  bool bias = true;
};

struct Linear : Module {
  Linear(std::int64_t in_features, std::int64_t out_features, LinearOptions options = {});
  Tensor forward(const Tensor& x) const { return linear(x, weight, bias); }

  Tensor weight, bias;
  FERRY_MEMBERS(weight, bias)
};

struct ReLU : Module {
  static Tensor forward(const Tensor& x) { return relu(x); }
  FERRY_MEMBERS()
};

/// Applies its layers in turn. A layer is a module, or any function from a tensor to a tensor.
class Sequential : public Module {
 public:
  template <class... Layers>
  explicit Sequential(Layers... layers) {
    (append(std::move(layers)), ...);
  }

  template <class Layer>
  Sequential& append(Layer layer) {
    if constexpr (std::is_base_of_v<Module, Layer>) {
      auto owned = std::make_unique<Layer>(std::move(layer));
      auto call = [module = owned.get()](const Tensor& x) { return module->forward(x); };
      steps_.push_back({std::move(owned), call});
    } else {
      steps_.push_back({nullptr, std::move(layer)});
    }
    return *this;
  }

  std::size_t size() const { return steps_.size(); }

  /// Throws unless there is such a layer, of that type.
  template <class Layer = Module>
  Layer& at(std::size_t index) const {
    auto* layer = index < size() ? dynamic_cast<Layer*>(steps_[index].module.get()) : nullptr;
    if (layer == nullptr) fail_at(index);
    return *layer;
  }

  Tensor forward(Tensor x) const;
  Tensor operator()(const Tensor& x) const { return forward(x); }
  void list_members(Members& members) override;

 private:
  struct Step {
    std::unique_ptr<Module> module;
    std::function<Tensor(const Tensor&)> call;
  };

  [[noreturn]] void fail_at(std::size_t index) const;

  std::vector<Step> steps_;
};

}  // namespace ferry::nn
