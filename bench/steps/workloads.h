// Whole training steps: zero_grad, forward, loss, backward and the optimizer, on data that is already on the device.
// bench/torch_workloads.py has the same ones in PyTorch.
#pragma once

#include <ferry/ferry.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace bench {

struct Workload {
  std::shared_ptr<ferry::nn::Module> model;
  std::shared_ptr<ferry::optim::Optimizer> optimizer;
  ferry::StateDict data;
  std::function<ferry::Tensor()> forward;  // gives the loss
  std::optional<ferry::DType> autocast = {};

  /// If it is defined, each step writes its loss here. It stays on the device, as that of a graph in PyTorch does.
  ferry::Tensor loss = {};

  std::optional<double> max_norm = {};  // to clip the gradients to

  /// The loss of another batch, if the workload can take one.
  std::function<ferry::Tensor(const ferry::Tensor& x, const ferry::Tensor& y)> loss_of = {};

  bool fp8 = false, tf32 = false;

  void step() const { step(forward); }
  void step(const std::function<ferry::Tensor()>& compute_loss) const;
};

struct Recipe {
  std::string name;
  int calls;  // in one timed batch
  Workload (*make)(const ferry::Device& device);
};

const std::vector<Recipe>& recipes();

/// `resnet50` in f32, whose convolutions and matmul may use TF32.
Workload resnet50_tf32(const ferry::Device& device);

/// Larger batches, for a group of logical ranks, or for one device to compare that with.
const std::vector<Recipe>& same_bits_recipes();

}  // namespace bench
