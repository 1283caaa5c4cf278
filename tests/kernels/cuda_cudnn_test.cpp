// The fallbacks give the same values, so these tests also count what cuDNN ran.
#include <ferry/precision.h>

#include "engine/op.h"
#include "kernels/cuda/cudnn/calls.h"
#include "kernels/cuda/launch.h"
#include "tests/support/testing.h"

using namespace ferry;
using namespace ferry::testing;
namespace cudnn = kernels::cudnn;

namespace {

using Operation = std::function<Tensor(const List&)>;

Device device_with_cudnn() {
  const Device device = gpu_devices().back();
  auto& stream = static_cast<kernels::CudaStream&>(kernels::cuda_backend(device.index()).compute());
  if (!cudnn::available(stream)) SKIP(cudnn::activity().last_refusal);
  return device;
}

Device device_with_flash() {
  if (!cudnn::attention_built()) SKIP("built without cudnn-frontend");
  return device_with_cudnn();
}

/// The result, then the inputs' gradients. Every dtype gets the very same values.
List outcome(const Operation& operation, const std::vector<Shape>& shapes, DType dtype, const Device& device) {
  Generator generator{.seed = 5};
  const DType grain = dtype == f64 || dtype == f32 ? f32 : dtype;
  List inputs;
  for (const Shape& shape : shapes)
    inputs.push_back(randn(shape, {grain, device}, generator).to(dtype).requires_grad_());
  const Tensor out = operation(inputs);
  List all = grad({out}, inputs, {.grad_outputs = {randn_like(out, {grain}, generator).to(out.dtype())}});
  all.insert(all.begin(), out);
  return all;
}

/// That cuDNN runs `runs` times, and that the error of each result, as a share of its norm, is a few roundings.
void check_cudnn(const Operation& operation, const std::vector<Shape>& shapes, DType dtype, const Device& device,
                 std::uint64_t runs) {
  CAPTURE(dtype, shapes[0], shapes.back());
  const std::uint64_t before = cudnn::activity().runs;
  cudnn::activity().last_refusal.clear();
  const List got = outcome(operation, shapes, dtype, device);
  INFO(cudnn::activity().last_refusal);
  CHECK(cudnn::activity().runs - before == runs);

  const Scoped general(modes().decompose, true);
  const List wanted = outcome(operation, shapes, dtype, device);
  CHECK(cudnn::activity().runs - before <= runs);
  const double tolerance = dtype == bf16 ? 1e-2 : dtype == f16 ? 1.5e-3 : dtype == f32 ? 2e-5 : 1e-12;  // TF32: 3e-4
  for (std::size_t i = 0; i < got.size(); ++i) {
    CAPTURE(i);
    CHECK((norm(got[i].to(f64) - wanted[i]) / norm(wanted[i].to(f64))).item() < tolerance);
  }
}

/// Attention on a projection [batch, length, 3 * heads * 64], as a transformer calls it.
Tensor on_packed(const Tensor& projection, const AttentionOptions& options) {
  List parts = chunk(projection, 3, 2);
  for (Tensor& part : parts) part = transpose(unflatten(part, 2, {-1, 64}), 1, 2);
  return flatten(transpose(scaled_dot_product_attention(parts[0], parts[1], parts[2], options), 1, 2), 2);
}

}  // namespace

TEST_CASE("cuDNN runs all three maps of a convolution, at full precision", "[cudnn][gpu]") {
  const Device device = device_with_cudnn();
  for (const DType dtype : {bf16, f16, f32, f64}) {
    for (const MemoryFormat format : {channels_last, MemoryFormat::contiguous}) {
      CAPTURE(format);
      const auto with = [&](const Conv2dOptions& options) {
        return [=](const List& in) { return conv2d(in[0].to(format), in[1].to(format), {}, options); };
      };
      check_cudnn(with({.padding = 1}), {{8, 64, 14, 14}, {32, 64, 3, 3}}, dtype, device, 3);
      check_cudnn(with({.stride = 2, .padding = 3}), {{2, 3, 33, 30}, {16, 3, 7, 7}}, dtype, device, 3);
      check_cudnn(with({.dilation = {1, 2}, .groups = 4}), {{2, 32, 9, 9}, {32, 8, 3, 3}}, dtype, device, 3);
    }
  }
}

TEST_CASE("cuDNN takes transposed, depthwise, pointwise and misaligned convolutions", "[cudnn][gpu]") {
  const Device device = device_with_cudnn();
  const auto up = [](const List& in) {
    return conv_transpose2d(in[0].to(channels_last), in[1], {}, {.stride = 2, .padding = 1, .output_padding = 1});
  };
  const auto depthwise = [](const List& in) { return conv2d(in[0].to(channels_last), in[1], {}, {.groups = 16}); };
  const auto plain = [](const List& in) { return conv2d(in[0].to(channels_last), in[1]); };
  const auto shifted = [](const List& in) { return conv1d(slice(in[0], 0, 1), in[1]); };
  for (const DType dtype : {bf16, f32}) {
    check_cudnn(up, {{4, 16, 8, 8}, {16, 3, 4, 4}}, dtype, device, 3);
    check_cudnn(depthwise, {{4, 16, 8, 8}, {16, 1, 3, 3}}, dtype, device, 3);
    check_cudnn(plain, {{4, 16, 8, 8}, {24, 16, 1, 1}}, dtype, device, 3);
    check_cudnn(plain, {{4, 16, 4, 4}, {1, 16, 4, 4}}, dtype, device, 3);
    check_cudnn(shifted, {{3, 3, 7}, {5, 3, 2}}, dtype, device, 3);
  }
}

TEST_CASE("images of few channels give the same convolution in blocks", "[cudnn][gpu]") {
  const Device device = device_with_cudnn();
  const auto check = [&](const Shape& image, const Shape& weight, const Conv2dOptions& options) {
    const auto convolve = [&](const List& in) { return conv2d(in[0], in[1].to(channels_last), {}, options); };
    check_cudnn(convolve, {image, weight}, f16, device, 3);
  };
  check({2, 2, 9, 8}, {8, 2, 3, 3}, {.padding = 1});                           // the whole kernel is a block
  check({2, 7, 20, 23}, {8, 7, 7, 8}, {.stride = {2, 3}, .padding = {0, 5}});  // a stride is, and some input is unread
  check({3, 3, 9, 11}, {5, 3, 2, 1}, {.stride = 3});                           // there are gaps between blocks
}

TEST_CASE("what cuDNN refuses still works, and is counted", "[cudnn][gpu]") {
  const Device device = device_with_cudnn();
  const std::uint64_t before = cudnn::activity().refusals;
  const Tensor one = ones({1, 1, 1, 1}, {f32, device});
  CHECK(holds(conv_transpose2d(one, one, {}, {.output_padding = 1, .dilation = 2}), {1, 0, 0, 0}));
  CHECK(cudnn::activity().refusals == before + 1);
  if (!cudnn::attention_built()) return;
  const Tensor very_wide = ones({2, 2048}, {bf16, device, true});
  CHECK(matches(grad(sum(scaled_dot_product_attention(very_wide, very_wide, very_wide)), very_wide), very_wide));
  CHECK(cudnn::activity().refusals > before + 1);
}

TEST_CASE("flash attention matches its decomposition", "[cudnn][gpu]") {
  const Device device = device_with_flash();
  const auto causal = [](const List& in) { return on_packed(in[0], {.is_causal = true}); };
  const auto plain = [](const List& in) { return scaled_dot_product_attention(in[0], in[1], in[2], {.scale = 0.2}); };
  const auto skewed = [](const List& in) {
    return scaled_dot_product_attention(in[0], in[1], slice(in[2], -1, 1), {.is_causal = true});
  };
  check_cudnn(causal, {{2, 256, 3 * 128}}, bf16, device, 2);
  check_cudnn(causal, {{1, 37, 3 * 64}}, f16, device, 2);
  check_cudnn(plain, {{2, 3, 50, 32}, {2, 1, 131, 32}, {2, 1, 131, 16}}, f16, device, 2);
  check_cudnn(skewed, {{2, 70, 16}, {2, 20, 16}, {2, 20, 17}}, bf16, device, 2);
}

TEST_CASE("flash attention takes masks that hide whole blocks and whole rows", "[cudnn][gpu]") {
  const Device device = device_with_flash();
  const Tensor allowed = arange(328, {i64, device}) >= tensor({0, 300}, {2, 1, 1, 1}, {i64, device});
  const Tensor slopes = randn({2, 328, 328}, {f32, device});
  for (const DType dtype : {bf16, f16}) {
    check_cudnn([&](const List& in) { return on_packed(in[0], {.mask = allowed, .is_causal = true}); },
                {{2, 328, 3 * 128}}, dtype, device, 2);
    check_cudnn([&](const List& in) { return on_packed(in[0], {.mask = slopes}); }, {{2, 328, 3 * 128}}, dtype, device,
                2);
  }
}

TEST_CASE("flash attention copies neither a packed projection nor its result", "[cudnn][gpu]") {
  const Device device = device_with_flash();
  const Tensor projection = randn({2, 256, 3 * 128}, {bf16, device});
  const std::size_t before = memory_stats(device).live_bytes, result_bytes = 2 * 256 * 128 * 2;
  reset_peak_memory(device);
  CHECK(on_packed(projection, {.is_causal = true}).is_contiguous());
  CHECK(memory_stats(device).peak_bytes - before < 2 * result_bytes);
}

TEST_CASE("flash attention writes the gradient of a packed projection in place", "[cudnn][gpu]") {
  const Device device = device_with_flash();
  const Tensor projection = randn({2, 256, 3 * 128}, {bf16, device, true});
  const Tensor out = on_packed(projection, {.is_causal = true}), incoming = randn_like(out);
  const std::uint64_t before = kernels::cuda::launch_count();
  CHECK(grad(out, projection, {.grad_outputs = {incoming}}).is_contiguous());
  CHECK(kernels::cuda::launch_count() == before);
}

TEST_CASE("flash attention has a second derivative", "[cudnn][gpu]") {
  const auto gradient = [](const List& in) {
    return grad(sum(square(on_packed(in[0], {.is_causal = true}).to(f32))), in[0], {.create_graph = true});
  };
  const Device device = device_with_flash();
  const std::uint64_t before = cudnn::activity().runs;
  const Tensor got = outcome(gradient, {{1, 37, 3 * 64}}, f16, device)[1].to(f32);
  CHECK(cudnn::activity().runs > before);
  const Scoped general(modes().decompose, true);
  const Tensor wanted = outcome(gradient, {{1, 37, 3 * 64}}, f16, device)[1].to(f32);
  CHECK((norm(got - wanted) / norm(wanted)).item() < 3e-3);
}

TEST_CASE("cuDNN repeats to the bit in deterministic mode", "[cudnn][gpu]") {
  const Device device = device_with_flash();
  const Deterministic repeatable;
  const auto check_repeats = [&](const Operation& operation, const std::vector<Shape>& shapes, DType dtype,
                                 std::uint64_t runs) {
    check_cudnn(operation, shapes, dtype, device, runs);
    const List first = outcome(operation, shapes, dtype, device), second = outcome(operation, shapes, dtype, device);
    for (std::size_t i = 0; i < first.size(); ++i) CHECK(all(first[i] == second[i]).item<bool>());
  };
  const auto convolve = [](const List& in) { return conv2d(in[0].to(channels_last), in[1], {}, {.stride = 2}); };
  check_repeats(convolve, {{32, 16, 33, 33}, {16, 16, 3, 3}}, f32, 3);
  check_repeats(convolve, {{32, 16, 33, 33}, {16, 16, 3, 3}}, bf16, 3);
  check_repeats([](const List& in) { return on_packed(in[0], {.is_causal = true}); }, {{4, 1024, 3 * 256}}, bf16, 2);
}
