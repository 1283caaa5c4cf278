// Matmuls that share an operand, or whose results are summed, run as one. The values are small whole numbers, so every
// order of sums gives the same result.
#include <algorithm>

#include "tests/engine/compile/compiled_checks.h"
#include "tests/support/groups.h"

using namespace ferry;
using namespace ferry::testing;

namespace {

constexpr int64_t kTokens = 4096, kFeatures = 64;

Tensor small_wholes(const Shape& shape, const Device& device) { return randint(-1, 2, shape).to(f32).to(device); }

int64_t matmuls_in(const Profile& profile) {
  return std::ranges::count_if(profile.kernels, [](const Profile::Kernel& kernel) {
    return kernel.name == "linear" || kernel.name == "matmul";
  });
}

/// `function`, after something that takes more memory than it does. No merge then raises the peak.
ListMap below_peak(const ListMap& function) {
  return [function](const List& in) {
    const Tensor large = cumsum(expand(flatten(in[0]), {16, -1}), 0);
    const Tensor unchanged = in[0] + 0 * max(large);
    List inputs = in;
    inputs[0] = unchanged;
    return function(inputs);
  };
}

/// x, and the weights of three projections.
List projected_inputs(const Device& device, bool transposed = false) {
  List inputs{small_wholes({kTokens, kFeatures}, device)};
  for (const int64_t width : {32, 8, 16})
    inputs.push_back(small_wholes(transposed ? Shape{kFeatures, width} : Shape{width, kFeatures}, device));
  return inputs;
}

Tensor side_by_side(const List& parts) { return clamp(cat(parts, 1), -2, 2); }

}  // namespace

DEVICE_TEST("three projections of one input are one matmul, and so are their gradients", "[compile][merged]") {
  for (const bool transposed : {false, true}) {
    CAPTURE(transposed);
    const ListMap layer = [&](const List& in) {
      const auto project = [&](int i) { return transposed ? matmul(in[0], in[i]) : linear(in[0], in[i]); };
      return List{side_by_side({project(1), project(2), project(3)})};
    };
    CHECK(matmuls_in(check_compiled(below_peak(with_gradients(layer)), projected_inputs(device, transposed), 0)) == 3);
  }
}

DEVICE_TEST("merged projections keep their biases, and a result that the caller gets", "[compile][merged]") {
  List inputs = projected_inputs(device);
  for (const int64_t width : {32, 8, 16}) inputs.push_back(small_wholes({width}, device));
  const ListMap layer = [](const List& in) {
    const Tensor q = linear(in[0], in[1], in[4]), k = linear(in[0], in[2], in[5]), v = linear(in[0], in[3], in[6]);
    return List{side_by_side({q, v}), k};
  };
  CHECK(matmuls_in(check_compiled(below_peak(layer), inputs, 0)) == 1);
}

DEVICE_TEST("matmuls stay apart if one would not give their values", "[compile][merged]") {
  const List inputs{small_wholes({kTokens, kFeatures}, device), small_wholes({kFeatures, kFeatures}, device),
                    small_wholes({kFeatures, kFeatures}, device)};
  const auto of_two = [](const std::function<List(const Tensor&, const Tensor&)>& combine) -> ListMap {
    return [combine](const List& in) { return combine(linear(abs(in[0]), in[1]), linear(-in[0], in[2])); };
  };
  CHECK(matmuls_in(check_compiled(below_peak(of_two([](auto& a, auto& b) { return List{a + b}; })), inputs, 0)) == 1);

  const std::vector<ListMap> functions{of_two([](auto& a, auto& b) { return List{a - b}; }),
                                       of_two([](auto& a, auto& b) { return List{a + 2 * b}; }),
                                       of_two([](auto& a, auto& b) { return List{a + b + relu(b)}; }),
                                       of_two([](auto& a, auto& b) {
                                         return List{a + b, b * 3};
                                       }),
                                       of_two([](auto& a, auto& b) { return List{a + roll(b, {1}, {0})}; }),
                                       of_two([](auto& a, auto& b) {
                                         const Tensor first = a + 1;
                                         return List{first + b, first};
                                       }),
                                       [](const List& in) {  // the input changes in between
                                         Tensor x = in[0].clone();
                                         const Tensor a = linear(x, in[1]);
                                         x *= 2;
                                         return List{side_by_side({a, linear(x, in[2])})};
                                       },
                                       [](const List& in) {  // the second weight is made of the first result
                                         const Tensor a = linear(in[0], in[1]);
                                         return List{linear(in[0], clamp(narrow(a, 0, 0, kFeatures), -1, 1))};
                                       }};
  for (std::size_t i = 0; i < functions.size(); ++i) {
    CAPTURE(i);
    CHECK(matmuls_in(check_compiled(below_peak(functions[i]), inputs, 0)) == 2);
  }
}

TEST_CASE("a merged sum of matmuls loses neither digits nor range", "[compile][merged]") {
  const auto inputs_of = [](DType dtype, double left, double right) {
    const Tensor weight = ones({kFeatures, kFeatures}, {dtype});
    return List{ones({2 * kTokens, kFeatures}, {dtype}), weight * left, weight * right};
  };
  const auto summed = [](DType first, DType sum) {
    return below_peak([=](const List& in) {
      return List{linear(abs(in[0]), in[1]).to(first).to(sum) + linear(in[0] * 2, in[2]).to(sum)};
    });
  };
  CHECK(matmuls_in(check_compiled(summed(bf16, f32), inputs_of(f32, 1, 1001), 0)) == 2);
  CHECK(matmuls_in(check_compiled(summed(f16, f32), inputs_of(f16, 600, 300), 0)) == 2);
  CHECK(matmuls_in(check_compiled(summed(f16, f16), inputs_of(f16, 6, 3), 0)) == 1);
}

DEVICE_TEST("matmuls of any mix of shared operands give the values of eager ones", "[compile][merged]") {
  Generator draws{.seed = 5};
  for (int trial = 0; trial < 12; ++trial) {
    CAPTURE(trial);
    const auto picks = randint(0, 12, {24}, {}, draws).to_vector<int64_t>();
    const ListMap tangle = [&](const List& in) {
      List values{in[0], flip(in[0], 0)}, weights{in[1], in[2], transpose(in[1], 0, 1), -in[2]};
      for (std::size_t i = 0; i < picks.size(); i += 3) {
        const Tensor product = linear(values[picks[i] % values.size()], weights[picks[i + 1] % weights.size()]);
        values.push_back(picks[i + 2] % 2 == 0 ? clamp(product, -1, 1) : values.back());
        values[0] = picks[i + 2] % 3 == 0 ? values[0] : clamp(values[0] + product, -1, 1);
      }
      return List{sum(stack(values), 0)};
    };
    const Shape square{kFeatures, kFeatures};
    check_compiled(
        below_peak(with_gradients(tangle)),
        {small_wholes({kTokens, kFeatures}, device), small_wholes(square, device), small_wholes(square, device)}, 1e-5);
  }
}

DEVICE_TEST("attention reads merged projections, and writes their gradients side by side", "[compile][merged]") {
  const DType dtype = device.is_cuda() ? bf16 : f32;
  for (const int64_t key_heads : {1, 2}) {
    CAPTURE(key_heads);
    List inputs{randn({64, 64, 256}, {dtype, device})};
    for (const int64_t heads : {int64_t{2}, key_heads, key_heads})
      inputs.push_back(randn({heads * 32, 256}, {dtype, device}) / 16);
    const ListMap layer = [](const List& in) {
      const Tensor normed = rms_norm(in[0], {256});
      const auto heads = [&](int i) { return transpose(unflatten(linear(normed, in[i]), 2, {-1, 32}), 1, 2); };
      const auto rotated = [](const Tensor& x) {
        const List halves = chunk(x, 2, 3);
        return cat({halves[0] - halves[1], halves[1] + halves[0]}, 3);
      };
      const Tensor q = rotated(heads(1)), k = rotated(heads(2)), v = heads(3);
      return List{scaled_dot_product_attention(q, k, v, {.is_causal = true, .enable_gqa = true})};
    };
    const Profile profile = check_compiled(below_peak(with_gradients(layer)), inputs, dtype == f32 ? 1e-5 : 2e-2);
    CHECK(matmuls_in(profile) <= (device.is_cuda() ? 3 : 5));  // the CPU's kernel writes its gradients densely
  }
}

GROUP_TEST("each rank merges the projections of its share", "[compile][merged]") {
  List inputs = projected_inputs(cpu());
  inputs[0] = comm::shard(small_wholes({kTokens * group.size() + 1, kFeatures}, cpu()), group);
  for (std::size_t i = 1; i < inputs.size(); ++i) inputs[i] = inputs[i].to(group);
  const ListMap layer = [](const List& in) {
    return List{side_by_side({linear(in[0], in[1]), linear(in[0], in[2]), linear(in[0], in[3])})};
  };
  check_compiled(with_gradients(layer), inputs, 0);
}

TEST_CASE("ranks merge matmuls of their own, and not those whose replicas must agree", "[compile][merged]") {
  const comm::Group group(cpus(2));
  const Tensor x = small_wholes({2 * kTokens, kFeatures}, cpu());
  const Tensor w = small_wholes({kFeatures, kFeatures}, cpu()).to(group), u = -w;
  const auto step = compile([&](const Tensor& input) {
    const Tensor large = cumsum(expand(input, {16, -1, -1}), 0);  // so that no merge raises the peak
    const Tensor same = input + 0 * max(large, 0);
    return linear(abs(same), w) + linear(-same, u);
  });
  CHECK(matmuls_in(step.profile(comm::shard(x, group))) == 2);
  CHECK(matmuls_in(step.profile(x.to(group))) == 4);
}

TEST_CASE("no merge raises the peak of memory", "[compile][merged]") {
  const comm::DryRun dry({});
  constexpr int64_t kRows = 1 << 15, kWidth = 1024;
  const Tensor x = zeros({kRows, kWidth}, {bf16, cuda()}), weights = zeros({3, kWidth, kWidth}, {bf16, cuda()});
  const auto step = compile([&] {
    List largest;
    for (const Tensor& w : unbind(weights, 0)) largest.push_back(max(cumsum(linear(x, w), 1)));
    return stack(largest);
  });
  const comm::DryRunReport report = dry.measure([&] { step(); });
  CHECK(report.peak_bytes - report.held_bytes < std::size_t{kRows * kWidth * 2 * 3});
}
