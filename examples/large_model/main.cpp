// A Llama of 1.5B f32 weights trains with AdamW on 8 GPUs that may use 5 GiB each. It is saved, and resumes on 6 that
// may use 6 GiB. Its weights alone take 5.7 GiB, and 23 GiB with their gradients and moments, so it is never whole.
// FERRY_VIRTUAL_GPUS=8 runs it on one large GPU.
#include <ferry/ferry.h>
#include <ferry/models/llama.h>

#include <filesystem>
#include <iostream>

#include "examples/common/program.h"

using namespace ferry;

namespace {

constexpr std::int64_t kBatch = 24, kHeadSize = 64;
constexpr std::size_t kGiB = std::size_t{1} << 30;

struct Settings {
  std::int64_t vocabulary = 32000, width = 2048, layers = 27, length = 64, steps = 2;
  std::string device = "cuda", folder = "large_model.checkpoint";
};

comm::Group limited_group(const Settings& settings, int count, std::size_t limit) {
  std::vector<Device> devices;
  for (int i = 0; i < count; ++i) {
    devices.push_back(settings.device == "cpu" ? cpu(i + 1) : cuda(i));  // cpu(0) is the host
    empty_cache(devices.back());
    set_memory_limit(devices.back(), limit);
    reset_peak_memory(devices.back());
  }
  return comm::Group(devices);
}

models::Llama deferred_llama(const Settings& settings) {
  models::Config config = models::Config::parse(R"({"model_type": "llama"})");
  for (const auto& [key, size] : {std::pair("vocab_size", settings.vocabulary),
                                  {"hidden_size", settings.width},
                                  {"intermediate_size", settings.width * 11 / 4},
                                  {"num_attention_heads", settings.width / kHeadSize},
                                  {"num_hidden_layers", settings.layers}}) {
    config = config.with(key, std::to_string(size));
  }
  return nn::deferred([&] { return models::Llama(config); });
}

/// The model and its optimizer on some devices. Nothing has memory until each rank makes, or loads, its share.
class Run {
 public:
  Run(const Settings& settings, int devices, std::size_t limit)
      : settings_(settings), group_(limited_group(settings, devices, limit)), model_(deferred_llama(settings)) {}

  void start() { nn::fully_shard(model_, group_); }
  void save() const { save_checkpoint(settings_.folder, parts_, {.sharded = true}); }

  void resume() {
    load_checkpoint(settings_.folder, parts_);
    start();
  }

  /// It learns to count.
  double step() {
    const Tensor counting = randint(0, 16, {kBatch, 1}) + arange(settings_.length);
    const Tensor tokens = comm::shard(counting, group_), next = comm::shard(counting + 1, group_);
    const Autocast mixed(bf16);
    optimizer_.zero_grad();
    const Tensor loss = cross_entropy(flatten(model_(tokens), 0, 1), flatten(next));
    loss.backward();
    optimizer_.step();
    std::cout << "Step " << ++steps_ << " on " << group_.size() << " devices: loss " << loss.item() << ", peak "
              << static_cast<double>(memory_stats(group_.devices()[0]).peak_bytes) / kGiB << " GiB\n";
    return loss.item();
  }

  std::string fingerprint() const {
    return comm::fingerprint(model_.state_dict()) + comm::fingerprint(optimizer_.state_dict());
  }

 private:
  const Settings& settings_;
  comm::Group group_;
  models::Llama model_;
  optim::AdamW optimizer_{model_.parameters(), {.lr = 1e-5}};
  std::int64_t steps_ = 0;
  CheckpointParts parts_{{"model", model_}, {"optimizer", optimizer_}, {"steps", steps_}};
};

void run(const Settings& settings) {
  if (settings.device != "cpu" && cuda_device_count() < 8) throw Error("it needs 8 GPUs; set FERRY_VIRTUAL_GPUS=8");
  if (std::filesystem::exists(settings.folder)) throw Error(settings.folder + " exists; name a new --folder");
  manual_seed(0);
  std::optional<Run> first(std::in_place, settings, 8, 5 * kGiB);
  first->start();
  for (std::int64_t i = 0; i < settings.steps; ++i) first->step();
  first->save();
  const std::string saved = first->fingerprint();
  const double unbroken = first->step();
  first.reset();

  Run second(settings, 6, 6 * kGiB);
  second.resume();
  std::filesystem::remove_all(settings.folder);
  if (second.fingerprint() != saved) throw Error("the loaded state is not the saved one");
  if (!(std::abs(second.step() - unbroken) <= 1e-2 * unbroken)) throw Error("the resumed run has another loss");
  std::cout << "It resumed with the saved bits, and the loss of the unbroken run\n";
}

}  // namespace

int main(int argc, char** argv) {
  Settings settings;
  return example::Program("Trains a Llama that is larger than a GPU on 8 of them, saves it, and resumes on 6")
      .flag("--device", settings.device, "cuda or cpu")
      .flag("--folder", settings.folder, "A new folder for the checkpoint, which is removed once it is loaded")
      .flag("--steps", settings.steps, "Steps before the save", 1)
      .flag("--layers", settings.layers, "Blocks of the model", 1)
      .flag("--width", settings.width, "A multiple of 64", kHeadSize)
      .flag("--vocabulary", settings.vocabulary, "More than 16 + --length", 1)
      .flag("--length", settings.length, "Tokens in a sequence", 1)
      .run(argc, argv, [&] { run(settings); });
}
