// Trains a UNet to recover a Fashion-MNIST image from two noisy views of it. One encoder reads both views. With
// --model-parallel it lives on the first device and the decoder on the last; otherwise each batch is split.
#include <ferry/ferry.h>

#include <cstdio>
#include <iostream>

#include "examples/common/fashion.h"
#include "examples/common/png.h"
#include "examples/common/program.h"
#include "examples/common/progress.h"
#include "examples/models/unet.h"

using namespace ferry;

int main(int argc, char** argv) {
  std::string folder = example::kFashionFolder, output;
  std::int64_t steps = 500, batch = 64, width = 16;
  double noise = 0.8;
  bool model_parallel = false;
  example::Program program("Trains a denoising UNet");
  program.flag("--data", folder, "The folder of the data set");
  program.flag("--model-parallel", model_parallel, "Put the encoder on the first device and the decoder on the last");
  program.flag("--steps", steps, "Training steps", 1).flag("--batch", batch, "Images in a step", 1);
  program.flag("--width", width, "Channels at the finest scale", 1).flag("--noise", noise, "The noise's deviation");
  program.flag("--output", output, "A PNG file for rows of noisy, recovered and clean images");

  const auto train = [&](const comm::Group& group) {
    const Device here = model_parallel ? group.devices().front() : Device(group);
    const Device there = model_parallel ? group.devices().back() : Device(group);
    const auto placed = [&](const Tensor& images) {
      return model_parallel ? images.to(here) : comm::shard(images, group);
    };
    std::cout << "The encoder is on " << here << " and the decoder on " << there << '\n';
    const example::Fashion data = example::load_fashion(folder);
    const auto noisy = [&](const Tensor& clean) { return clean + noise * randn_like(clean); };
    manual_seed(0);
    example::UNet model(1, width);
    model.to(channels_last);
    model.encoder.to(here);
    model.decoder.to(there);

    optim::Adam optimizer(model.parameters(), {.lr = 2e-3});
    const auto step = compile([&](const Tensor& clean) {
      const Tensor first = noisy(clean), second = noisy(clean);
      optimizer.zero_grad();
      Tensor loss = mse_loss(model(first, second), clean.to(there));
      loss.backward();
      optimizer.step();
      return loss;
    });
    const Tensor& images = data.train.images;
    example::Progress progress("training", steps);
    for (std::int64_t done = 0; done < steps; ++done) {
      progress.step(step(placed(index_select(images, 0, randint(0, images.size(0), {batch})))));
    }

    model.eval();
    const NoGrad no_grad;
    const Tensor clean = placed(slice(data.test.images, 0, 0, 500)), first = noisy(clean), second = noisy(clean);
    const Tensor recovered = model(first, second).to(here);
    std::printf("Squared error on test images: %.4f, against %.4f for the mean of the two views\n",
                mse_loss(recovered, clean).item(), mse_loss((first + second) / 2, clean).item());
    const Tensor rows = flatten(slice(stack({first, recovered, clean}), 1, 0, 10).to(cpu()), 0, 1);
    if (!output.empty() && example::is_first(group)) example::save_png_grid(output, rows, 10);
  };
  return program.run_on_group(argc, argv, train, 2);
}
