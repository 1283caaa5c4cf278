// Attention for few queries, as in decoding. The CPU gives the wanted values.
#include "tests/support/testing.h"

using namespace ferry;
using namespace ferry::testing;

namespace {

struct CacheSizes {
  DType dtype;
  std::int64_t batch, heads, key_heads, queries, keys, width, value_width = width;
};

/// Beyond `key_lengths`, the cache holds NaN.
void check_few_queries(const CacheSizes& s, AttentionOptions options) {
  const Device device = gpu_devices().front();
  const NoGrad no_grad;
  const auto cache = [&](std::int64_t width) {
    const Tensor x = randn({s.batch, s.key_heads, s.keys, width}).to(s.dtype);
    if (!options.key_lengths.defined()) return x;
    return where(reshape(arange(s.keys), {-1, 1}) < reshape(options.key_lengths, {-1, 1, 1, 1}), x, kNan);
  };
  const Tensor q = transpose(randn({s.batch, s.queries, s.heads, s.width}).to(s.dtype), 1, 2);
  const Tensor k = cache(s.width), v = cache(s.value_width);
  options.enable_gqa = true;
  const Tensor wanted = scaled_dot_product_attention(q, k, v, options);

  for (Tensor* x : {&options.mask, &options.key_lengths, &options.document_offsets}) {
    if (x->defined()) *x = x->to(device);
  }
  const List in{q.to(device), k.to(device), v.to(device)};
  const auto attend = [&] { return scaled_dot_product_attention(in[0], in[1], in[2], options); };
  const Tensor got = attend().to(cpu());
  CHECK(matches(got, wanted, s.dtype == f32 ? 1e-5 : 1e-2));
  const auto step = compile(attend);
  for (int call = 0; call < 2; ++call) CHECK(matches(step().to(cpu()), got, 0));
  CHECK(step.profile().decompositions.empty());
}

Tensor whole_list(const std::vector<std::int64_t>& numbers, const Shape& shape) { return tensor(numbers, shape); }

}  // namespace

TEST_CASE("one query reads only the filled part of a cache", "[few_queries][gpu]") {
  check_few_queries({bf16, 1, 8, 2, 1, 1024, 128}, {.key_lengths = whole_list({301}, {1})});
  check_few_queries({bf16, 3, 2, 1, 1, 70, 128}, {.key_lengths = whole_list({70, 0, 1}, {3})});
  check_few_queries({bf16, 1, 2, 2, 1, 3000, 72, 128}, {.key_lengths = whole_list({2999}, {1})});
}

TEST_CASE("few queries of grouped heads keep to their window and their document", "[few_queries][gpu]") {
  AttentionOptions options{.is_causal = true};
  options.align_to_last_key = true;
  options.window = 150;
  options.key_lengths = whole_list({400, 2, 333}, {3});
  options.document_offsets = whole_list({0, 398, 1, 1, 250, 400}, {3, 2});
  check_few_queries({f16, 3, 42, 6, 4, 400, 32}, options);
}

TEST_CASE("few queries take a mask or a bias", "[few_queries][gpu]") {
  const Tensor mask = rand({8, 1, 2, 99}) < 0.5;
  select(mask, 2, 1).fill_(false);
  check_few_queries({f32, 8, 8, 2, 2, 99, 256}, {.mask = mask});
  check_few_queries({f32, 8, 8, 2, 2, 99, 256}, {.mask = where(mask, randn({8, 1, 99}), -kInf), .scale = 0.3});
}

TEST_CASE("the backward pass takes up what the kernel for few queries leaves", "[few_queries][gpu]") {
  const Device device = gpu_devices().front();
  const List in{randn({2, 4, 1, 128}).to(bf16), randn({2, 2, 200, 128}).to(bf16), randn({2, 2, 200, 128}).to(bf16)};
  const Tensor lengths = whole_list({0, 170}, {2});
  const auto gradients = [&](const Device& on) {
    List x;
    for (const Tensor& given : in) x.push_back(given.to(on).detach().requires_grad_());
    const Tensor out =
        scaled_dot_product_attention(x[0], x[1], x[2], {.enable_gqa = true, .key_lengths = lengths.to(on)});
    return grad({out}, x, {.grad_outputs = {x[0].detach()}});
  };
  const List got = gradients(device), wanted = gradients(cpu());
  for (std::size_t i = 0; i < in.size(); ++i) CHECK(matches(got[i].to(cpu()), wanted[i], 2e-2));
}
