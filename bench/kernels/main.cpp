// Memory-bound kernels on a GPU: plain ops on 16384 x 8192 elements, and layers at the sizes of ResNet-50 and GPT-2.
#include <ferry/ferry.h>

#include "bench/common/timing.h"

using namespace ferry;

namespace {

using Input = const Tensor&;

double bytes(Input x) { return static_cast<double>(x.numel() * itemsize(x.dtype())); }

/// `passes` is how many tensors of that size the op must read or write.
void add_op(const std::string& name, DType dtype, int passes, const std::function<Tensor(Input, Input)>& op) {
  bench::add(name + '_' + std::string(to_string(dtype)), cuda(), 10, [=]() -> bench::Case {
    const Tensor a = randn({16384, 8192}, {dtype, cuda()}), b = randn_like(a);
    return {[=] { op(a, b); }, passes * bytes(a)};
  });
}

/// A layer that is written from primitives, of a bf16 input and a weight for each column.
void add_compiled(const std::string& name, const Shape& shape, const std::function<Tensor(Input, Input)>& layer) {
  bench::add(name + "_compiled_bf16", cuda(), 10, [=]() -> bench::Case {
    const Tensor x = randn(shape, {bf16, cuda()}), weight = randn({shape.back()}, {bf16, cuda()});
    const auto step = compile([=](Input input) { return layer(input, weight); });
    return {[=] { step(x); }, bytes(x) + bytes(step(x))};
  });
}

/// Times a layer on bf16, forward and then backward alone. Backward counts the input twice if it `rereads` it.
template <class Make>
void add_layer(const std::string& name, const Shape& shape, const Make& make, bool rereads = true) {
  for (const bool backward : {false, true}) {
    bench::add(name + (backward ? "_backward_bf16" : "_bf16"), cuda(), 10, [=]() -> bench::Case {
      const auto layer = std::make_shared<decltype(make())>(make());
      layer->to(cuda());
      Tensor x = randn(shape, {bf16, cuda()});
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

/// 16384 ids into GPT-2's table. A power of a uniform draw makes a few of them frequent, as in text.
bench::Case embedding_backward() {
  const Tensor table = randn({50304, 768}, {.device = cuda(), .requires_grad = true});
  const Tensor y = embedding((pow(rand({16384}, {.device = cuda()}), 4) * 50257).to(i64), table), g = randn_like(y);
  return {[=] { (void)grad(y, table, {.grad_outputs = {g}, .retain_graph = true}); }, bytes(table) + bytes(y)};
}

}  // namespace

int main(int argc, char** argv) {
  add_op("copy", f32, 2, [](Input a, Input b) { return b.copy_(a); });
  add_op("add", f32, 3, [](Input a, Input b) { return a + b; });
  add_op("add_row", f32, 2, [](Input a, Input b) { return a + b[0]; });
  add_op("transpose", f32, 2, [](Input a, Input /*b*/) { return transpose(a, 0, 1).contiguous(); });
  add_op("sum_all", f32, 1, [](Input a, Input /*b*/) { return sum(a); });
  add_op("sum_dim0", f32, 1, [](Input a, Input /*b*/) { return sum(a, 0); });
  add_op("sum_dim1", f32, 1, [](Input a, Input /*b*/) { return sum(a, 1); });
  add_op("gelu", bf16, 2, [](Input a, Input /*b*/) { return gelu(a, Approximate::tanh); });
  add_op("softmax", bf16, 2, [](Input a, Input /*b*/) { return softmax(a, 1); });
  add_compiled("own_rms_norm_768", {262144, 768}, [](Input x, Input weight) {
    const Tensor wide = x.to(f32);
    return (wide * rsqrt(mean(wide * wide, -1, true) + 1e-6)).to(x.dtype()) * weight;
  });
  add_compiled("own_gate_8192", {16384, 8192}, [](Input x, Input /*weight*/) {
    const std::vector<Tensor> halves = chunk(x, 2, -1);
    return halves[0] * sigmoid(halves[0]) * halves[1];
  });
  add_layer("layer_norm_768", {262144, 768}, [] {
    nn::LayerNorm norm(768);
    norm.to(bf16);
    return norm;
  });
  add_layer("batch_norm_64x56", {128, 64, 56, 56}, [] { return nn::BatchNorm2d(64); });
  add_layer("batch_norm_256x56", {128, 256, 56, 56}, [] { return nn::BatchNorm2d(256); });
  add_layer("batch_norm_1024x14", {128, 1024, 14, 14}, [] { return nn::BatchNorm2d(1024); });
  add_layer(
      "max_pool_64x112", {128, 64, 112, 112}, [] { return nn::MaxPool2d(3, {.stride = 2, .padding = 1}); }, false);
  bench::add("embedding_backward_f32", cuda(), 10, embedding_backward);
  return bench::run(argc, argv);
}
