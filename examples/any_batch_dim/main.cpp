// Model code that knows nothing of devices, on four of them: a translator with two encoders, whose batch is dim 1 and
// whose state is made in forward, and a UNet whose shared encoder moves between forward and backward.
#include <ferry/ferry.h>

#include "examples/common/program.h"
#include "examples/common/verify.h"
#include "examples/models/unet.h"

using namespace ferry;

namespace {

constexpr std::int64_t kSymbols = 9, kWidth = 6, kBatch = 5;

/// Sequences are [steps, batch].
struct Translator : nn::Module {
  Translator() {
    for (int i = 0; i < 2; ++i) encoders.emplace_back(kWidth, kWidth);
  }

  Tensor forward(const std::vector<Tensor>& sources, const Tensor& previous) {
    Tensor summary = zeros({1, previous.size(1), kWidth}, {f64, previous.device()});
    for (std::size_t i = 0; i < sources.size(); ++i) summary = summary + encoders[i](table(sources[i])).state.h;
    const Tensor blank = zeros(summary.shape(), {f64});  // on the CPU, and it still finds its way
    return head(decoder(table(previous), nn::LSTMState{summary, blank}).output);
  }

  nn::Embedding table{kSymbols, kWidth};
  std::vector<nn::LSTM> encoders;
  nn::LSTM decoder{kWidth, kWidth};
  nn::Linear head{kWidth, kSymbols};
  FERRY_MEMBERS(table, encoders, decoder, head)
};

template <class Model>
Tensor train_translator(Model model) {
  optim::SGD sgd(model.to(f64).parameters(), {.lr = 0.5});
  for (int step = 0; step < 5; ++step) {
    const std::vector sources{randint(0, kSymbols, {3, kBatch}), randint(0, kSymbols, {7, kBatch})};
    const Tensor target = randint(0, kSymbols, {4, kBatch});
    sgd.zero_grad();
    cross_entropy(flatten(model(sources, slice(target, 0, 0, -1)), 0, 1), flatten(slice(target, 0, 1))).backward();
    sgd.step();
  }
  return example::joined(model.parameters());
}

Tensor unet_gradients(const std::optional<comm::Group>& group) {
  manual_seed(0);
  example::UNet model(1, 2);
  model.to(f64);
  Tensor views = randn({2, kBatch, 1, 8, 8}, {f64});
  if (group) {
    model.to(*group);
    views = comm::shard(views, *group, 1);
  }
  const Tensor loss = mse_loss(model(views[0], views[1]), views[0]);
  model.encoder.to(cpu(1));
  loss.backward();
  std::vector<Tensor> gradients = model.parameters();
  for (Tensor& parameter : gradients) parameter = parameter.grad();
  return example::joined(gradients);
}

void run(const comm::Group& group) {
  manual_seed(0);
  const Tensor wanted = train_translator(Translator());
  manual_seed(0);
  example::verify("The translator's weights", train_translator(nn::DataParallel(Translator(), group, {.dim = 1})),
                  wanted);
  example::verify("The UNet's gradients", unet_gradients(group), unet_gradients(std::nullopt));
}

}  // namespace

int main(int argc, char** argv) {
  return example::Program("Any batch dim, shared layers and tensors made in forward, on a group")
      .run_on_group(argc, argv, run, 4);
}
