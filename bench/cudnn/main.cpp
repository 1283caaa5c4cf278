// The convolutions and the attention of three models on their own: forward and backward, in bf16.
// torch_peer.py runs the same in PyTorch.
#include <ferry/ferry.h>

#include "bench/common/timing.h"

using namespace ferry;

namespace {

using std::int64_t;

/// A convolution with a square kernel on square images, which a model has `count` of.
struct Layer {
  int64_t in, out, side, kernel, stride, padding, count = 1;
};

std::vector<Layer> resnet50() {
  std::vector<Layer> layers{{3, 64, 224, 7, 2, 3}};
  int64_t in = 64, side = 56, width = 64;
  for (const int64_t blocks : {3, 4, 6, 3}) {
    const int64_t stride = width == 64 ? 1 : 2, after = side / stride;
    layers.insert(layers.end(), {{in, width, side, 1, 1, 0},
                                 {width, width, side, 3, stride, 1},
                                 {in, 4 * width, side, 1, stride, 0},
                                 {width, 4 * width, after, 1, 1, 0, blocks},
                                 {4 * width, width, after, 1, 1, 0, blocks - 1},
                                 {width, width, after, 3, 1, 1, blocks - 1}});
    in = 4 * width;
    side = after;
    width *= 2;
  }
  return layers;
}

void add_convolutions(const std::string& name, int64_t batch, int calls, const std::vector<Layer>& layers) {
  bench::add(name, cuda(), calls, [=]() -> bench::Case {
    const auto random = [](const Shape& shape) { return randn(shape, {bf16, cuda()}).to(channels_last); };
    std::vector<std::function<void()>> steps;
    for (const Layer& layer : layers) {
      const Tensor x = random({batch, layer.in, layer.side, layer.side}).requires_grad_();
      const Tensor w = random({layer.out, layer.in, layer.kernel, layer.kernel}).requires_grad_();
      const Conv2dOptions options{.stride = layer.stride, .padding = layer.padding};
      const Tensor g = randn_like(conv2d(x, w, {}, options));
      steps.insert(steps.end(), layer.count, [=] { grad({conv2d(x, w, {}, options)}, {x, w}, {.grad_outputs = {g}}); });
    }
    return {[=] {
      for (const auto& step : steps) step();
    }};
  });
}

bench::Case gpt2_attention() {
  const Tensor packed = randn({16, 1024, 3 * 768}, {bf16, cuda(), true}), g = randn({16, 1024, 768}, {bf16, cuda()});
  return {[=] {
    std::vector<Tensor> parts = chunk(packed, 3, 2);
    for (Tensor& part : parts) part = transpose(unflatten(part, 2, {12, 64}), 1, 2);
    const Tensor out = scaled_dot_product_attention(parts[0], parts[1], parts[2], {.is_causal = true});
    grad({flatten(transpose(out, 1, 2), 2)}, {packed}, {.grad_outputs = {g}});
  }};
}

}  // namespace

int main(int argc, char** argv) {
  add_convolutions("tiny", 1, 100, {{8, 8, 8, 3, 1, 1}});
  // The generator's transposed layers are the same three maps as the discriminator's.
  add_convolutions("dcgan", 128, 20,
                   {{3, 64, 64, 4, 2, 1, 2},
                    {64, 128, 32, 4, 2, 1, 2},
                    {128, 256, 16, 4, 2, 1, 2},
                    {256, 512, 8, 4, 2, 1, 2},
                    {512, 1, 4, 4, 1, 0}});
  add_convolutions("resnet50", 128, 4, resnet50());
  bench::add("gpt2_attention", cuda(), 20, gpt2_attention);
  return bench::run(argc, argv);
}
