// Matmuls of up to 16 rows, alone and with what compile fuses into them. The CPU gives the wanted values.
#include <cmath>

#include "kernels/runtime/backend.h"
#include "kernels/runtime/gpu_description.h"
#include "tests/engine/compile/compiled_checks.h"

using namespace ferry;
using namespace ferry::testing;

namespace {

Device few_rows_device() {
  const Device device = gpu_devices().front();
  if (!kernels::description_of(kernels::cuda_backend(device.index())).has_mma) SKIP("the GPU has no mma.sync");
  return device;
}

/// Their products and sums are exact, so any wrong term shows.
Tensor small_integers(const Shape& shape, DType dtype = bf16) { return randint(-2, 3, shape).to(dtype); }

Tensor scaled_weight(std::int64_t columns, std::int64_t terms, DType dtype = bf16) {
  return (randn({columns, terms}) / std::sqrt(terms)).to(dtype);
}

List moved_to(const Device& device, const List& tensors) {
  List moved;
  for (const Tensor& x : tensors) moved.push_back(x.to(device));
  return moved;
}

/// Compares three steps, the last from a graph, with those on the CPU. A step may write its tensors, which are compared
/// too. Returns how many kernels it takes.
std::size_t check_steps(const Device& device, const ListMap& function, const List& on_cpu, double tolerance) {
  const List on_gpu = moved_to(device, on_cpu);
  const auto step = compile([&] { return function(on_gpu); });
  for (int call = 0; call < 3; ++call) {
    const List wanted = function(on_cpu), results = step();
    for (std::size_t i = 0; i < wanted.size() + on_cpu.size(); ++i) {
      CAPTURE(call, i);
      const bool is_result = i < wanted.size();
      const std::size_t at = is_result ? i : i - wanted.size();
      CHECK(matches((is_result ? results : on_gpu)[at].to(cpu()), (is_result ? wanted : on_cpu)[at], tolerance));
    }
  }
  return step.profile().kernels.size();
}

Tensor rotated_halves(const Tensor& x, const Tensor& cosines, const Tensor& sines) {
  const List halves = chunk(x, 2, -1);
  return cat({halves[0] * cosines - halves[1] * sines, halves[1] * cosines + halves[0] * sines}, -1).to(x.dtype());
}

}  // namespace

TEST_CASE("a matmul of few rows takes weights either way, with ragged edges", "[few_rows][gpu]") {
  const Device device = few_rows_device();
  struct Case {
    DType dtype;
    std::int64_t rows, terms, columns;
    bool by_columns;
  };
  for (const auto& [dtype, rows, terms, columns, by_columns] :
       {Case{bf16, 1, 2184, 1101, false}, Case{f16, 13, 264, 4803, false}, Case{bf16, 5, 1096, 264, true},
        Case{f32, 3, 516, 1203, false}, Case{f32, 1, 300, 4804, true}}) {
    CAPTURE(dtype, rows, terms, columns);
    const auto product = [&](const List& in) {
      const Tensor weight = by_columns ? transpose(slice(in[1], 1, 8), 0, 1) : slice(in[1], 1, 8);
      return linear(slice(in[0], 1, 16), weight, in[2]);
    };
    const List in{small_integers({rows, terms + 16}, dtype),
                  small_integers(by_columns ? Shape{terms, columns + 8} : Shape{columns, terms + 8}, dtype),
                  small_integers({columns}, dtype)};
    CHECK(matches(product(moved_to(device, in)).to(cpu()), product(in), 0));
  }
}

TEST_CASE("a gated layer of few rows takes two kernels", "[few_rows][compile][gpu]") {
  const Device device = few_rows_device();
  const ListMap layer = [](const List& in) {
    const Tensor h = rms_norm(in[0], {in[0].size(1)}, in[1]);
    in[0] += linear(silu(linear(h, in[2])) * linear(h, in[3]), in[4]);
    return List{};
  };
  const auto inputs = [](std::int64_t rows) {
    return List{randn({rows, 264}).to(bf16), rand({264}).to(bf16), scaled_weight(4168, 264), scaled_weight(4168, 264),
                scaled_weight(264, 4168)};
  };
  CHECK(check_steps(device, layer, inputs(3), 3e-2) == 2);
  CHECK(check_steps(device, layer, inputs(16), 3e-2) == 3);  // one norm is quicker than one in each block
}

TEST_CASE("projections of few rows rotate their heads and write the cache", "[few_rows][compile][gpu]") {
  const Device device = few_rows_device();
  const ListMap layer = [](const List& in) {
    const auto heads = [&](int i) { return transpose(reshape(linear(in[0], in[i]), {2, 1, -1, 64}), 1, 2); };
    in[4].index_copy_(2, in[6], rotated_halves(heads(1), in[7], in[8]));
    in[5].index_copy_(2, in[6], heads(2));
    in[9].copy_(rotated_halves(heads(3), in[7], in[8]));
    return List{};
  };
  const Tensor angles = randn({32});
  const List in{randn({2, 256}).to(bf16),
                scaled_weight(128, 256),
                scaled_weight(128, 256),
                scaled_weight(384, 256),
                ones({2, 2, 5, 64}, {bf16}),
                ones({2, 2, 5, 64}, {bf16}),
                full({1}, 3, {i64}),
                cos(angles),
                sin(angles),
                zeros({2, 6, 1, 64}, {bf16})};
  CHECK(check_steps(device, layer, in, 2e-2) <= 2);

  in[6].fill_(5);
  const List on_gpu = moved_to(device, in);
  const auto beyond_the_end = [&] {
    compile([&] { layer(on_gpu); })();
    synchronize(on_gpu[0].device());
  };
  CHECK(refuses(beyond_the_end, {"index_copy_", "5"}));
  try {
    synchronize(device);
  } catch (const Error&) {
    // Ignored: the step has two bad writes, and the first may be found before the second has run.
  }
  CHECK(matches(on_gpu[5].to(cpu()), in[5], 0));
}

TEST_CASE("a residual, a layer norm and a packed projection of one row are one kernel", "[few_rows][compile][gpu]") {
  const Device device = few_rows_device();
  const ListMap layer = [](const List& in) {
    const Tensor x = in[0] + in[1], h = layer_norm(x, {256}, in[2], in[3]);
    const List parts = chunk(reshape(linear(h, transpose(in[4], 0, 1), in[5]), {1, 12, 1, 64}), 3, 1);
    in[6].index_copy_(2, in[7], parts[1]);
    return List{x, parts[0]};
  };
  const List in{randn({1, 256}), randn({1, 256}),     rand({256}),     randn({256}), scaled_weight(256, 768, f32),
                randn({768}),    ones({1, 4, 3, 64}), ones({1}, {i64})};
  CHECK(check_steps(device, layer, in, 1e-5) == 1);
}

TEST_CASE("a kernel of few rows sees its operands as they were", "[few_rows][compile][gpu]") {
  const Device device = few_rows_device();
  const ListMap layer = [](const List& in) {
    const Tensor y = linear(in[0], in[1]);
    in[1].copy_(flip(in[1], 0));
    const Tensor z = linear(in[0], in[1]);
    in[0].copy_(clamp(y - z, -2, 2));
    return List{y};
  };
  check_steps(device, layer, {small_integers({1, 256}), small_integers({256, 256})}, 0);
}
