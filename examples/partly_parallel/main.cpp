// A ResNet of which only the trunk is parallel. Another net is passed into its forward, and a scalar that is averaged
// over all devices steers an update that is written by hand.
#include <ferry/ferry.h>

#include "examples/common/program.h"
#include "examples/common/verify.h"
#include "examples/models/resnet.h"

using namespace ferry;

namespace {

constexpr std::int64_t kFeatures = 6, kClasses = 3, kBatch = 11;
constexpr example::ResNetOptions kSizes{
    .blocks = {1, 1, 1, 1}, .channels = 1, .width = 2, .classes = kFeatures, .small_images = true};

struct Trunk : nn::Module {
  /// The features, and what `critic` makes of them.
  std::pair<Tensor, Tensor> forward(const Tensor& images, const nn::Linear& critic) {
    const Tensor features = resnet(images);
    return {features, critic.forward(features)};
  }

  example::ResNet resnet{kSizes};
  FERRY_MEMBERS(resnet)
};

/// The head and the critic stay on `home`.
template <class Body>
Tensor train(Body trunk, const Device& home) {
  nn::Linear head(kFeatures, kClasses), critic(kFeatures, 1);
  std::vector<Tensor> parameters = trunk.to(f64).parameters();
  for (nn::Linear* layer : {&head, &critic}) {
    for (const Tensor& parameter : layer->to(f64).to(home).parameters()) parameters.push_back(parameter);
  }
  const Tensor balance = ones({}, {f64, home});
  for (int step = 0; step < 5; ++step) {
    const Tensor images = randn({kBatch, 1, 12, 12}, {f64, home}),
                 labels = randint(0, kClasses, {kBatch}, {.device = home});
    const auto [features, scores] = trunk(images, critic);
    const Tensor penalty = mean(square(scores));  // over the whole batch, wherever it lies
    const std::vector<Tensor> gradients =
        grad({cross_entropy(head(features.to(home)), labels) + balance * penalty}, parameters);

    const NoGrad no_grad;
    for (std::size_t i = 0; i < parameters.size(); ++i) parameters[i] -= 0.02 / (1 + penalty) * gradients[i];
    balance += 0.1 * (penalty - 1);
  }
  parameters.push_back(balance);
  return example::joined(parameters);
}

void run(const comm::Group& group) {
  const Device home = group.devices().front();
  manual_seed(0);
  Trunk alone;
  alone.to(home);
  const Tensor wanted = train(std::move(alone), home);
  manual_seed(0);
  example::verify("The weights", train(nn::DataParallel(Trunk(), group), home), wanted);
}

}  // namespace

int main(int argc, char** argv) {
  return example::Program("A ResNet with a parallel trunk and a hand-written update").run_on_group(argc, argv, run, 8);
}
