// Whole training steps: zero_grad, forward, loss, backward and the optimizer, on data that is already on the device.
#include <ferry/ferry.h>

#include "bench/common/timing.h"
#include "examples/models/mlp.h"

using namespace ferry;

namespace {

template <class Optimizer>
bench::Case training(Optimizer made, const std::function<Tensor()>& loss) {
  return {[loss, optimizer = std::make_shared<Optimizer>(std::move(made))] {
    optimizer->zero_grad();
    loss().backward();
    optimizer->step();
  }};
}

template <class Model>
std::shared_ptr<Model> placed(Model model, const Device& device) {
  model.to(device);
  return std::make_shared<Model>(std::move(model));
}

optim::AdamW adamw(const nn::Module& model) { return optim::AdamW(model.parameters(), {.lr = 1e-4}); }

struct Toy : nn::Module {
  nn::Linear first{10, 10}, second{10, 5};
  FERRY_MEMBERS(first, second)
};

/// Two small linear layers with a loss on each: pure overhead.
bench::Case toy(const Device& device) {
  const auto model = placed(Toy(), device);
  const Options on{.device = device};
  const Tensor x = randn({20, 10}, on), y0 = randn({20, 10}, on), y1 = randn({20, 5}, on);
  return training(optim::SGD(model->parameters()), [=] {
    const Tensor hidden = relu(model->first(x));
    return mse_loss(model->second(hidden), y1) + mse_loss(hidden, y0);
  });
}

/// Batch 128, in f32.
bench::Case mlp(const Device& device) {
  const auto model = placed(example::mlp(), device);
  const Tensor x = randn({128, 784}, {.device = device}), y = randint(0, 10, {128}, {.device = device});
  return training(adamw(*model), [=] { return cross_entropy(model->forward(x), y); });
}

}  // namespace

int main(int argc, char** argv) {
  for (const Device& device : {cpu(), cuda()}) {
    bench::add("toy", device, 2000, [=] { return toy(device); });
    bench::add("mlp", device, 100, [=] { return mlp(device); });
  }
  return bench::run(argc, argv);
}
