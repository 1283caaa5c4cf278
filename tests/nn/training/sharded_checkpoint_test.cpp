// Checkpoints that every process writes at once, and that load on any devices.
#include <sys/resource.h>
#include <sys/wait.h>

#include <csignal>
#include <filesystem>
#include <thread>

#include "engine/tensor/deferred.h"
#include "tests/nn/training/common_folder.h"

namespace ferry::testing {
namespace {

using Path = std::filesystem::path;

struct TiedLayers : nn::Module {
  explicit TiedLayers(int64_t width) : first(width, width), middle(width, width), last(width, width) {
    last.weight = first.weight;
  }
  nn::Linear first, middle, last;
  FERRY_MEMBERS(first, middle, last)
  Tensor forward(const Tensor& x) { return last(tanh(middle(tanh(first(x))))); }
};

struct ShardedRun {
  explicit ShardedRun(int64_t width = 5) : net(nn::deferred([&] { return TiedLayers(width); })) {}

  void step() {
    adam.zero_grad();
    sum(square(net(ones({2, net.first.weight.size(0)}, {.device = net.first.weight.device()})))).backward();
    adam.step();
    adam.zero_grad();
    ++steps;
  }

  std::map<std::string, std::vector<double>> values() const {
    std::map<std::string, std::vector<double>> all;
    for (const CheckpointPart& part : parts) {
      for (const auto& [key, tensor] : part.save()) all[part.name + '.' + key] = tensor.to_vector<double>();
    }
    return all;
  }

  TiedLayers net;
  optim::AdamW adam{net.parameters()};
  int64_t steps = 0;
  const CheckpointParts parts{{"model", net}, {"optimizer", adam}, {"steps", steps}};
};

/// In its scope a write past `bytes` of a file fails, as on a full disk.
struct FullDisk {
  explicit FullDisk(rlim_t bytes) {
    getrlimit(RLIMIT_FSIZE, &before);
    const rlimit limit{std::min(bytes, before.rlim_max), before.rlim_max};
    setrlimit(RLIMIT_FSIZE, &limit);
  }
  FullDisk(const FullDisk&) = delete;
  FullDisk& operator=(const FullDisk&) = delete;
  ~FullDisk() {
    setrlimit(RLIMIT_FSIZE, &before);
    std::signal(SIGXFSZ, handler);
  }

  rlimit before{};
  void (*handler)(int) = std::signal(SIGXFSZ, SIG_IGN);
};

int64_t elements_in_shards(const Path& subfolder) {
  int64_t elements = 0;
  for (const auto& shard : std::filesystem::directory_iterator(subfolder)) {
    for (const auto& [key, box] : open_safetensors(shard.path())) elements += box.numel();
  }
  return elements;
}

}  // namespace

GROUP_TEST("a sharded checkpoint holds each element once, and loads on any devices", "[checkpoint]") {
  const CommonFolder folder(group);
  ShardedRun saved;
  nn::split_parameter(saved.net.middle.weight, group, 1);
  nn::split_parameter(saved.net.first.weight, group, 0);
  saved.net.to(group);
  saved.step();
  save_checkpoint(folder.path, saved.parts, {.sharded = true, .metadata = {{"note", "kept"}}});
  CHECK(load_checkpoint_metadata(folder.path).at("note") == "kept");
  // Two weights and three biases with two moments each, their five counts, the rate, the steps and the generator.
  CHECK(elements_in_shards(folder.path + "/shards-1") == 3 * (2 * 25 + 3 * 5) + 5 + 4);
  const auto then = saved.values();
  saved.step();

  ShardedRun plain, before_placing, lean;
  plain.net.to(cpu());
  load_checkpoint(folder.path, plain.parts);
  CHECK(plain.values() == then);
  nn::fully_shard(lean.net, group);
  load_checkpoint(folder.path, lean.parts, {.lean = true});
  CHECK(lean.values() == then);
  load_checkpoint(folder.path, before_placing.parts);
  CHECK(is_deferred(before_placing.net.first.weight));
  nn::fully_shard(before_placing.net, group);
  before_placing.step();
  CHECK(matches(before_placing.net.first.weight.to(cpu()), saved.net.first.weight.to(cpu())));
}

TEST_CASE("a checkpoint goes from one mesh to another", "[checkpoint]") {
  const TemporaryFolder folder;
  const comm::Mesh wide(comm::Group(cpus(6)), {{"data", 2}, {"model", 3}});
  const comm::Mesh tall(comm::Group(cpus(8)), {{"data", 4}, {"model", 2}});
  ShardedRun saved(3);
  nn::split_parameter(saved.net.first.weight, wide["model"], 1);
  nn::fully_shard(saved.net, wide["data"]);
  saved.step();
  for (const bool sharded : {false, true}) {
    const std::string path = folder.path + (sharded ? "/folder" : "/file");
    save_checkpoint(path, saved.parts, {.sharded = sharded});
    ShardedRun loaded(3);
    nn::split_parameter(loaded.net.middle.weight, tall["model"], 0);
    nn::fully_shard(loaded.net, tall["data"]);
    load_checkpoint(path, loaded.parts);
    CHECK(loaded.values() == saved.values());
  }
}

TEST_CASE("building, saving and loading take little more than a rank's share", "[checkpoint]") {
  constexpr std::size_t kWidth = 128, kLargest = kWidth * kWidth * sizeof(float);
  const TemporaryFolder folder;
  for (const int ranks : {1, 4}) {
    const comm::Group group(cpus(ranks));
    const std::size_t share = 3 * (2 * kLargest + 3 * kWidth * sizeof(float)) / ranks;
    std::vector<std::size_t> before;
    for (const Device& device : group.devices()) before.push_back(memory_stats(device).live_bytes);
    const auto check_peak = [&](const char* when) {
      CAPTURE(ranks, when);
      for (int i = 0; i < ranks; ++i) CHECK(memory_stats(cpu(i)).peak_bytes - before[i] <= share * 5 / 4 + kLargest);
      reset_peak_memory(group);
    };
    reset_peak_memory(group);
    for (const bool sharded : {false, true}) {
      const std::string path = concat(folder.path, '/', sharded);
      {
        ShardedRun run(kWidth);
        nn::fully_shard(run.net, group);
        check_peak("building");
        run.step();
        reset_peak_memory(group);
        save_checkpoint(path, run.parts, {.sharded = sharded});
        check_peak("saving");
        load_checkpoint(path, run.parts, {.lean = true});
        check_peak("a lean load");
      }
      ShardedRun run(kWidth);
      load_checkpoint(path, run.parts);
      nn::fully_shard(run.net, group);
      check_peak("loading before placing");
      load_checkpoint(path, run.parts, {.lean = true});
      check_peak("making the optimizer's state");
    }
  }
}

GROUP_TEST("a damaged shard and a full disk are errors on every rank, and lose nothing", "[checkpoint]") {
  const CommonFolder folder(group);
  ShardedRun run;
  nn::fully_shard(run.net, group);
  save_checkpoint(folder.path, run.parts, {.sharded = true});
  const auto saved = run.values();
  run.step();
  const auto save_on_full_disk = [&] {
    const FullDisk full(group.ranks().back() == group.size() - 1 ? 100 : RLIM_INFINITY);
    save_checkpoint(folder.path, run.parts, {.sharded = true});
  };
  CHECK_ERROR(save_on_full_disk(), "shards-2", "cannot write it");
  folder.in_first([&] { CHECK(!std::filesystem::exists(folder.path + "/shards-2")); });

  const auto trained = run.values();
  const std::string shard = folder.path + "/shards-1/0.safetensors", copy = folder.path + "/copy";
  folder.in_first([&] { std::filesystem::rename(shard, copy); });
  CHECK_ERROR(load_checkpoint(folder.path, run.parts), shard, "cannot open");
  folder.in_first([&] {
    std::filesystem::copy_file(copy, shard);
    std::filesystem::resize_file(shard, std::filesystem::file_size(shard) - 1);
  });
  CHECK_ERROR(load_checkpoint(folder.path, run.parts, {.lean = true}), shard, "cut short");
  folder.in_first([&] { save_safetensors(shard, {}); });
  CHECK_ERROR(load_checkpoint(folder.path, run.parts), "each element");
  CHECK(run.values() == trained);
  folder.in_first([&] { std::filesystem::rename(copy, shard); });
  load_checkpoint(folder.path, run.parts);
  CHECK(run.values() == saved);
}

PROCESS_TEST("processes must load one checkpoint, or copies of it", "[checkpoint]") {
  const CommonFolder folder(group);
  for (const bool sharded : {false, true}) {
    ShardedRun run;
    nn::fully_shard(run.net, group);
    const auto path = [&](const char* name) { return folder.path + name + (sharded ? " folder" : " file"); };
    for (const char* name : {"early", "copy"}) save_checkpoint(path(name), run.parts, {.sharded = sharded});
    const auto early = run.values();
    run.step();
    save_checkpoint(path("late"), run.parts, {.sharded = sharded});
    const auto late = run.values();
    CHECK_ERROR(load_checkpoint(path(group.rank() == 0 ? "late" : "early"), run.parts), "different checkpoints",
                "process 0 opened " + path("late"), "process 1 opened " + path("early"));
    CHECK(run.values() == late);
    load_checkpoint(path(group.rank() == 0 ? "copy" : "early"), run.parts);
    CHECK(run.values() == early);
  }
}

GROUP_TEST("a checkpoint is written while training goes on", "[checkpoint][threads]") {
  const CommonFolder folder(group);
  ShardedRun run, loaded;
  nn::fully_shard(run.net, group);
  for (const bool sharded : {false, true}) {
    const std::string path = concat(folder.path, sharded);
    const auto then = run.values();
    PendingCheckpoint pending = start_checkpoint(path, run.parts, {.sharded = sharded});
    run.step();
    if (!pending.poll()) pending.wait();
    load_checkpoint(path, loaded.parts);
    CHECK(loaded.values() == then);
    meet_all(group);
  }
  CHECK_ERROR(start_checkpoint(folder.path + "/no/such", run.parts).wait(), "no/such");
}

PROCESS_TEST("the stages of a pipeline save one whole checkpoint", "[checkpoint]") {
  const CommonFolder folder(group);
  const comm::Mesh mesh(group, {{"stage", group.size() % 2 == 0 ? 2 : group.size()}, {"data", -1}});
  const int stage = mesh["stage"].rank();
  const auto place = [&](ShardedRun& run) {
    nn::fully_shard(stage == 0   ? run.net.first
                    : stage == 1 ? run.net.last
                                 : run.net.middle,
                    mesh.slice("stage", stage).group());
  };
  const auto make = [] { return manual_seed(1), std::make_unique<ShardedRun>(); };
  const auto run = make(), wanted = make(), whole = make(), resumed = make();
  place(*run);
  place(*resumed);
  {
    const NoGrad no_grad;
    if (stage == 1) run->net.last.bias.fill_(7);
    wanted->net.last.bias.fill_(7);
  }
  save_checkpoint(folder.path, run->parts, {.sharded = true, .group = group});
  load_checkpoint(folder.path, whole->parts);
  CHECK(whole->values() == wanted->values());
  load_checkpoint(folder.path, resumed->parts, {.group = group});
  CHECK(is_deferred(resumed->net.last.bias) == (stage != 1));
  CHECK(holds(resumed->net.last.bias, {7, 7, 7, 7, 7}));

  // A process may also leave out what it does not hold.
  if (stage != 1) run->net.last.bias = {};
  save_checkpoint(folder.path, {{"model", run->net}}, {.sharded = true, .group = group});
  load_checkpoint(folder.path, {{"model", run->net}}, {.group = group});
  load_checkpoint(folder.path, {{"model", whole->net}});
  CHECK(whole->values() == wanted->values());

  const NoGrad no_grad;
  if (stage == 1) run->net.last.weight *= 2;
  CHECK_ERROR(save_checkpoint(folder.path, run->parts, {.sharded = true, .group = group}), "different values");
  CHECK_ERROR(save_checkpoint(folder.path, run->parts, {.group = group}), "sharded");
}

PROCESS_TEST("two slices must hold one name with each value in the same place", "[checkpoint]") {
  const CommonFolder folder(group);
  const comm::Mesh mesh(group, {{"stage", group.size()}, {"data", -1}});
  const int stage = mesh["stage"].rank();
  const auto on_slice = [&](const Tensor& weight) {
    nn::Linear net(2, 1);
    net.load_state_dict({{"weight", reshape(weight, {1, 2})}, {"bias", zeros({1})}});
    net.to(mesh.slice("stage", stage).group());
    return net;
  };
  const SaveCheckpointOptions together{.sharded = true, .group = group};
  nn::Linear swapped = on_slice(stage == 0 ? tensor({1, 2}) : tensor({2, 1}));
  CHECK_ERROR(save_checkpoint(folder.path, {{"b", swapped}}, together), "different values");

  // Also if only one of them has it tied to another name.
  nn::Linear differing = on_slice(tensor({1, stage}));
  CheckpointParts parts{{"b", differing}};
  if (stage == 0) parts.emplace_back("a", differing);
  CHECK_ERROR(save_checkpoint(folder.path, parts, together), "different values");
}

TEST_CASE("a sharded save leaves the user's own files alone", "[checkpoint]") {
  const TemporaryFolder folder;
  int64_t count = 0;
  const auto save = [&] { save_checkpoint(folder.path, {{"count", count}}, {.sharded = true}); };
  const std::string data = folder.path + "/shards-1/train.npy", index = folder.path + "/index.safetensors";
  std::filesystem::create_directory(folder.path + "/shards-1");
  save_npy(data, ones({1}));
  save_safetensors(index, {{"mine", ones({1})}});
  CHECK_ERROR(save(), index, "another folder");
  CHECK(load_safetensors(index).contains("mine"));
  std::filesystem::resize_file(index, 3);
  save();
  save();
  CHECK(std::filesystem::exists(data));
  CHECK(!std::filesystem::exists(folder.path + "/shards-2"));
}

TEST_CASE("unrelated saves to one folder at once leave a checkpoint", "[checkpoint][threads]") {
  const TemporaryFolder folder;
  int64_t count = 0;
  const auto save = [&] {
    try {
      save_checkpoint(folder.path, {{"count", count}}, {.sharded = true});
    } catch (const Error&) {
      return;  // the other save overtook it
    }
  };
  for (int round = 0; round < 40; ++round) {
    {
      const std::jthread other(save);
      save();
    }
    load_checkpoint(folder.path, {{"count", count}});
  }
}

TEST_CASE("a dry run does not replace a checkpoint with zeros", "[checkpoint]") {
  const TemporaryFolder folder;
  for (const int ranks : {1, 8}) {
    const comm::DryRun dry({.world_size = ranks});
    nn::Linear net(8, 8);
    ranks == 1 ? void(net.to(cuda())) : void(nn::fully_shard(net, comm::world()));
    for (const bool sharded : {false, true}) {
      CHECK_ERROR(save_checkpoint(folder.path + "/run", {{"model", net}}, {.sharded = sharded}), "DryRun");
    }
  }
  CHECK(std::filesystem::is_empty(folder.path));
}

TEST_CASE("save shards until killed", "[.]") {
  const char* order = std::getenv("SAVE_UNTIL");
  if (order == nullptr) SKIP("another test runs this");
  int signal = 0, amount = 0;
  std::string path;
  std::istringstream words(order);
  std::getline(words >> signal >> amount >> std::ws, path);
  nn::Linear net(4, 4);
  nn::fully_shard(net, comm::Group(cpus(2)));
  std::jthread killer;
  if (signal == SIGKILL) {
    killer = std::jthread([&] {
      std::this_thread::sleep_for(std::chrono::microseconds(amount));
      std::raise(SIGKILL);
    });
  } else {
    const rlimit none{0, 0}, bytes{rlim_t(amount), rlim_t(amount)};
    std::signal(SIGXFSZ, SIG_DFL);
    setrlimit(RLIMIT_CORE, &none);
    setrlimit(RLIMIT_FSIZE, &bytes);
  }
  const Metadata long_note{{"note", std::string(2000, 'x')}};  // so that a limit can stop the index and not the shard
  for (int64_t count = 1; count < 10'000; ++count) {
    for (const Tensor& parameter : net.parameters()) nn::init::constant_(parameter, static_cast<double>(count));
    save_checkpoint(path, {{"model", net}, {"count", count}}, {.sharded = true, .metadata = long_note});
  }
}

TEST_CASE("a sharded save that is killed leaves the old checkpoint or the new one", "[checkpoint]") {
  const TemporaryFolder folder;
  nn::Linear net(4, 4);
  int64_t count = 0;
  const CheckpointParts parts{{"model", net}, {"count", count}};
  for (const Tensor& parameter : net.parameters()) nn::init::constant_(parameter, 0);
  save_checkpoint(folder.path, parts, {.sharded = true});
  for (const auto& [signal, amount] :
       {std::pair{SIGXFSZ, 100}, {SIGXFSZ, 1500}, {SIGKILL, 2'000}, {SIGKILL, 9'000}, {SIGKILL, 40'000}}) {
    const std::string command =
        concat("SAVE_UNTIL='", signal, ' ', amount, ' ', folder.path, "' exec ",
               std::filesystem::read_symlink("/proc/self/exe"), " 'save shards until killed' >/dev/null");
    // NOLINTNEXTLINE(bugprone-command-processor): the command is this test's own
    const int status = std::system(command.c_str());
    REQUIRE((WIFSIGNALED(status) ? WTERMSIG(status) : 0) == signal);
    load_checkpoint(folder.path, parts);
    for (const Tensor& parameter : net.parameters()) CHECK(all(parameter == count).item<bool>());
  }
  save_checkpoint(folder.path, parts, {.sharded = true});
  CHECK(std::ranges::count_if(std::filesystem::directory_iterator(folder.path),
                              [](const auto& entry) { return entry.is_directory(); }) == 1);
}

// Every later release must pass this as it stands. Two processes saved the sample.
TEST_CASE("sharded format version 1 loads", "[checkpoint]") {
  TiedLayers net(2);
  int64_t steps = 0;
  load_checkpoint(FERRY_SOURCE_DIR "/tests/nn/training/sharded_v1", {{"model", net}, {"steps", steps}});
  CHECK(holds(net.last.weight, {0, 1, 2, 3}));
  CHECK(holds(net.middle.weight, {4, 5, 6, 7}));
  CHECK(holds(cat({net.first.bias, net.middle.bias, net.last.bias}), {8, 9, 10, 11, 12, 13}));
  CHECK(steps == 14);
  CHECK(default_generator() == Generator{15, 0});
}

}  // namespace ferry::testing
