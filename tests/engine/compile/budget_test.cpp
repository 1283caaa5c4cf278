// A compiled step keeps to its memory budget by recomputing, or says what it needs.
#include <random>

#include "examples/models/gpt.h"
#include "tests/support/groups.h"

using namespace ferry;
using namespace ferry::testing;

namespace {

/// The budget that the step's refusal names.
std::size_t least_budget(const std::function<void()>& body) {
  try {
    compile(body, {.memory_budget = 1})();
  } catch (const OutOfMemory& error) {
    const std::string message = error.what(), before = "needs a memory_budget of ";
    return std::stoull(message.substr(message.find(before) + before.size()));
  }
  return 0;
}

/// Dropout, batch norm, writes in place and an update during backward: all that recomputing could get wrong.
struct BudgetedRun {
  struct Layer : nn::Module {
    Tensor forward(const Tensor& x) {
      Tensor hidden = up(norm(x));
      hidden *= 0.5;
      return x + down(gelu(hidden));
    }

    nn::BatchNorm1d norm{8};
    nn::Linear up{8, 32}, down{32, 8};
    FERRY_MEMBERS(norm, up, down)
  };

  struct Model : nn::Module {
    std::vector<Layer> layers{8};
    FERRY_MEMBERS(layers)
  };

  static Model placed(const Device& device) {
    manual_seed(0);
    Model model;
    model.to(device);
    return model;
  }

  BudgetedRun(const Device& device, int64_t rows) : model(placed(device)), batch(randn({rows, 8}, {.device = device})) {
    if (const std::optional<comm::Group> group = comm::group_of(batch)) batch = comm::shard(batch, *group);
  }

  void step() {
    sgd.zero_grad();
    Tensor x = batch;
    for (Layer& layer : model.layers) x = dropout(layer(x), 0.1, &layer == &model.layers[1]);
    mean(square(x)).backward();
    sgd.step();
  }

  /// The state after two steps. `used` is the memory that they hold on `device`.
  StateDict train(const CompileOptions& options, const Device& device, std::size_t& used) {
    const std::size_t before = memory_stats(device).live_bytes;
    const auto fast_step = compile([&] { step(); }, options);
    manual_seed(1);
    for (int i = 0; i < 2; ++i) fast_step();
    used = memory_stats(device).live_bytes - before;
    return model.state_dict();
  }

  Model model;
  Tensor batch;
  optim::SGD sgd{model.parameters(), {.lr = 0.1, .momentum = 0.5}};
};

/// A training step of ops that a seed chooses. Some of them widen their rows enough to be chunked.
struct RandomStep {
  explicit RandomStep(unsigned seed) : seed(seed) {}

  Tensor through_wide_rows(const Tensor& x, std::mt19937& choose) const {
    Tensor wide = linear(x, table);
    for (int i = 0; i < 2; ++i) {
      switch (choose() % 7) {
        case 0: wide = softmax(wide, 1); break;
        case 1: wide = flatten(tanh(unflatten(wide, 0, {6, -1})), 0, 1); break;
        case 2: wide = dropout(wide, 0.3); break;
        case 3: wide = wide * 2, slice(wide, 1, 5, 300) += slice(x, 1, 0, 1); break;
        case 4: wide = wide - mean(wide, static_cast<int64_t>(choose() % 2), true); break;
        case 5: wide = wide * sigmoid(linear(x * x, table)); break;
        default: wide = wide + 1, slice(wide, 0, 7, 99) *= 0.5;
      }
    }
    return choose() % 2 == 0 ? matmul(wide, table) / 50 : x * mean(wide * wide, 1, true);
  }

  void operator()() {
    std::mt19937 choose(seed);
    List values{batch};
    for (int i = 0; i < 12; ++i) {
      const Tensor x = values.back(), other = values[choose() % values.size()];
      switch (i == 5 ? 0 : 1 + choose() % 6) {
        case 0: values.push_back(through_wide_rows(x, choose)); break;
        case 1: values.push_back(tanh(matmul(x, weights[choose() % 2]))); break;
        case 2: values.push_back(sin(x * other) + x); break;
        case 3: values.push_back(dropout(softmax(x, 1), 0.2) + other); break;
        case 4: values.push_back(matmul(x, weights[0])), values.back() += other; break;
        case 5: values.push_back(cos(x + state)), state.copy_(other.detach()); break;
        default: values.push_back(cumsum(x, 1) * rand_like(x) / 8);
      }
    }
    sgd.zero_grad();
    mean(square(values.back() + matmul(batch, weights[1]))).backward();
    sgd.step();
  }

  static Tensor drawn(const Shape& shape) { return (randn(shape, {f64}) / 4).requires_grad_(); }

  unsigned seed;
  Tensor batch = drawn({264, 16}), table = drawn({500, 16}), state = zeros({264, 16}, {f64});
  List weights{drawn({16, 16}), drawn({16, 16})};
  optim::SGD sgd{{batch, table, weights[0], weights[1]}, {.lr = 0.1}};
};

}  // namespace

TEST_CASE("random steps give their eager results under the least budget", "[compile][budget]") {
  for (unsigned seed = 0; seed < 6; ++seed) {
    CAPTURE(seed);
    const auto train = [&](bool compiled) {
      manual_seed(seed);
      RandomStep step(seed);
      const std::function<void()> body = std::ref(step);
      const auto fast_step = compile(body, {.memory_budget = compiled ? least_budget(body) : 0});
      for (int i = 0; i < 2; ++i) compiled ? fast_step() : body();
      return cat({step.batch, step.table, step.state, step.weights[0], step.weights[1]});
    };
    CHECK(matches(train(true), train(false), 1e-11));
  }
}

DEVICE_TEST("a step that is refused changes nothing, and fits the budget that it names", "[compile][budget]") {
  const int64_t rows = device.is_cuda() ? 1 << 18 : 1 << 11;
  BudgetedRun free(device, rows), tight(device, rows);
  std::size_t unlimited = 0, used = 0;
  const StateDict wanted = free.train({}, device, unlimited);
  const std::size_t least = least_budget([&] { tight.step(); });
  CHECK_ERROR(compile([&] { tight.step(); }, {.memory_budget = least - 1})(), "compile", "memory_budget", "weights");
  for (const auto& [name, got] : tight.train({.memory_budget = least}, device, used)) {
    CAPTURE(name);
    CHECK(matches(got, wanted.at(name), 1e-5));
  }
  CHECK(used <= least);
  CHECK(used < unlimited * 3 / 5);
}

TEST_CASE("a budget changes no bit on logical ranks", "[compile][budget]") {
  std::vector<std::string> fingerprints;
  std::vector<std::size_t> used(2);
  for (const int devices : {1, 2}) {
    const comm::Group group(cpus(devices), {.logical_ranks = 2});
    BudgetedRun run(group, 1 << 11);
    CompileOptions options;
    if (devices == 1) options.memory_budget = least_budget([&] { run.step(); });
    fingerprints.push_back(comm::fingerprint(run.train(options, cpu(), used[devices - 1])));
  }
  CHECK(fingerprints[0] == fingerprints[1]);
  CHECK(used[0] < used[1] * 3 / 2);  // with twice the rows
}

PROCESS_TEST("a budget that one process exceeds is refused in all", "[compile][budget]") {
  const Tensor x = comm::shard(ones({4 * group.size()}), group);
  const auto body = [&] { return square(sum(x)); };
  const std::size_t budget = group.ranks()[0] == 0 ? 1 : std::size_t{1} << 30;
  CHECK_ERROR(compile(body, {.memory_budget = budget})(), "memory_budget");
  CHECK(holds(compile(body, {.memory_budget = std::size_t{1} << 30})(), {16.0 * group.size() * group.size()}));
}

TEST_CASE("a transformer recomputes only as much as its budget asks", "[compile][budget]") {
  const auto measure = [](std::optional<std::size_t> budget) {
    const comm::DryRun dry({});
    example::Gpt model = nn::deferred([] { return example::Gpt({.vocabulary = 1024, .layers = 6}); });
    model.to(cuda());
    optim::AdamW adamw(model.parameters());
    const Tensor tokens = zeros({32, 1024}, {i64, cuda()});
    const auto step = compile(
        [&] {
          const Autocast mixed(bf16);
          adamw.zero_grad();
          cross_entropy(flatten(model(tokens), 0, 1), flatten(tokens)).backward();
          adamw.step();
        },
        {.memory_budget = budget});
    return dry.measure([&] { step(); });
  };
  const comm::DryRunReport free = measure({});
  CHECK(measure(2 * free.peak_bytes).step_us == free.step_us);
  for (const auto& [memory, time] : {std::pair(0.85, 1.1), std::pair(0.55, 1.33)}) {
    const auto budget = static_cast<std::size_t>(memory * static_cast<double>(free.peak_bytes));
    const comm::DryRunReport report = measure(budget);
    CHECK(report.peak_bytes <= budget);
    CHECK(report.step_us < time * free.step_us);
  }
}

TEST_CASE("a fully sharded step holds its gathered weights, if it must, to recompute from them", "[compile][budget]") {
  const comm::DryRun dry({.world_size = 2});
  example::Gpt model = nn::deferred([] { return example::Gpt({.vocabulary = 1024, .layers = 3}); });
  nn::fully_shard(model, comm::world());
  const Tensor tokens = comm::shard(zeros({64, 1024}, {i64, cuda()}), comm::world());
  const auto body = [&] {
    for (const Tensor& parameter : model.parameters()) parameter.set_grad({});
    mean(model(tokens)).backward();
  };
  const Autocast mixed(bf16);
  const std::size_t least = least_budget(body);
  const auto step = compile(body);
  CHECK(least < dry.measure([&] { step(); }).peak_bytes * 3 / 4);
}
