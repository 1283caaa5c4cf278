// Trains a network on Fashion-MNIST over several devices, or the processes of mpirun. Two lines make it parallel.
#include <ferry/ferry.h>

#include <cstdio>

#include "examples/common/fashion.h"
#include "examples/common/program.h"
#include "examples/common/progress.h"
#include "examples/models/mlp.h"

using namespace ferry;

namespace {

/// The gradient of all parameters, as one vector on the CPU.
Tensor whole_gradient(nn::Sequential& model, const Tensor& images, const Tensor& labels) {
  std::vector<Tensor> parts = grad({cross_entropy(model(images), labels)}, model.parameters());
  for (Tensor& part : parts) part = flatten(part).to(cpu());
  return cat(parts);
}

}  // namespace

int main(int argc, char** argv) {
  std::string folder = example::kFashionFolder;
  std::int64_t epochs = 6, batch = 128;
  double lr = 1e-3;
  example::Program program("Trains a 784-512-512-10 network on Fashion-MNIST, with each batch split over the devices");
  program.flag("--data", folder, "The folder of the data set").flag("--epochs", epochs, "Passes over the data", 1);
  program.flag("--batch", batch, "Images in a step", 1).flag("--lr", lr, "The first learning rate");

  const auto train = [&](const comm::Group& group) {
    const example::Fashion data = example::load_fashion(folder);
    const Tensor images = flatten(data.train.images, 1), labels = data.train.labels;
    manual_seed(0);
    nn::Sequential model = example::mlp();
    const Tensor x = slice(images, 0, 0, batch), y = slice(labels, 0, 0, batch);
    const Tensor alone = whole_gradient(model, x, y);

    model.to(group);                                                          // one
    const Tensor together = whole_gradient(model, comm::shard(x, group), y);  // two
    std::printf("Distance of the gradient from the one-device gradient, relative: %.1e\n",
                (norm(together - alone) / norm(alone)).item());

    optim::AdamW optimizer(model.parameters(), {.lr = lr});
    const auto step = compile([&](const Tensor& inputs, const Tensor& targets) {
      optimizer.zero_grad();
      Tensor loss = cross_entropy(model(inputs), targets);
      loss.backward();
      optimizer.step();
      return loss;
    });
    data::Loader loader({images, labels}, {.batch_size = batch, .shuffle = true});
    const std::int64_t steps = epochs * loader.size();
    example::Progress progress("training", steps);
    for (std::int64_t done = 0; done < steps;) {
      for (const data::Batch& samples : loader) {
        optimizer.set_lr(lr * static_cast<double>(steps - done++) / static_cast<double>(steps));
        progress.step(step(comm::shard(samples[0], group), comm::shard(samples[1], group)));
      }
    }
    const double right =
        example::accuracy(data.test, [&](const Tensor& test) { return model(comm::shard(flatten(test, 1), group)); });
    std::printf("Test accuracy %.2f%% on %s\n", 100 * right, data.name.c_str());
  };
  return program.run_on_group(argc, argv, train, 2);
}
