// Pipelines against one device.
#include "examples/pipeline/llama_stage.h"
#include "kernels/support/fail.h"
#include "nn/training/pipeline_schedule.h"
#include "tests/nn/training/pipeline_support.h"

namespace ferry::testing {
namespace {

using nn::PipelineSchedule;

/// Passes on its input, an index that has no gradient, and a value that the next stage does not use.
struct Fork : nn::Module {
  List forward(const List& inputs) const {
    const Tensor y = layer(inputs[0]) * inputs[1];
    return {y, argmax(y, 1, true), exp(y)};
  }

  nn::Linear layer{3, 3};
  FERRY_MEMBERS(layer)
};

struct Join : nn::Module {
  Tensor forward(const List& inputs) const {
    return checkpoint([this](const Tensor& x) { return tanh(layer(x)); }, inputs[0] + inputs[1]);
  }

  nn::Linear layer{3, 3};
  FERRY_MEMBERS(layer)
};

Tensor summed_squares(const Tensor& output, const Tensor& target) { return sum(square(output - target)); }

/// The state after three steps with clipping, with each step's loss and norm.
StateDict train_staged_llama(const std::optional<comm::Mesh>& mesh, bool fully_sharded, bool compiled) {
  manual_seed(3);
  example::Llama model({.vocabulary = 7, .width = 8, .inner = 5, .heads = 2, .layers = 2});
  model.head.weight = model.table.weight;
  model.to(f64);
  std::vector<example::LlamaStage> stages;
  std::optional<nn::Pipeline> pipeline;
  if (mesh) {
    const int count = (*mesh)["stage"].size();
    for (int i = 0; i < count; ++i) stages.emplace_back(model, i, count).split((*mesh)["model"]);
    if (fully_sharded) nn::fully_shard(model, (*mesh)["data"]);
    pipeline.emplace(std::vector<nn::PipelineStage>(stages.begin(), stages.end()), (*mesh)["stage"], summed_token_loss,
                     nn::PipelineOptions{.micro_batches = 2});
  }
  optim::AdamW optimizer(model.parameters(), {.lr = 3e-3, .eps = 1e-4});
  const auto step = [&](const Tensor& tokens, const Tensor& next) {
    optimizer.zero_grad();
    const Tensor count = sum(next != kIgnored);
    const Tensor loss = mesh ? pipeline->step(tokens, next, count)
                             : nn::accumulate_gradients(summed_token_loss(model(tokens), next), {count, true});
    const Tensor norm = clip_grad_norm_(model.parameters(), 0.5);
    optimizer.step();
    return std::pair(loss, norm);
  };
  const auto fast_step = compile(step);
  const auto place = [&](const Tensor& batch) { return mesh ? comm::shard(batch, (*mesh)["data"]) : batch; };
  StateDict state;
  for (int i = 0; i < 3; ++i) {
    const Tensor tokens = place(randint(0, 7, {5, 3})), next = place(padded_targets({5, 3}));
    std::tie(state[concat("loss ", i)], state[concat("norm ", i)]) =
        compiled ? fast_step(tokens, next) : step(tokens, next);
  }
  CHECK(fast_step.traces() == (compiled ? 1 : 0));
  for (const auto& [name, values] : model.state_dict())
    state[name] = mesh ? in_every_process(values, mesh->group()) : values;
  return state;
}

/// The most memory that the first stage takes beyond what it had, for micro-batches of one size.
std::size_t peak_of_first_stage(PipelineSchedule schedule, int count) {
  nn::Sequential first(nn::Linear(4, 64), nn::Tanh()), second(nn::Linear(64, 64), nn::Tanh());
  nn::Linear third(64, 4);
  const nn::Pipeline pipeline({first, second, third}, Group({cpu(1), cpu(2), cpu(3)}), summed_squares,
                              {.schedule = schedule});
  const std::vector<nn::Pipeline::Batch> batches(count, {{randn({64, 4})}, randn({64, 4})});
  reset_peak_memory(cpu(1));
  const std::size_t before = memory_stats(cpu(1)).live_bytes;
  pipeline.step(batches, 1);
  return memory_stats(cpu(1)).peak_bytes - before;
}

}  // namespace

TEST_CASE("a schedule does each action once, after those that it needs", "[pipeline]") {
  using Kind = nn::PipelineAction::Kind;
  for (const PipelineSchedule schedule : {PipelineSchedule::one_f_one_b, PipelineSchedule::gpipe}) {
    for (std::size_t stages = 1; stages <= 5; ++stages) {
      for (std::size_t count = 1; count <= 7; ++count) {
        CAPTURE(schedule, stages, count);
        std::vector<nn::PipelineAction> path;  // of one micro-batch
        for (std::size_t s = 0; s < stages; ++s)
          path.insert(path.end(), {{Kind::forward, s, 0}, {Kind::send_activations, s, 0}});
        path.pop_back();
        for (std::size_t s = stages; s-- > 0;)
          path.insert(path.end(), {{Kind::backward, s, 0}, {Kind::send_gradients, s, 0}});
        path.pop_back();

        std::vector<std::vector<nn::PipelineAction>> taken(count);
        std::vector<std::size_t> held(stages);
        bool bounded = true;
        for (const auto& [kind, stage, index] : nn::pipeline_actions(schedule, stages, count)) {
          taken[index].push_back({kind, stage, 0});
          if (kind == Kind::forward) bounded = ++held[stage] <= stages - stage && bounded;
          if (kind == Kind::backward) --held[stage];
        }
        CHECK(taken == std::vector(count, path));
        CHECK((bounded || schedule == PipelineSchedule::gpipe));
      }
    }
  }
}

GROUP_TEST("a pipeline with tied weights and padding has the loss and gradients of one device", "[pipeline]") {
  for (const PipelineSchedule schedule : {PipelineSchedule::one_f_one_b, PipelineSchedule::gpipe}) {
    auto [plain, model] = twins([&] { return StagedModel(group.size()); });
    const nn::Pipeline pipeline(model.stages(), group, summed_token_loss, {.micro_batches = 4, .schedule = schedule});
    const Tensor tokens = randint(0, 7, {5, 3}), next = padded_targets({5, 3});
    const Tensor wanted = cross_entropy(flatten(plain(tokens), 0, 1), flatten(next));
    wanted.backward();
    const int64_t count = sum(next != kIgnored).item<int64_t>();
    CHECK(matches(pipeline.step(tokens, next, count), wanted, 1e-11));
    {
      const NoGrad evaluating;
      CHECK(matches(pipeline.step(tokens, next, count), wanted, 1e-11));
    }
    check_stage_gradients(model, plain, group);
    for (const double p : {1.5, kInf}) {
      CHECK(matches(clip_grad_norm_(model.parameters(), 0.01, p), clip_grad_norm_(plain.parameters(), 0.01, p), 1e-11));
    }
    check_stage_gradients(model, plain, group);
  }
}

GROUP_TEST("a compiled pipeline of a Llama trains as on one device", "[pipeline]") {
  const int stages = group.size() == 4 ? 2 : group.size();
  const comm::Mesh mesh(group, {{"stage", stages}, {"data", -1}, {"model", 1}});
  check_states(train_staged_llama(mesh, true, true), train_staged_llama({}, false, false));
}

TEST_CASE("a pipeline nests with data and tensor parallelism, along any axis", "[pipeline]") {
  const StateDict wanted = train_staged_llama({}, false, false);
  const Group group(cpus(8));
  check_states(train_staged_llama(comm::Mesh(group, {{"data", 2}, {"model", 2}, {"stage", 2}}), false, false), wanted);
  check_states(train_staged_llama(comm::Mesh(group, {{"data", 2}, {"stage", 2}, {"model", 2}}), true, true), wanted);
}

TEST_CASE("stages pass several tensors, and micro-batches may differ in shape", "[pipeline]") {
  auto [plain_fork, fork] = twins([] { return Fork(); });
  auto [plain_join, join] = twins([] { return Join(); });
  plain_join.layer.weight = plain_fork.layer.weight;
  join.layer.weight = fork.layer.weight;
  const comm::Mesh mesh(Group(cpus(4)), {{"stage", 2}, {"data", 2}});
  const nn::Pipeline pipeline({fork, join}, mesh["stage"], summed_squares);
  std::vector<nn::Pipeline::Batch> batches;
  Tensor wanted = zeros({}, {f64});
  for (const int64_t rows : {3, 1, 4}) {
    const Tensor x = randn({rows, 3}, {f64}), scale = randn({3}, {f64}), y = randn({rows, 3}, {f64});
    wanted = wanted + summed_squares(plain_join(plain_fork(List{x, scale})), y) / 8;
    batches.push_back({{comm::shard(x, mesh["data"]), scale}, comm::shard(y, mesh.flatten({"stage", "data"}))});
  }
  wanted.backward();
  CHECK(matches(pipeline.step(batches, 8), wanted, 1e-11));
  check_gradients(fork, plain_fork);
  check_gradients(join, plain_join);
}

TEST_CASE("under 1F1B live activations do not grow with the number of micro-batches", "[pipeline]") {
  CHECK(peak_of_first_stage(PipelineSchedule::one_f_one_b, 24) ==
        peak_of_first_stage(PipelineSchedule::one_f_one_b, 6));
  CHECK(peak_of_first_stage(PipelineSchedule::gpipe, 24) > 3 * peak_of_first_stage(PipelineSchedule::gpipe, 6));
}

TEST_CASE("the memory of a compiled 1F1B step does not grow with the number of micro-batches", "[pipeline]") {
  const auto peak_of = [](int stage, int count) {
    const comm::DryRun dry({.world_size = 4, .rank = 2 * stage});
    const comm::Mesh mesh(comm::world(), {{"stage", 2}, {"data", 2}});
    example::Llama model = nn::deferred([] { return example::Llama({.vocabulary = 2048, .layers = 2}); });
    example::LlamaStage first(model, 0, 2), last(model, 1, 2);
    nn::fully_shard(last, mesh.slice("stage", 1)["data"]);
    const nn::Pipeline pipeline({first, last}, mesh["stage"], summed_token_loss, {.micro_batches = count});
    const Tensor tokens = comm::shard(zeros({2 * count, 2048}, {i64}), mesh["data"]);
    compile([&] { pipeline.step(tokens, tokens, 1); })();
    return memory_stats(cuda()).peak_bytes;
  };
  constexpr std::size_t kActivation = 2048 * 1024 * sizeof(float);
  for (const int stage : {0, 1}) CHECK(peak_of(stage, 10) < peak_of(stage, 6) + kActivation);
}

TEST_CASE("a split batch stays split between stages, and gradients are reduced once", "[pipeline]") {
  const comm::Mesh mesh(Group(cpus(4)), {{"stage", 2}, {"data", 2}});
  nn::Linear first(3, 4), second(4, 3);
  const auto loss = [](const Tensor& output, const Tensor& target) {
    CHECK(comm::to_local(output)[0].size(0) == 2);
    return summed_squares(output, target);
  };
  const nn::Pipeline pipeline({first, second}, mesh["stage"], loss, {.micro_batches = 3});
  const Tensor x = comm::shard(randn({12, 3}), mesh["data"]);
  const comm::Traffic traffic;
  pipeline.step(x, x, 12);
  INFO(traffic);
  CHECK(traffic.collectives.at("all_reduce").at("gradients").calls == 2);
  CHECK(traffic.total("all_reduce").calls == 2 + 3);  // and each micro-batch's loss
  CHECK(traffic.total("all_gather").calls + traffic.total("gather").calls == 0);
  CHECK(traffic.fallbacks.empty());
}

GROUP_TEST("dropout in a pipeline draws from a range of the counter for each micro-batch", "[pipeline]") {
  for (const bool compiled : {false, true}) {
    auto [plain, model] = twins([&] { return StagedModel(group.size(), 0.3); });
    const nn::Pipeline pipeline(model.stages(), group, summed_token_loss,
                                {3, compiled ? PipelineSchedule::gpipe : PipelineSchedule::one_f_one_b});
    const Tensor tokens = randint(0, 7, {3, 4}), next = randint(0, 7, {3, 4});
    const Generator start = default_generator();
    for (int step = 0; step < 2; ++step) {
      const std::uint64_t first = default_generator().counter;
      for (int64_t i = 0; i < 3; ++i) {
        default_generator().counter = first + (i << 32);
        nn::accumulate_gradients(summed_token_loss(plain(narrow(tokens, 0, i, 1)), narrow(next, 0, i, 1)), {12, true});
      }
    }
    const Generator end = std::exchange(default_generator(), start);
    const auto step = [&] { pipeline.step(tokens, next, 12); };
    const auto fast_step = compile(step);
    for (int i = 0; i < 2; ++i) compiled ? fast_step() : step();
    CHECK(default_generator() == end);
    check_stage_gradients(model, plain, group);
  }
}

}  // namespace ferry::testing
