// A run on logical ranks goes on from its checkpoint on any number of devices, with the bits of an unbroken one.
#include <sys/wait.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>

#include "tests/nn/training/parallel_support.h"

namespace ferry::testing {
namespace {

constexpr std::int64_t kElasticSteps = 6;

/// Trains from the checkpoint at `path`, if there is one, and saves there after each step. The process is killed in
/// step `fatal`, before it has saved.
std::string train_elastically(const std::string& path, int devices, std::int64_t fatal = -1) {
  const Group group(cpus(devices), {.logical_ranks = 8});
  manual_seed(4);
  nn::Sequential net = small_mlp();
  nn::fully_shard(net, group);
  data::Loader loader({randn({36, 6}), randint(0, 4, {36})}, {.batch_size = 9, .shuffle = true, .device = group});
  optim::AdamW adamw(net.parameters(), {.lr = 0.05});
  optim::CosineAnnealingLR schedule(adamw, {.T_max = kElasticSteps});
  const CheckpointParts run{{"model", net}, {"optimizer", adamw}, {"schedule", schedule}, {"data", loader}};
  if (std::filesystem::exists(path)) load_checkpoint(path, run);

  const auto step = compile([&](const Tensor& x, const Tensor& y) {
    const Autocast mixed(bf16);
    adamw.zero_grad();
    cross_entropy(net(x), y).backward();
    clip_grad_norm_(net.parameters(), 0.1);
    adamw.step();
  });
  while (schedule.step_count() < kElasticSteps) {
    for (const data::Batch& batch : loader) {
      step(batch[0], batch[1]);
      schedule.step();
      if (schedule.step_count() == fatal) std::raise(SIGKILL);
      if (!path.empty()) save_checkpoint(path, run, {.sharded = true});
      if (schedule.step_count() == kElasticSteps) break;
    }
  }
  StateDict state = net.state_dict();
  state.merge(adamw.state_dict());
  return comm::fingerprint(state);
}

}  // namespace

TEST_CASE("train elastically until killed", "[.]") {
  const char* order = std::getenv("ELASTIC");
  if (order == nullptr) SKIP("another case runs this in a process of its own");
  train_elastically(order + 2, order[0] - '0', order[1] - '0');
}

TEST_CASE("a run that is killed on 8 devices goes on with the same bits on 3, and then on 1", "[same-bits]") {
  const TemporaryFolder folder;
  const std::string path = folder.path + "/run";
  for (const char* devices_and_last_step : {"83", "35"}) {
    const std::string command = std::string("ELASTIC='") + devices_and_last_step + path + "' exec '" +
                                std::filesystem::read_symlink("/proc/self/exe").string() +
                                "' 'train elastically until killed' >/dev/null";
    // NOLINTNEXTLINE(bugprone-command-processor): the command is this test's own
    const int status = std::system(command.c_str());
    REQUIRE((WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL));
    REQUIRE(std::filesystem::exists(path));
  }
  CHECK(train_elastically(path, 1) == train_elastically("", 2));
}

TEST_CASE("a load that cannot keep the same bits says why", "[same-bits]") {
  const TemporaryFolder folder;
  const std::string path = folder.path + "/run.safetensors";
  const auto on_device = [](const Device& device) {
    nn::Linear layer(3, 2);
    layer.to(device);
    return layer;
  };
  const Group four(cpus(2), {.logical_ranks = 4});
  nn::Linear saved = on_device(four), fewer = on_device(Group(cpus(2), {.logical_ranks = 2}));
  save_checkpoint(path, {{"model", saved}});
  const std::string wanted = comm::fingerprint(saved.state_dict());

  CHECK_ERROR(load_checkpoint(path, {{"model", fewer}}), "logical ranks: 4 then, 2 now", "same_bits = false");
  CHECK(comm::fingerprint(fewer.state_dict()) != wanted);
  load_checkpoint(path, {{"model", fewer}}, {.same_bits = false});
  CHECK(comm::fingerprint(fewer.state_dict()) == wanted);
  nn::Linear on_mesh = on_device(comm::Mesh(four, {{"data", 2}, {"model", 2}}));
  CHECK_ERROR(load_checkpoint(path, {{"model", on_mesh}}), "4 then, data 2 x model 2 now");

  for (const Device& plain : {cpu(), Device(Group(cpus(3)))}) {
    nn::Linear layer = on_device(plain);
    load_checkpoint(path, {{"model", layer}});
    CHECK(comm::fingerprint(layer.state_dict()) == wanted);
  }

  Metadata elsewhere = load_checkpoint_metadata(path);
  elsewhere.at("ferry.same_bits.hardware") = "NVIDIA A100";
  elsewhere.at("ferry.same_bits.ferry") = "0.0.1";
  save_safetensors(path, load_safetensors(path), elsewhere);
  CHECK_ERROR(load_checkpoint(path, {{"model", saved}}), "hardware: NVIDIA A100 then, CPU now", "ferry: 0.0.1 then");
}

TEST_CASE("a run on slices of a mesh resumes, whichever of its parts are on the whole mesh", "[same-bits]") {
  const TemporaryFolder folder;
  const Group group(cpus(2), {.logical_ranks = 6});
  const comm::Mesh mesh(group, {{"stage", 2}, {"data", 3}}), other(group, {{"stage", 3}, {"data", 2}});
  nn::Linear shared(3, 2), stage(3, 2), other_stage(3, 2);
  shared.to(mesh);
  stage.to(mesh.slice("stage", 1));
  other_stage.to(other.slice("stage", 1));
  save_checkpoint(folder.path, {{"shared", shared}, {"stage", stage}}, {.sharded = true});
  CHECK_NOTHROW(load_checkpoint(folder.path, {{"stage", stage}}));
  CHECK_NOTHROW(load_checkpoint(folder.path, {{"shared", shared}}));
  CHECK_ERROR(load_checkpoint(folder.path, {{"stage", other_stage}}), "3, stage 2 x data 3 then, 2 now");
}

}  // namespace ferry::testing
