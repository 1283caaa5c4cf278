// Trains a network on Fashion-MNIST with each batch scattered over several devices. The weights live on the first
// device and are broadcast in every step; backward brings the gradients home through the same collectives.
#include <ferry/ferry.h>

#include <cstdio>
#include <iostream>

#include "examples/common/fashion.h"
#include "examples/common/program.h"
#include "examples/common/progress.h"
#include "examples/models/mlp.h"

using namespace ferry;
using List = std::vector<Tensor>;

namespace {

/// The mean loss of the whole batch, on the first device.
Tensor scattered_loss(const List& parameters, const Tensor& images, const Tensor& labels,
                      const std::vector<Device>& devices) {
  List x = comm::scatter(images, devices), losses = comm::scatter(labels, devices);
  for (std::size_t p = 0; p < parameters.size(); p += 2) {
    const List weight = comm::broadcast(parameters[p], devices), bias = comm::broadcast(parameters[p + 1], devices);
    for (std::size_t d = 0; d < devices.size(); ++d) x[d] = linear(p == 0 ? x[d] : relu(x[d]), weight[d], bias[d]);
  }
  // Sums, not means: the pieces may differ in size.
  for (std::size_t d = 0; d < devices.size(); ++d)
    losses[d] = cross_entropy(x[d], losses[d], {.reduction = Reduction::sum});
  return comm::reduce_add(losses, devices[0]) / labels.numel();
}

Tensor whole_gradient(const Tensor& loss, const List& parameters) {
  List parts = grad({loss}, parameters);
  for (Tensor& part : parts) part = flatten(part);
  return cat(parts);
}

}  // namespace

int main(int argc, char** argv) {
  std::vector<Device> devices;
  std::string folder = example::kFashionFolder;
  std::int64_t epochs = 6, batch = 128;
  double lr = 1e-3;
  example::Program program(
      "Trains a 784-512-512-10 network on Fashion-MNIST, with each batch scattered over the devices");
  program.devices(devices, 2).flag("--data", folder, "The folder of the data set");
  program.flag("--epochs", epochs, "Passes over the data", 1)
      .flag("--batch", batch, "Images in a step", 1)
      .flag("--lr", lr, "The first learning rate");

  return program.run(argc, argv, [&] {
    for (const Device& device : devices) std::cout << device << ": " << describe(device) << '\n';
    const example::Fashion data = example::load_fashion(folder);
    const Tensor images = flatten(data.train.images, 1).to(devices[0]), labels = data.train.labels.to(devices[0]);
    manual_seed(0);
    nn::Sequential model = example::mlp();
    const List parameters = model.to(devices[0]).parameters();

    const Tensor x = slice(images, 0, 0, batch), y = slice(labels, 0, 0, batch);
    const Tensor alone = whole_gradient(cross_entropy(model(x), y), parameters);
    const Tensor together = whole_gradient(scattered_loss(parameters, x, y, devices), parameters);
    std::printf("Distance of the gradient from the one-device gradient, relative: %.1e\n",
                (norm(together - alone) / norm(alone)).item());

    optim::AdamW optimizer(parameters, {.lr = lr});
    const std::int64_t steps = epochs * ((labels.numel() + batch - 1) / batch);
    example::Progress progress("training", steps);
    for (std::int64_t step = 0; step < steps;) {
      for (const Tensor& chosen : split(randperm(labels.numel(), {.device = devices[0]}), batch)) {
        optimizer.set_lr(lr * static_cast<double>(steps - step++) / static_cast<double>(steps));
        optimizer.zero_grad();
        const Tensor loss =
            scattered_loss(parameters, index_select(images, 0, chosen), index_select(labels, 0, chosen), devices);
        loss.backward();
        optimizer.step();
        progress.step(loss);
      }
    }
    const double right =
        example::accuracy(data.test, [&](const Tensor& test) { return model(flatten(test, 1).to(devices[0])); });
    std::printf("Test accuracy %.2f%% on %s\n", 100 * right, data.name.c_str());
  });
}
