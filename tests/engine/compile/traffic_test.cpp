// The passes that spare a training step's memory traffic: carried casts, accumulation, the norm, and folded casts.
#include <algorithm>
#include <sstream>

#include "examples/models/gpt.h"
#include "tests/engine/compile/compiled_checks.h"
#include "tests/support/groups.h"

using namespace ferry;
using namespace ferry::testing;

namespace {

int64_t kernels_named(const Profile& profile, const std::string& name) {
  return std::ranges::count(profile.kernels, name, &Profile::Kernel::name);
}

/// One layer under autocast, whose step returns its output. Each step halves the weight.
struct HalvedLayer {
  explicit HalvedLayer(const Device& device) : weight(full({256, 256}, 1.0 / 256, {f32, device, true})) {}

  Tensor step(const Tensor& x) {
    const Autocast mixed(bf16);
    sgd.zero_grad();
    const Tensor y = linear(x.detach().requires_grad_(), weight);
    sum(y * 0).backward();
    sgd.step();
    return mean(y.to(f32));
  }

  Tensor weight;
  optim::SGD sgd{{weight}, {.lr = 1, .weight_decay = 0.5}};
};

}  // namespace

DEVICE_TEST("the update casts the weight for the next call, which sees every other write to it", "[compile][traffic]") {
  HalvedLayer layer(device);
  const Tensor x = ones({32, 256}, {.device = device}), longer = ones({64, 256}, {.device = device});
  std::ostringstream log;
  const auto step = compile([&](const Tensor& batch) { return layer.step(batch); }, {.log = &log});
  const auto set_to = [&](double value) { layer.weight.detach().fill_(value / 256); };
  for (const double wanted : {1.0, 0.5, 0.25}) CHECK(holds(step(x), {wanted}));
  const Profile profile = step.profile(x);
  CHECK(std::ranges::count(profile.kernels, std::size_t{256} * 256 * (4 + 2), &Profile::Kernel::bytes) == 0);
  CHECK(log.str().find("carry_casts") != std::string::npos);

  set_to(8);
  CHECK(holds(step(x), {8}));
  CHECK(holds(step(longer), {4}));  // another trace
  CHECK(holds(step(x), {2}));
  layer.step(x);
  CHECK(holds(step(x), {0.5}));
  slice(layer.weight.detach(), 0, 128).zero_();
  CHECK(holds(step(x), {0.125}));
  compile([&] { set_to(3); })();
  CHECK(holds(step(x), {3}));
  CHECK(step.traces() == 2);

  const Tensor outside = from_blob(data_ptr(layer.weight), f32, {256, 256}, {.device = device});
  for (const double value : {16, 32}) {
    outside.fill_(value / 256);
    CHECK(holds(step(x), {value}));
  }
}

TEST_CASE("carried casts see what a replay wrote before it failed", "[compile][traffic]") {
  HalvedLayer layer(cpu());
  const Tensor x = ones({32, 256});
  const auto step = compile([&] { return layer.step(x); });
  const auto fill_and_index = compile([&](const Tensor& value) {
    const Tensor weight = layer.weight.detach().fill_(value);
    return index_select(arange(512), 0, cumsum(weight, 1)[0].to(i64));
  });
  fill_and_index(full({}, 1.0));
  CHECK(holds(step(), {256}));
  CHECK_ERROR(fill_and_index(full({}, 2.0)), "out of range");
  REQUIRE(holds(mean(layer.weight), {2}));
  CHECK(holds(step(), {512}));
}

GROUP_TEST("carried casts follow a replicated weight", "[compile][traffic]") {
  HalvedLayer layer(group);
  const Tensor x = comm::shard(ones({32 * group.size(), 256}), group);
  const auto step = compile([&] { return layer.step(x); });
  for (const double wanted : {1.0, 0.5}) CHECK(holds(step(), {wanted}));
  layer.weight.detach().copy_(full({256, 256}, 1.0 / 32).to(group));
  for (const double wanted : {8.0, 4.0}) CHECK(holds(step(), {wanted}));
}

DEVICE_TEST("micro-batches add to a weight's gradient inside its matmul", "[compile][traffic]") {
  for (const DType dtype : {f32, bf16}) {
    for (const bool mixed : {false, true}) {
      if (dtype == bf16 && mixed) continue;
      CAPTURE(dtype, mixed);
      const Tensor w = randn({264, 256}, {dtype, device, true});
      const auto accumulate = [&](const Tensor& batches) {
        const Autocast scope(mixed ? std::optional(bf16) : std::nullopt);
        for (const Tensor& x : chunk(batches, 3, 0)) sum(sin(linear(x, w))).backward();
      };
      const Tensor batches = randn({3 * 40, 256}, {dtype, device}) / 16;
      const ListMap from_none = [&](const List& in) {
        w.set_grad({});
        accumulate(in[0]);
        return List{w.grad().clone()};
      };
      const double tolerance = dtype == f32 && !mixed ? 1e-5 : 0.02;
      const Profile profile = check_compiled(from_none, {batches}, tolerance);
      CHECK(std::ranges::none_of(
          profile.kernels, [](const Profile::Kernel& kernel) { return kernel.name.find("+=") != std::string::npos; }));

      // A call that finds a gradient adds to that, also while its matmuls are tuned.
      const Tensor once = from_none({batches})[0].to(f64);
      const auto step = compile(accumulate);
      for (int call = 0; call < 2; ++call) step(batches);
      CHECK(max(abs(w.grad() - 3 * once)).item() <= 3 * tolerance * max(abs(once)).item());
    }
  }
}

TEST_CASE("FP8 matmuls accumulate too", "[compile][traffic]") {
  const Tensor w = randn({512, 512}, {.requires_grad = true});
  const ListMap two_batches = [&](const List& in) {
    const Autocast mixed(bf16, {.fp8 = true});
    w.set_grad({});
    for (const Tensor& x : in) sum(linear(x, w) * x).backward();
    return List{w.grad().clone()};
  };
  // A third of the elements are 1 or -1. So each batch's gradient is exact in bf16, and their sum needs f32.
  manual_seed(1);
  const auto batch = [] { return (randint(-1, 2, {512, 512}) * randint(0, 2, {512, 512})).to(f32); };
  const List batches{batch(), batch()};
  const Tensor rows = cat(batches, 0), wanted = matmul(transpose(rows, 0, 1), rows);
  const auto step = compile(two_batches);
  CHECK(kernels_named(step.profile(batches), "+=") == 0);
  CHECK(matches(w.grad(), wanted, 0));
  CHECK(matches(two_batches(batches)[0], wanted, 0));
}

DEVICE_TEST("the clipping norm is summed where a gradient is made, whatever its size", "[compile][traffic]") {
  const Tensor w = ones({256, 264}, {f32, device, true}), small = ones({3}, {f32, device, true});
  const auto body = [&](const Tensor& half_gradient) {
    w.set_grad(half_gradient.to(f32));
    small.set_grad(slice(half_gradient[0], 0, 0, 3).to(f32));
    return clip_grad_norm_({w, small}, 1e-30);
  };
  const auto step = compile(body);
  const Tensor gradient = randn({256, 264}, {bf16, device});
  for (const double size : {1.0, 0x1p-100, 0x1p-30, 0x1p60, 0x1p110}) {
    CAPTURE(size);
    const Tensor norm = body(gradient * size), clipped = w.grad();
    CHECK(holds(step(gradient * size) / norm, {1}));
    CHECK(matches(w.grad() * 1e32, clipped * 1e32, 1e-5));
  }
  CHECK(holds(step(gradient * kNan), {kNan}));

  // It reads the narrow gradient twice, and stores only the clipped one.
  std::size_t bytes = 0;
  for (const Profile::Kernel& kernel : step.profile(gradient).kernels) bytes += kernel.bytes;
  CHECK(bytes < static_cast<std::size_t>(w.numel()) * (2 + 2 + 4 + 1));
}

DEVICE_TEST("casts around a tensor that is taken in halves are folded into its loads and stores",
            "[compile][traffic]") {
  const ListMap swapped = [](const List& in) {
    const List halves = chunk((in[0] * 2).to(f32), 2, 1);
    const Tensor joined = cat({halves[1] * in[1], halves[0] - in[1]}, 1).to(bf16);
    return List{matmul(joined, transpose(joined, 0, 1))};
  };
  const Profile profile = check_compiled(swapped, {randn({96, 128}, {bf16, device}), randn({64}, {f32, device})}, 1e-2);
  CHECK(kernels_named(profile, "cast") == 0);
}

TEST_CASE("backward holds a residual stream's narrow terms in place of every other sum", "[compile][traffic]") {
  const comm::DryRun dry({});
  constexpr int64_t kRows = 1 << 16, kWidth = 256, kLayers = 16;
  const Tensor w = zeros({kWidth, kWidth}, {bf16, cuda(), true}), start = zeros({kRows, kWidth}, {f32, cuda()});
  const auto step = compile([&] {
    Tensor x = start;
    for (int64_t i = 0; i < kLayers; ++i) x = x + linear(rms_norm(x, {kWidth}).to(bf16), w);
    w.set_grad({});
    sum(square(x)).backward();
  });
  const comm::DryRunReport report = dry.measure([&] { step(); });
  CHECK(report.peak_bytes - report.held_bytes < std::size_t{kRows * kWidth * 4 * kLayers});
}

TEST_CASE("micro-batches hold no more than one batch does, and the gradients", "[compile][traffic]") {
  const auto measure = [](int micro_batches) {
    const comm::DryRun dry({});
    example::Gpt model = nn::deferred([] { return example::Gpt({.layers = 3}); });
    model.to(cuda());
    const Tensor tokens = zeros({32, 1024}, {i64, cuda()});
    const auto step = compile([&] {
      const Autocast mixed(bf16);
      for (const Tensor& parameter : model.parameters()) parameter.set_grad({});
      for (int i = 0; i < micro_batches; ++i) cross_entropy(flatten(model(tokens), 0, 1), flatten(tokens)).backward();
    });
    return dry.measure([&] { step(); });
  };
  const comm::DryRunReport one = measure(1);
  CHECK(measure(4).peak_bytes < one.peak_bytes + one.held_bytes * 6 / 5);
}

TEST_CASE("rows that are spaced out on logical ranks get memory for their gaps", "[compile][traffic]") {
  const auto working_bytes = [](int64_t columns) {
    const comm::DryRun dry({});
    const comm::Group group({cuda()}, {.logical_ranks = 2});
    const Tensor x = comm::shard(zeros({1 << 20, 32}, {bf16, cuda()}), group);
    const Tensor w = zeros({columns, 32}, {bf16, cuda()}).to(group);
    const auto step = compile([&] { return max(linear(x, w), 1); });
    const comm::DryRunReport report = dry.measure([&] { step(); });
    return report.peak_bytes - report.held_bytes;
  };
  CHECK(working_bytes(33) == working_bytes(40));
}
