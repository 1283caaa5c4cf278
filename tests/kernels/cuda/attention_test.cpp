// Plain and causal attention on a GPU. attention_features_test.cpp has the other kinds.
#include "engine/dispatch/stages/built_in.h"
#include "kernels/cuda/runtime/launch.h"
#include "tests/kernels/cuda/cudnn_checks.h"
#include "tests/kernels/cuda/hopper.h"
#include "tests/kernels/cuda/tensor_cores.h"

using namespace ferry;
using namespace ferry::testing;

namespace {

/// Attention on a projection [batch, length, 3 * heads * features], as a transformer calls it.
Tensor on_packed(const Tensor& projection, const AttentionOptions& options, std::int64_t features = 32) {
  List parts = chunk(projection, 3, 2);
  for (Tensor& part : parts) part = transpose(unflatten(part, 2, {-1, features}), 1, 2);
  return flatten(transpose(scaled_dot_product_attention(parts[0], parts[1], parts[2], options), 1, 2), 2);
}

/// That the three passes are all that is launched, and that they match the decomposition and repeat.
void check_own_attention(const Operation& operation, const std::vector<Shape>& shapes, DType dtype) {
  const Device device = tensor_core_device();
  List inputs;
  for (const Shape& shape : shapes) inputs.push_back(randn(shape, {dtype, device, true}));
  const std::uint64_t launches = kernels::cuda::launch_count();
  const Tensor out = operation(inputs);
  grad({out}, inputs, {.grad_outputs = {out.detach()}});
  CHECK(kernels::cuda::launch_count() - launches == 3);
  check_repeats(operation, shapes, dtype, device, 0);
}

}  // namespace

TEST_CASE("flash attention matches its decomposition", "[attention][gpu]") {
  const auto causal = [](const List& in) { return on_packed(in[0], {.is_causal = true}); };
  const auto plain = [](const List& in) { return scaled_dot_product_attention(in[0], in[1], in[2], {.scale = 0.2}); };
  const auto skewed = [](const List& in) {
    return scaled_dot_product_attention(in[0], in[1], slice(in[2], -1, 1), {.is_causal = true});
  };
  const Device device = tensor_core_device();
  check_cudnn(causal, {{2, 256, 3 * 128}}, bf16, device, 0);
  check_cudnn(plain, {{2, 3, 50, 32}, {2, 1, 131, 32}, {2, 1, 131, 16}}, f16, device, 0);
  check_cudnn(skewed, {{2, 70, 16}, {2, 20, 16}, {2, 20, 17}}, bf16, device, 0);
}

TEST_CASE("cuDNN takes the passes of long attention that it is quicker at, with grouped heads as they are",
          "[attention][cudnn][gpu]") {
  if (!cudnn::attention_built()) SKIP("built without cudnn-frontend");
  hopper_device();
  const Device device = device_with_cudnn();
  const auto plain = [](const List& in) {
    return scaled_dot_product_attention(in[0], in[1], in[2], {.enable_gqa = true});
  };
  for (const auto& [width, passes] : {std::pair(64, 0), {128, 1}, {256, 2}}) {
    check_cudnn(plain, {{2, 4, 600, width}, {2, 2, 1100, width}, {2, 2, 1100, width}}, bf16, device, passes);
  }
}

TEST_CASE("flash attention copies neither a packed projection nor its result", "[attention][gpu]") {
  const Device device = tensor_core_device();
  const Tensor projection = randn({2, 256, 3 * 128}, {bf16, device});
  const std::size_t before = memory_stats(device).live_bytes, result_bytes = 2 * 256 * 128 * 2;
  reset_peak_memory(device);
  CHECK(on_packed(projection, {.is_causal = true}).is_contiguous());
  CHECK(memory_stats(device).peak_bytes - before < 2 * result_bytes);
}

TEST_CASE("flash attention writes the gradient of a packed projection in place", "[attention][gpu]") {
  const Device device = tensor_core_device();
  const Tensor projection = randn({2, 256, 3 * 128}, {bf16, device, true});
  const Tensor out = on_packed(projection, {.is_causal = true}), incoming = randn_like(out);
  const std::uint64_t before = kernels::cuda::launch_count();
  CHECK(grad(out, projection, {.grad_outputs = {incoming}}).is_contiguous());
  CHECK(kernels::cuda::launch_count() - before == 2);
}

TEST_CASE("flash attention has a second derivative", "[attention][gpu]") {
  const auto gradient = [](const List& in) {
    return grad(sum(square(on_packed(in[0], {.is_causal = true}).to(f32))), in[0], {.create_graph = true});
  };
  const Device device = tensor_core_device();
  const Tensor got = outcome(gradient, {{1, 37, 3 * 64}}, f16, device)[1].to(f32);
  const StageScope general(Level::decomposition, &decomposition_stage(true));
  const Tensor wanted = outcome(gradient, {{1, 37, 3 * 64}}, f16, device)[1].to(f32);
  CHECK((norm(got - wanted) / norm(wanted)).item() < 3e-3);
}

TEST_CASE("ferry's attention takes a packed projection, and more heads than start together", "[attention][gpu]") {
  const auto causal = [](const List& in) { return on_packed(in[0], {.is_causal = true}, 64); };
  check_own_attention(causal, {{11, 500, 3 * 11 * 64}}, bf16);
  check_own_attention(causal, {{1, 37, 3 * 64}}, f16);
}

TEST_CASE("ferry's attention takes any numbers of queries and keys", "[attention][gpu]") {
  constexpr std::array<std::int64_t, 8> kLengths{2, 63, 64, 65, 128, 129, 330, 500};
  const auto causal = [](const List& in) {
    return scaled_dot_product_attention(in[0], in[1], in[2], {.is_causal = true, .scale = 0.1});
  };
  for (const std::int64_t queries : kLengths) {
    for (const std::int64_t keys : kLengths) {
      CAPTURE(queries, keys);
      check_own_attention(causal, {{2, 3, queries, 64}, {2, 3, keys, 64}, {2, 3, keys, 64}},
                          keys % 2 == 0 ? bf16 : f16);
    }
  }
}

TEST_CASE("ferry's attention need not be causal", "[attention][gpu]") {
  const auto plain = [](const List& in) { return scaled_dot_product_attention(in[0], in[1], in[2]); };
  for (const auto& [queries, keys] : {std::pair(197, 197), {70, 600}, {513, 9}}) {
    check_own_attention(plain, {{2, 3, queries, 64}, {2, 3, keys, 64}, {2, 3, keys, 64}}, bf16);
  }
}

TEST_CASE("ferry's attention follows scores that rise, fall or lie far from zero", "[attention][gpu]") {
  const Device device = tensor_core_device();
  for (const double slope : {-0.5, 0.05, 0.5, 30.0}) {
    for (const DType dtype : {bf16, f16}) {
      CAPTURE(slope, dtype);
      const Tensor rising = (arange(400, {f32, device}) - 200) * slope, noise = randn({2, 400, 63}, {dtype, device});
      const Tensor q = cat({8 * ones({2, 400, 1}, {dtype, device}), noise}, 2), v = randn_like(q);
      const Tensor k = cat({expand(unsqueeze(rising, 1), {2, 400, 1}).to(dtype), noise}, 2);
      const Tensor got = scaled_dot_product_attention(q, k, v, {.is_causal = true}).to(f32);
      const Tensor wanted = scaled_dot_product_attention(q.to(f32), k.to(f32), v.to(f32), {.is_causal = true});
      CHECK((norm(got - wanted) / norm(wanted)).item() < (dtype == bf16 ? 5e-3 : 1e-3));
    }
  }
}

TEST_CASE("ferry's attention stays finite for huge scores, and gives zeros for a row of -inf", "[attention][gpu]") {
  const Device device = tensor_core_device();
  const auto causal = [](const Tensor& q, const Tensor& k, const Tensor& v) {
    return scaled_dot_product_attention(q, k, v, {.is_causal = true});
  };
  for (const DType dtype : {bf16, f16}) {
    const Tensor x = sign(randn({3, 200, 64}, {dtype, device})) * 20000, v = randn_like(x);
    CHECK(matches(causal(x, x, v), v, 0));  // each query matches its own key best
  }

  const Options on{bf16, device};
  const Tensor q = full({150, 64}, 4, on), v = ones({150, 64}, on).requires_grad_();
  const Tensor out = causal(q, cat({full({100, 64}, -3e38, on), zeros({50, 64}, on)}, 0), v);
  CHECK(matches(out, cat({zeros({100, 64}, on), ones({50, 64}, on)}, 0), 0));
  const Tensor gradient = grad(sum(out), v).to(f32);
  CHECK(holds(max(abs(slice(gradient, 0, 0, 100))), {0}, 0));
  CHECK(holds(sum(gradient), {50 * 64}, 1e-2));
}
