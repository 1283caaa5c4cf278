// A dry run against real steps on CPUs, and against times that are worked out by hand.
#include <cmath>
#include <filesystem>
#include <fstream>

#include "comm/groups/dry_job.h"
#include "examples/pipeline/llama_stage.h"
#include "kernels/support/fail.h"
#include "tests/support/groups.h"

namespace ferry::testing {
namespace {

/// Builds a small Llama on the group, and hands its step to `run`.
void with_llama_step(const comm::Group& group, const std::function<void(const std::function<void()>&)>& run) {
  const comm::Mesh mesh(group, {{"data", -1}, {"model", group.size() % 4 == 0 ? 2 : 1}});
  example::Llama model = nn::deferred(
      [] { return example::Llama({.vocabulary = 512, .width = 128, .inner = 256, .heads = 4, .layers = 2}); });
  for (example::Llama::Block& block : model.blocks) {
    for (const nn::Linear* layer : {&block.gate, &block.up}) nn::split_parameter(layer->weight, mesh["model"], 0);
    nn::split_parameter(block.down.weight, mesh["model"], 1);
  }
  nn::fully_shard(model, mesh["data"]);
  optim::AdamW optimizer(model.parameters());
  const auto step = compile([&](const Tensor& tokens) {
    optimizer.zero_grad();
    cross_entropy(flatten(model(tokens), 0, 1), flatten(tokens)).backward();
    optimizer.step();
  });
  const Tensor tokens = comm::shard(zeros({6, 32}, {i64}), mesh["data"]);
  run([&] { step(tokens); });
}

/// Likewise in two stages, or as many as there are ranks, with a tied table and 4 micro-batches.
void with_pipelined_step(const comm::Group& group, const std::function<void(const std::function<void()>&)>& run) {
  const int count = group.size() == 4 ? 2 : group.size();
  const comm::Mesh mesh(group, {{"stage", count}, {"data", -1}});
  example::Llama model = nn::deferred([] {
    example::Llama made({.vocabulary = 64, .width = 32, .inner = 64, .heads = 2, .layers = 3});
    made.head.weight = made.table.weight;
    return made;
  });
  std::vector<example::LlamaStage> stages;
  stages.reserve(count);
  for (int i = 0; i < count; ++i) nn::fully_shard(stages.emplace_back(model, i, count), mesh.slice("stage", i)["data"]);
  const auto summed_loss = [](const Tensor& logits, const Tensor& next) {
    return cross_entropy(flatten(logits, 0, 1), flatten(next), {.reduction = Reduction::sum});
  };
  const nn::Pipeline pipeline({stages.begin(), stages.end()}, mesh["stage"], summed_loss, {.micro_batches = 4});
  optim::AdamW optimizer(model.parameters());
  const auto step = compile([&](const Tensor& tokens) {
    optimizer.zero_grad();
    pipeline.step(tokens, tokens, tokens.numel());
    clip_grad_norm_(model.parameters(), 1);
    optimizer.step();
  });
  const Tensor tokens = comm::shard(zeros({8, 16}, {i64}), mesh["data"]);
  run([&] { step(tokens); });
}

/// For a group in which this process has one rank.
void check_memory_against_real_step(const comm::Group& group, decltype(with_llama_step) with_step = with_llama_step) {
  comm::DryRunReport report;
  std::size_t with_arena = 0;
  {
    const comm::DryScope dry({.world_size = group.size(), .rank = group.rank()}, cpu(1));
    with_step(comm::world(), [&](const auto& step) {
      report = dry.measure(step);
      with_arena = memory_stats(cpu(1)).live_bytes;
    });
  }
  const std::size_t before = memory_stats(group.device()).live_bytes;
  reset_peak_memory(group);
  with_step(group, [&](const auto& step) {
    CHECK(memory_stats(group.device()).live_bytes - before == report.held_bytes);
    for (int i = 0; i < 3; ++i) step();
    CHECK(memory_stats(group.device()).live_bytes - before == with_arena);
  });
  CHECK(report.peak_bytes == with_arena);
  CHECK(memory_stats(group.device()).peak_bytes - before >= report.peak_bytes);  // by attention's workspace
}

bool is_near(double got, double wanted) { return std::abs(got - wanted) <= 1e-6 * wanted; }

}  // namespace

TEST_CASE("a dry run has the memory of a real compiled step", "[dry_run]") {
  check_memory_against_real_step(comm::Group({cpu(2)}));
}

TEST_CASE("a dry run has the peak of a real step whose kernels need no workspace", "[dry_run]") {
  for (const bool compiled : {false, true}) {
    const auto peak_on = [&](const Device& device) {
      const std::size_t before = memory_stats(device).live_bytes;
      reset_peak_memory(device);
      nn::Sequential net(nn::Linear(64, 256), nn::GELU(), nn::Linear(256, 64));
      optim::AdamW optimizer(net.to(device).parameters());
      const Tensor x = ones({128, 64}, {.device = device});
      const auto step = [&] {
        optimizer.zero_grad();
        mse_loss(net(x), x).backward();
        optimizer.step();
      };
      const auto fast_step = compile(step);
      for (int i = 0; i < 3; ++i) compiled ? fast_step() : step();
      return static_cast<double>(memory_stats(device).peak_bytes - before);
    };
    const double real = peak_on(cpu(1));
    const comm::DryScope dry({}, cpu(1));
    CHECK(std::abs(peak_on(cpu(1)) - real) <= 0.05 * real);
  }
}

PROCESS_TEST("a dry run has the memory of each rank of a real job", "[dry_run]") {
  check_memory_against_real_step(group.device().is_cpu() ? group : comm::world({.devices = {cpu()}}));
}

PROCESS_TEST("a dry run has the memory of each stage of a real pipeline", "[dry_run][pipeline]") {
  check_memory_against_real_step(group.device().is_cpu() ? group : comm::world({.devices = {cpu()}}),
                                 with_pipelined_step);
}

TEST_CASE("a dry run counts a stage's sends, and the pipeline's bubble", "[dry_run][pipeline]") {
  const comm::DryRun dry({.world_size = 3, .rank = 1});
  with_pipelined_step(comm::world(), [&](const auto& step) {
    const comm::DryRunReport report = dry.measure(step);
    INFO(report);
    constexpr std::size_t kActivations = std::size_t{8} * 16 * 32 * sizeof(float);
    const auto sends = std::ranges::find(report.collectives, "send", &comm::DryRunReport::Collective::name);
    REQUIRE(sends != report.collectives.end());
    CHECK(sends->sent_bytes / kActivations == 4);  // to and from each neighbour, besides some numbers
    CHECK(report.timeline.back().name == "pipeline bubble");
    CHECK(is_near(report.timeline.back().duration_us, report.step_us * 2 / (4 + 2)));
    CHECK(concat(report).find("the pipeline's bubble") != std::string::npos);
  });
}

TEST_CASE("a dry run times a terabyte of matmul, and takes no memory for it", "[dry_run]") {
  constexpr int64_t kSide = 1 << 19;
  const std::size_t before = memory_stats(cpu()).live_bytes;
  reset_peak_memory(cpu());
  const comm::DryRun dry({.gpu = "a100"});
  const Tensor x = randn({kSide, kSide}, {bf16, cuda()});
  const auto square_of = [](const Tensor& a) { return matmul(a, a); };
  const auto compiled = compile(square_of);
  for (const comm::DryRunReport& report : {dry.measure([&] { square_of(x); }), dry.measure([&] { compiled(x); })}) {
    CHECK(report.peak_bytes == 4 * kSide * kSide + (32 << 20));
    CHECK(is_near(report.step_us, std::pow(kSide, 3) / (0.67 * 108 * 1410 * 1024)));
  }
  CHECK(memory_stats(cpu()).peak_bytes == before);
  CHECK(x[0][0].item() == 0);
}

TEST_CASE("a dry run gives TF32 half the rate of a half type, on GPUs that have it", "[dry_run]") {
  const auto time_of = [](const char* gpu, DType dtype, bool tf32) {
    const comm::DryRun dry({.gpu = gpu});
    const AllowTf32 scope(tf32);
    const Tensor x = ones({1 << 19, 1 << 19}, {dtype, cuda()});
    return dry.measure([&] { matmul(x, x); }).step_us;
  };
  CHECK(is_near(time_of("h100", f32, true), 2 * time_of("h100", bf16, true)));
  CHECK(is_near(time_of("h100", f32, false), 16 * time_of("h100", bf16, false)));
  CHECK(time_of("t4", f32, true) == time_of("t4", f32, false));
}

TEST_CASE("a loader feeds a dry run", "[dry_run]") {
  const comm::DryRun dry({.world_size = 4});
  data::Loader loader({zeros({16, 3})}, {.batch_size = 8, .device = comm::world()});
  CHECK(comm::to_local((*loader.begin())[0])[0].shape() == Shape{2, 3});
}

TEST_CASE("a dry run's collectives take the stated links, and run beside kernels", "[dry_run]") {
  const comm::DryRun dry({.world_size = 64, .rank = 9, .within_node = {100e9, 1}, .between_nodes = {10e9, 5}});
  const comm::Mesh mesh(comm::world(), {{"data", 8}, {"model", 8}});
  CHECK(mesh.group().rank() == 9);
  const Tensor x = ones({250'000'000}, {.device = cuda()});
  const comm::DryRunReport report = dry.measure([&] {
    const List sums{comm::all_reduce(List{x}, mesh["model"])[0], comm::all_reduce(List{x}, mesh["data"])[0]};
    const Tensor beside = exp(x);
  });
  REQUIRE(report.collectives.size() == 2);
  const auto &inside = report.collectives[0], &across = report.collectives[1];
  CHECK((inside.name == "all_reduce" && inside.calls == 1 && inside.nodes == 1 && across.nodes == 8));
  CHECK(inside.sent_bytes == 1'750'000'000);
  CHECK(is_near(inside.time_us, 14 * 1 + 17'500));
  CHECK(is_near(across.time_us, 14 * 5 + 175'000));
  CHECK(report.compute_us > 0);
  CHECK(is_near(report.step_us, inside.time_us + across.time_us));
  CHECK(concat(report).find("rank 9 of 64 x h100") != std::string::npos);

  const TemporaryFolder folder;
  report.save_chrome_trace(folder.path + "/trace.json");
  const std::string trace = concat(std::ifstream(folder.path + "/trace.json").rdbuf());
  CHECK(trace.find(R"({"name": "all_reduce", "ph": "X", "pid": 9, "tid": "communication")") != std::string::npos);
}

TEST_CASE("a dry run refuses what it cannot model, and leaves nothing behind", "[dry_run]") {
  CHECK_ERROR(comm::DryRun({.gpu = "h1000"}), "h1000", "a100");
  CHECK_ERROR(comm::DryRun({.world_size = 0}), "world_size");
  CHECK_ERROR(comm::DryRun({.world_size = 2, .rank = 2}), "rank is 2");
  CHECK_ERROR(comm::DryRun({.within_node = {0, 1}}), "a link");
  Tensor escaped;
  {
    const comm::DryRun dry({.world_size = 4});
    CHECK_ERROR(comm::DryRun({}), "already");
    CHECK_ERROR(ones({1}, {.device = cuda(1)}), "cuda:1");
    CHECK_ERROR(comm::world({.logical_ranks = 8}), "logical_ranks");
    CHECK_ERROR(comm::broadcast(Tensor(), comm::world(), 1), "dry run", "sender");
    const TemporaryFolder folder;
    CHECK_ERROR(save_npy(folder.path + "/x", ones({1}, {.device = cuda()})), "save_npy", "no values in a DryRun");
    CHECK_ERROR(save_safetensors(folder.path + "/x", {{"x", comm::shard(ones({4}), comm::world())}}), "no values");
    CHECK(std::filesystem::is_empty(folder.path));
    set_memory_limit(cuda(), 100);
    CHECK_THROWS_AS(ones({100}, {.device = cuda()}), OutOfMemory);
    escaped = ones({1}, {.device = cuda()});
  }
  CHECK_ERROR(escaped.item(), "DryRun", "after it");
  CHECK(comm::world({.devices = {cpu()}}).size() == 1);
}

}  // namespace ferry::testing
