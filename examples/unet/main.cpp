// Trains a UNet to recover a Fashion-MNIST image from two noisy views of it. One encoder reads both views on the first
// device; the decoder lives on the second.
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
  std::vector<Device> devices;
  std::string folder = example::kFashionFolder, output;
  std::int64_t steps = 500, batch = 64, width = 16;
  double noise = 0.8;
  example::Program program("Trains a denoising UNet whose encoder and decoder are on two devices");
  program.devices(devices, 2).flag("--data", folder, "The folder of the data set");
  program.flag("--steps", steps, "Training steps", 1).flag("--batch", batch, "Images in a step", 1);
  program.flag("--width", width, "Channels at the finest scale", 1).flag("--noise", noise, "The noise's deviation");
  program.flag("--output", output, "A PNG file for rows of noisy, recovered and clean images");

  return program.run(argc, argv, [&] {
    const Device here = devices.front(), there = devices.back();
    std::cout << "The encoder is on " << here << " and the decoder on " << there << '\n';
    const example::Fashion data = example::load_fashion(folder);
    const auto noisy = [&](const Tensor& clean) { return clean + noise * randn_like(clean); };
    manual_seed(0);
    example::UNet model(1, width);
    model.to(channels_last);
    model.encoder.to(here);
    model.decoder.to(there);

    const Tensor images = data.train.images.to(here);
    optim::Adam optimizer(model.parameters(), {.lr = 2e-3});
    example::Progress progress("training", steps);
    for (std::int64_t step = 0; step < steps; ++step) {
      const Tensor clean = index_select(images, 0, randint(0, images.size(0), {batch}, {.device = here}));
      const Tensor first = noisy(clean), second = noisy(clean);
      const Tensor loss = mse_loss(model(first, second), clean.to(there));
      optimizer.zero_grad();
      loss.backward();
      optimizer.step();
      progress.step(loss);
    }

    model.eval();
    const NoGrad no_grad;
    const Tensor clean = slice(data.test.images, 0, 0, 500).to(here), first = noisy(clean), second = noisy(clean);
    const Tensor recovered = model(first, second).to(here);
    std::printf("Squared error on test images: %.4f, against %.4f for the mean of the two views\n",
                mse_loss(recovered, clean).item(), mse_loss((first + second) / 2, clean).item());
    if (!output.empty())
      example::save_png_grid(output, flatten(slice(stack({first, recovered, clean}), 1, 0, 10), 0, 1), 10);
  });
}
