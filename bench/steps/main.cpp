// Whole training steps: zero_grad, forward, loss, backward and the optimizer, on data that is already on the device.
#include <ferry/ferry.h>

#include "bench/common/timing.h"
#include "examples/models/dcgan.h"
#include "examples/models/gpt.h"
#include "examples/models/mlp.h"
#include "examples/models/resnet.h"

using namespace ferry;

namespace {

template <class Optimizer>
bench::Case training(Optimizer made, const std::function<Tensor()>& loss, std::optional<DType> autocast = {}) {
  return {[loss, autocast, optimizer = std::make_shared<Optimizer>(std::move(made))] {
    const Autocast mixed(autocast);
    optimizer->zero_grad();
    loss().backward();
    optimizer->step();
  }};
}

template <class Model>
std::shared_ptr<Model> placed(Model model, const Device& device) {
  model.to(device).to(channels_last);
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

struct LanguageModel : nn::Module {
  Tensor forward(const Tensor& words) { return head(layers(table(words)).output); }

  nn::Embedding table{16000, 512};
  nn::LSTM layers{512, 512, {.num_layers = 2}};
  nn::Linear head{512, 16000};
  FERRY_MEMBERS(table, layers, head)
};

/// A model that predicts a token for each token, on random ones, under bf16 autocast.
template <class Model>
bench::Case predicting(Model made, std::int64_t words, const Shape& shape, const Device& device) {
  const auto model = placed(std::move(made), device);
  const Tensor x = randint(0, words, shape, {.device = device}), y = randint(0, words, shape, {.device = device});
  return training(
      adamw(*model), [=] { return cross_entropy(flatten(model->forward(x), 0, 1), flatten(y)); }, bf16);
}

/// 50 steps, with a batch of 64 in dim 1.
bench::Case lstm(const Device& device) { return predicting(LanguageModel(), 16000, {50, 64}, device); }

/// GPT-2 124M with its vocabulary padded to 50304, on 16 x 1024 tokens.
bench::Case gpt2(const Device& device) {
  return predicting(example::Gpt({.vocabulary = 50304}), 50257, {16, 1024}, device);
}

/// A 64 x 64 generator feeding its discriminator, batch 128, under bf16 autocast; both are updated.
bench::Case dcgan(const Device& device) {
  const auto model = placed(nn::Sequential(example::DcganGenerator({}), example::DcganDiscriminator({})), device);
  const Tensor noise = randn({128, 100}, {.device = device}), real = ones({128}, {.device = device});
  return training(
      adamw(*model), [=] { return binary_cross_entropy_with_logits(model->forward(noise), real); }, bf16);
}

/// Batch 128 of 3 x 224 x 224, under bf16 autocast, with SGD and momentum.
bench::Case resnet50(const Device& device) {
  const auto model = placed(example::ResNet(example::kResNet50), device);
  const Tensor x = randn({128, 3, 224, 224}, {.device = device}).to(channels_last),
               y = randint(0, 1000, {128}, {.device = device});
  return training(
      optim::SGD(model->parameters(), {.lr = 1e-2, .momentum = 0.9}),
      [=] { return cross_entropy(model->forward(x), y); }, bf16);
}

}  // namespace

int main(int argc, char** argv) {
  for (const Device& device : {cpu(), cuda()}) {
    bench::add("toy", device, 2000, [=] { return toy(device); });
    bench::add("mlp", device, 100, [=] { return mlp(device); });
  }
  bench::add("lstm", cuda(), 20, [] { return lstm(cuda()); });
  bench::add("dcgan", cuda(), 20, [] { return dcgan(cuda()); });
  bench::add("resnet50", cuda(), 4, [] { return resnet50(cuda()); });
  bench::add("gpt2", cuda(), 4, [] { return gpt2(cuda()); });
  return bench::run(argc, argv);
}
