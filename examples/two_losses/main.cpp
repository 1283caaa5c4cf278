// A model with one layer on each of two devices and a loss on each. Adding the losses where they lie is an error at
// once, which names the fix; with .to, summing on either device gives the gradients of one device.
#include <ferry/ferry.h>

#include <iostream>
#include <stdexcept>

#include "examples/common/program.h"

using namespace ferry;

namespace {

struct Model : nn::Module {
  nn::Linear first{10, 10}, second{10, 5};
  FERRY_MEMBERS(first, second)

  /// The two losses, each on its layer's device.
  std::pair<Tensor, Tensor> forward(const Tensor& x, const Tensor& hidden_target, const Tensor& target) {
    const Device here = first.weight.device(), there = second.weight.device();
    const Tensor hidden = relu(first(x.to(here)));
    return {mse_loss(hidden, hidden_target.to(here)), mse_loss(second(hidden.to(there)), target.to(there))};
  }
};

/// Takes a few steps with the losses summed on `total`, and gives all gradients and weights as one vector.
Tensor train(const Device& here, const Device& there, const Device& total, bool print_tape = false) {
  manual_seed(0);
  Model model;
  model.first.to(here);
  model.second.to(there);
  const Tensor x = randn({20, 10}), hidden_target = randn({20, 10}), target = randn({20, 5});
  optim::SGD sgd(model.parameters(), {.lr = 0.1});
  for (int step = 0; step < 3; ++step) {
    sgd.zero_grad();
    const auto [near, far] = model(x, hidden_target, target);
    const Tensor loss = near.to(total) + far.to(total);
    if (print_tape && step == 0) std::cout << tape_to_text(loss);
    loss.backward();
    sgd.step();
  }
  std::vector<Tensor> all;
  for (const Tensor& parameter : model.parameters()) {
    for (const Tensor& part : {parameter.grad(), parameter.detach()}) all.push_back(flatten(part).to(cpu()));
  }
  return cat(all);
}

void show_the_mistake(const Device& here, const Device& there) {
  try {
    (void)(ones({}, {.device = here}) + ones({}, {.device = there}));
  } catch (const Error& error) {
    std::cout << "Without .to: " << error.what() << "\n\n";
    return;
  }
  throw std::runtime_error("tensors on two devices were added");
}

}  // namespace

int main(int argc, char** argv) {
  std::vector<Device> devices;
  return example::Program("Two layers on two devices, with a loss on each").devices(devices, 2).run(argc, argv, [&] {
    const Device here = devices.front(), there = devices.back() != here ? devices.back() : cpu(here.index() + 1);
    show_the_mistake(here, there);
    const Tensor wanted = train(here, here, here);
    for (const Device& total : {here, there}) {
      const double distance = max(abs(train(here, there, total, total == here) - wanted)).item();
      std::cout << "Summed on " << total << ", the distance from one device is " << distance << '\n';
      if (!(distance < 1e-6)) throw std::runtime_error("the gradients differ");
    }
  });
}
