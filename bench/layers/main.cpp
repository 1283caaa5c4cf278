// Norms, pooling and embeddings on a GPU, at the sizes of ResNet-50 and GPT-2.
#include <ferry/ferry.h>

#include "bench/common/timing.h"

using namespace ferry;

namespace {

double bytes(const Tensor& x) { return static_cast<double>(x.numel() * itemsize(x.dtype())); }

/// Times a layer forward, and backward alone. Backward counts the input twice if it must be read again.
template <class Make>
void add(const std::string& name, const Shape& shape, DType dtype, const Make& make, bool rereads = true) {
  for (const bool backward : {false, true}) {
    bench::add(name + (backward ? "_backward" : "_forward"), cuda(), 10, [=]() -> bench::Case {
      const auto layer = std::make_shared<decltype(make())>(make());
      layer->to(cuda());
      Tensor x = randn(shape, {dtype, cuda()});
      if (x.dim() == 4) x = x.to(channels_last);
      const Tensor y = layer->forward(x.requires_grad_()), g = randn_like(y);
      if (!backward) return {[=] { layer->forward(x); }, bytes(x) + bytes(y)};
      std::vector<Tensor> inputs = layer->parameters();
      inputs.push_back(x);
      return {[=] { (void)grad({y}, inputs, {.grad_outputs = {g}, .retain_graph = true}); },
              (rereads ? 2 : 1) * bytes(x) + bytes(y)};
    });
  }
}

/// 16384 ids into GPT-2's table. The `skew`-th power of a uniform draw makes a few of them frequent, as in text.
void add_embedding(const std::string& name, double skew) {
  bench::add(name, cuda(), 10, [=]() -> bench::Case {
    const Tensor table = randn({50304, 768}, {.device = cuda(), .requires_grad = true});
    const Tensor y = embedding((pow(rand({16384}, {.device = cuda()}), skew) * 50257).to(i64), table),
                 g = randn_like(y);
    return {[=] { (void)grad(y, table, {.grad_outputs = {g}, .retain_graph = true}); }, bytes(table) + bytes(y)};
  });
}

}  // namespace

int main(int argc, char** argv) {
  add("layer_norm_262144x768_bf16", {262144, 768}, bf16, [] { return nn::LayerNorm(768); });
  add("layer_norm_16384x768_f32", {16384, 768}, f32, [] { return nn::LayerNorm(768); });
  for (const Shape& size : {Shape{64, 112}, Shape{64, 56}, Shape{256, 56}, Shape{1024, 14}, Shape{512, 7}}) {
    add("batch_norm_" + std::to_string(size[0]) + 'x' + std::to_string(size[1]), {128, size[0], size[1], size[1]}, bf16,
        [=] { return nn::BatchNorm2d(size[0]); });
  }
  add("group_norm_256x56", {128, 256, 56, 56}, bf16, [] { return nn::GroupNorm(32, 256); });
  const auto add_pool = [](const std::string& name, const Shape& shape, const auto& make) {
    add(name, shape, bf16, make, false);
  };
  add_pool("max_pool_64x112", {128, 64, 112, 112}, [] { return nn::MaxPool2d(3, {.stride = 2, .padding = 1}); });
  add_pool("global_avg_pool_2048x7", {128, 2048, 7, 7}, [] { return nn::AdaptiveAvgPool2d(1); });
  add_pool("nearest_64x56", {128, 64, 56, 56}, [] { return nn::Upsample({.scale_factor = 2}); });
  add_pool("bilinear_64x56", {128, 64, 56, 56},
           [] { return nn::Upsample({.scale_factor = 2, .mode = Interpolation::bilinear}); });
  add_embedding("embedding_backward_uniform", 1);
  add_embedding("embedding_backward_skewed", 4);
  return bench::run(argc, argv);
}
