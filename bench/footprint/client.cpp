// A one-file client: it prints a first result, and with an argument goes on to train a model and save it.
#include <ferry/ferry.h>

#include <cstdio>

using namespace ferry;

int main(int argc, char** argv) {
  nn::Sequential model(nn::Linear(4, 32), nn::ReLU(), nn::Linear(32, 3));
  const Tensor x = randn({64, 4}), y = randint(0, 3, {64});
  std::printf("loss %.3f\n", cross_entropy(model(x), y).item());
  if (argc < 2) return 0;

  optim::AdamW optimizer(model.parameters(), {.lr = 0.01});
  const auto step = compile([&] {
    optimizer.zero_grad();
    Tensor loss = cross_entropy(model(x), y);
    loss.backward();
    optimizer.step();
    return loss;
  });
  for (int i = 0; i < 200; ++i) step();
  std::printf("loss %.3f\n", step().item());
  save_safetensors(argv[1], model.state_dict());
}
