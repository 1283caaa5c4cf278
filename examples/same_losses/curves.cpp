// Trains one small GAN on 1, 3 and 8 devices, as plain groups and then on 8 logical ranks. The plain runs drift
// apart, and the others do not differ in one bit. plot.py draws what this prints: a line for each run.
#include <ferry/ferry.h>

#include <iostream>
#include <numbers>
#include <set>

#include "examples/common/program.h"
#include "examples/same_losses/gan_step.h"

using namespace ferry;
using example::descend;
using example::loss_for;

namespace {

constexpr std::int64_t kBatch = 64, kNoise = 8, kWidth = 32;

/// Prints the generator's losses as it learns to draw points on a circle, and returns its fingerprint.
std::string train(const comm::Group& group, std::int64_t steps) {
  manual_seed(0);
  nn::Sequential generator(nn::Linear(kNoise, kWidth), nn::BatchNorm1d(kWidth), nn::ReLU(), nn::Linear(kWidth, 2));
  nn::Sequential discriminator(nn::Linear(2, kWidth), nn::ReLU(), nn::Linear(kWidth, kWidth), nn::ReLU(),
                               nn::Linear(kWidth, 1));
  const optim::AdamOptions adam{.lr = 2e-2, .betas = {0.5, 0.9}};
  optim::Adam forger(generator.to(group).parameters(), adam), critic(discriminator.to(group).parameters(), adam);
  const auto step = compile([&](const Tensor& real, const Tensor& noise) {
    const Autocast mixed(bf16);
    const Tensor fake = generator(noise);
    descend(critic, loss_for(discriminator(real), 1) + loss_for(discriminator(fake.detach()), 0));
    return descend(forger, loss_for(discriminator(fake), 1));
  });
  for (std::int64_t i = 0; i < steps; ++i) {
    const Tensor angles = rand({kBatch}) * 2 * std::numbers::pi, real = stack({cos(angles), sin(angles)}, 1);
    std::cout << step(comm::shard(real, group), comm::shard(randn({kBatch, kNoise}), group)).item() << ' ';
  }
  return comm::fingerprint(generator.state_dict());
}

void run(const std::vector<Device>& all, std::int64_t steps) {
  if (all.size() != 8) throw std::runtime_error("--devices must name 8");
  std::set<std::string> promised;
  for (const int logical_ranks : {0, 8}) {
    for (const int count : {1, 3, 8}) {
      const std::vector<Device> devices(all.begin(), all.begin() + count);
      std::cout << logical_ranks << ' ' << count << (all[0].is_cuda() ? " GPU " : " CPU ");
      const std::string fingerprint = train(comm::Group(devices, {.logical_ranks = logical_ranks}), steps);
      std::cout << fingerprint << '\n';
      if (logical_ranks > 0) promised.insert(fingerprint);
    }
  }
  if (promised.size() > 1) throw std::runtime_error("the runs on logical ranks have different bits");
}

}  // namespace

int main(int argc, char** argv) {
  std::int64_t steps = 200;
  std::vector<Device> devices;
  return example::Program("Prints the logical ranks, the devices, the losses and the fingerprint of six runs of a GAN")
      .flag("--steps", steps, "Training steps", 1)
      .devices(devices, 8)
      .run(argc, argv, [&] { run(devices, steps); });
}
