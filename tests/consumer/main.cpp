// Trains the demo's model on two devices, to tell ten noisy patterns apart.
#include <ferry/ferry.h>

using namespace ferry;

int main() {
  const comm::Group group({cpu(0), cpu(1)});
  nn::Sequential model(nn::Linear(784, 512), nn::ReLU(), nn::Linear(512, 512), nn::ReLU(), nn::Linear(512, 10));
  optim::AdamW optimizer(model.to(group).parameters());
  const auto step = compile([&](const Tensor& x, const Tensor& y) {
    optimizer.zero_grad();
    Tensor loss = cross_entropy(model(x), y);
    loss.backward();
    optimizer.step();
    return loss;
  });
  const Tensor patterns = randn({10, 784});
  double loss = 0;
  for (int i = 0; i < 12; ++i) {
    const Tensor labels = randint(0, 10, {32});
    loss = step(comm::shard(index_select(patterns, 0, labels) + randn({32, 784}), group), labels).item();
  }
  try {
    (void)matmul(patterns, patterns);
  } catch (const Error&) {  // which crosses the library's edge with its type
    return loss < 0.1 ? 0 : 1;
  }
  return 1;
}
