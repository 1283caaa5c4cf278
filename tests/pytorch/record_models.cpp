// Trains small forms of the example models, for models.py to repeat from the same weights and batches.
#include "examples/models/dcgan.h"
#include "examples/models/gpt.h"
#include "examples/models/resnet.h"
#include "examples/models/seq2seq.h"
#include "examples/models/unet.h"
#include "tests/pytorch/record.h"

namespace ferry::testing {
namespace {

constexpr int kSteps = 20;

struct Gan : nn::Module {
  static constexpr example::DcganOptions kSizes{.noise = 8, .width = 8, .channels = 1, .doublings = 2};
  example::DcganGenerator generator{kSizes};
  example::DcganDiscriminator discriminator{kSizes};
  FERRY_MEMBERS(generator, discriminator)
};

/// `batches` have the step as their first dim. bf16 stands for autocast over f32 weights.
template <class Make, class Loss>
void record_training(const std::string& name, const Make& make, const List& batches, const Loss& loss_of) {
  const Device device = record_device();
  for (const DType dtype : {f64, f32, bf16}) {
    Record{{{"name", name}, {"dtype", std::string(to_string(dtype))}}}.write([&](Record& record) {
      manual_seed(1);
      auto model = make();
      record.add("weights", model.state_dict());
      record.add("batches", batches);
      const DType held = dtype == f64 ? f64 : f32;
      model.to(held).to(device).to(channels_last);
      // Adam would blow up the rounding noise in gradients that a batch norm makes zero.
      optim::SGD sgd(model.parameters(), {.lr = 0.002, .momentum = 0.9});
      optim::AdamW adam(model.parameters(), {.lr = 0.003});
      optim::Optimizer& optimizer = model.buffers().empty() ? static_cast<optim::Optimizer&>(adam) : sgd;
      const Autocast mixed(dtype == bf16 ? std::optional(bf16) : std::nullopt);
      List losses;
      for (int step = 0; step < kSteps; ++step) {
        List batch;
        for (const Tensor& all : batches)
          batch.push_back(all[step].to(is_floating(all.dtype()) ? held : i64).to(device));
        optimizer.zero_grad();
        losses.push_back(loss_of(model, batch));
        losses.back().backward();
        optimizer.step();
      }
      record.add("losses", losses);
    });
  }
}

}  // namespace

TEST_CASE("record models", "[.]") {
  manual_seed(0);
  // Each batch has something to learn, so that wrong gradients would bend the curve.
  const Tensor labels = randint(0, 4, {kSteps, 16});
  const Tensor images = tanh(reshape(index_select(randn({4, 1, 16, 16}), 0, flatten(labels)), {kSteps, 16, 1, 16, 16}));
  const auto noisy = [&] { return images + 0.5 * randn_like(images); };
  const Tensor tokens = remainder(cumsum(randint(1, 3, {kSteps, 4, 33}), 2), 23) + 1;

  const example::ResNetOptions small{
      .blocks = {1, 1, 1, 1}, .channels = 1, .width = 8, .classes = 4, .small_images = true};
  record_training(
      "resnet", [&] { return example::ResNet(small); }, {noisy(), labels},
      [](auto& model, const List& x) { return cross_entropy(model(x[0]), x[1]); });
  record_training(
      "unet", [] { return example::UNet(1, 8); }, {noisy(), noisy(), images},
      [](auto& model, const List& x) { return mse_loss(model(x[0], x[1]), x[2]); });
  record_training(
      "dcgan", [] { return Gan(); }, {randn({kSteps, 16, 8}), images},
      [](Gan& model, const List& x) {
        const Tensor fake = model.discriminator(model.generator(x[0])), real = model.discriminator(x[1]);
        return binary_cross_entropy_with_logits(fake, zeros_like(fake)) +
               binary_cross_entropy_with_logits(real, ones_like(real));
      });
  record_training(
      "gpt2", [] { return example::Gpt({.vocabulary = 24, .context = 32, .width = 64, .heads = 2, .layers = 2}); },
      {slice(tokens, 2, 0, -1), slice(tokens, 2, 1)},
      [](auto& model, const List& x) { return cross_entropy(flatten(model(x[0]), 0, 1), flatten(x[1])); });
  const Tensor words = transpose(tokens, 1, 2);
  record_training(
      "seq2seq", [] { return example::Seq2Seq(24, 24, 16); },
      {slice(words, 1, 0, 7), randint(1, 8, {kSteps, 4}), slice(words, 1, 0, 5), slice(words, 1, 1, 6)},
      [](auto& model, const List& x) { return cross_entropy(flatten(model(x[0], x[1], x[2]), 0, 1), flatten(x[3])); });
}

TEST_CASE("record a published resnet", "[.]") {
  const Device device = record_device();
  const StateDict weights = load_safetensors(record_folder() + "/published");
  Record{}.write([&](Record& record) {
    example::ResNet model(weights.contains("layer1.0.conv3.weight") ? example::kResNet50 : example::kResNet18);
    model.load_state_dict(weights);
    model.eval().to(device).to(channels_last);
    const NoGrad no_grad;
    const Tensor images = randn({2, 3, 224, 224});
    record.add("call", List{images, model(images.to(device))});
    save_safetensors(record_folder() + "/saved", model.state_dict());
  });
}

}  // namespace ferry::testing
