#include <cmath>

#include "kernels/cuda/launch.h"
#include "tests/support/testing.h"

using namespace ferry;
using namespace ferry::testing;

namespace {

/// Takes a step for each value, with that value as the gradient of every element.
void step_with(optim::Optimizer& optimizer, const List& parameters, const std::vector<double>& gradients) {
  for (const double gradient : gradients) {
    optimizer.zero_grad();
    for (const Tensor& parameter : parameters) sum(parameter * gradient).backward();
    optimizer.step();
  }
}

}  // namespace

DEVICE_TEST("SGD follows its formula", "[optim]") {
  const auto after = [&](const optim::SGDOptions& options) {
    Tensor w = ones({}, {f64, device, true});
    optim::SGD sgd({w, w}, options);
    step_with(sgd, {w}, {1});
    sgd.set_lr(0.01);
    step_with(sgd, {w}, {1});
    return w;
  };
  CHECK(holds(after({.lr = 0.1}), {0.89}));
  CHECK(holds(after({.lr = 0.1, .momentum = 0.5}), {0.885}));
  CHECK(holds(after({.lr = 0.1, .momentum = 0.5, .nesterov = true}), {0.8325}));
  CHECK(holds(after({.lr = 0.1, .weight_decay = 1}), {0.782}));
}

DEVICE_TEST("AdamW follows its formula, for parameters of any size, layout, dtype and device", "[optim]") {
  double w = 1, mean = 0, power = 0, step = 0;
  const std::vector<double> gradients{1, -3, 0.5};
  for (const double g : gradients) {
    mean = 0.9 * mean + 0.1 * g;
    power = 0.999 * power + 0.001 * g * g;
    ++step;
    w = w * (1 - 0.1 * 0.01) -
        0.1 * mean / (1 - std::pow(0.9, step)) / (std::sqrt(power / (1 - std::pow(0.999, step))) + 1e-8);
  }
  const Options on{.device = device};
  List parameters{ones({}, on),
                  ones({0}, on),
                  ones({5003}, on),
                  slice(ones({9}, on), 0, 1),
                  transpose(ones({3, 4}, on), 0, 1),
                  ones({7}, {f64, device}),
                  ones({2}, {.device = devices[1]})};
  parameters.resize(400);  // more than one launch can name
  for (Tensor& parameter : parameters) parameter = (parameter.defined() ? parameter : ones({3}, on)).requires_grad_();
  const Tensor idle = ones({2}, {.device = device, .requires_grad = true});
  List all = parameters;
  all.push_back(idle);
  optim::AdamW adam(all, {.lr = 0.1});
  step_with(adam, parameters, gradients);
  for (const Tensor& parameter : parameters) REQUIRE(holds(parameter, std::vector(parameter.numel(), w)));
  CHECK(holds(idle, {1, 1}, 0));
}

#if FERRY_CUDA
TEST_CASE("one launch updates all parameters", "[optim][gpu]") {
  List parameters(200);
  for (Tensor& parameter : parameters) parameter = ones({10}, {.device = gpu_devices()[0], .requires_grad = true});
  const auto launches_of = [&](optim::Optimizer&& optimizer) {
    step_with(optimizer, parameters, {1});
    const std::uint64_t before = kernels::cuda::launch_count();
    optimizer.step();
    return kernels::cuda::launch_count() - before;
  };
  CHECK(launches_of(optim::SGD(parameters, {.momentum = 0.9})) == 1);
  CHECK(launches_of(optim::AdamW(parameters)) == 2);  // and one advances the step counts
}
#endif

TEST_CASE("an optimizer refuses what it cannot train", "[optim]") {
  const Tensor w = ones({2}, {.requires_grad = true});
  CHECK_ERROR(optim::SGD({}), "SGD", "empty");
  CHECK_ERROR(optim::SGD({w.to(cpu(1))}), "parameter 0", ".to");
  CHECK_ERROR(optim::SGD({w}, {.lr = -1}), "lr is -1");
  CHECK_ERROR(optim::AdamW({w}, {.betas = {0.9, 1}}), "AdamW", "beta is 1");
}

TEST_CASE("a step between forward and backward is an error", "[optim]") {
  const Tensor w = ones({2}, {.requires_grad = true});
  optim::SGD sgd({w});
  const Tensor stale = sum(w * w);
  step_with(sgd, {w}, {1});
  CHECK_ERROR(stale.backward(), "mul", "changed in place");
}
