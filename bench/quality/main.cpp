// Trains one small Llama on the bytes of a text in each precision, from the same weights and on the same batches, and
// checks that its held-out loss ends within 1% of the first run's. plot.py draws what this prints.
#include <ferry/ferry.h>
#include <ferry/models/causal_lm.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cmath>
#include <iostream>
#include <map>

using namespace ferry;

namespace {

constexpr std::int64_t kRows = 32, kLength = 256, kHeldOutBatches = 8, kMeasurements = 20;
constexpr double kMostGap = 0.01;

// Each matmul in its blocks is just large enough for FP8.
constexpr const char* kModel = R"({"model_type": "llama", "vocab_size": 256, "hidden_size": 512,
  "intermediate_size": 1536, "num_hidden_layers": 6, "num_attention_heads": 8})";

struct Precision {
  bool fp8 = false, bf16_state = false;
};

/// Pieces of kLength + 1 bytes, shuffled, as [batches, kRows, kLength + 1]. The first batches are held out.
Tensor batches_of(const std::string& path, const Device& device) {
  const Tensor bytes = map_tokens(path, u8);
  const std::int64_t batches = bytes.numel() / (kRows * (kLength + 1));
  if (batches < 2 * kHeldOutBatches) throw Error(path + " is too short; give a text of some megabytes");
  const Tensor pieces = reshape(narrow(bytes, 0, 0, batches * kRows * (kLength + 1)), {-1, kLength + 1}).to(device);
  manual_seed(0);
  return unflatten(index_select(pieces, 0, randperm(pieces.size(0), {.device = device})), 0, {batches, kRows});
}

/// Prints the held-out loss as it goes, and returns the last.
double train(const std::string& name, const Precision& precision, const Tensor& batches, std::int64_t steps, int seed) {
  manual_seed(seed);
  const auto model = nn::deferred([] { return models::make_causal_lm(models::Config::parse(kModel)); });
  model->to(batches.device()).to(precision.bf16_state ? bf16 : f32);
  optim::AdamW adamw(model->parameters(), {.lr = 1e-3, .betas = {0.9, 0.95}, .bf16_state = precision.bf16_state});
  const std::int64_t warmup = steps / 10;
  optim::CosineAnnealingLR schedule(adamw, {.T_max = steps - warmup, .warmup_steps = warmup});

  const auto loss_of = [&](const Tensor& batch) {
    const Autocast mixed(bf16, {.fp8 = precision.fp8});
    const Tensor tokens = batch.to(i64);
    return cross_entropy(flatten(model->forward(narrow(tokens, 1, 0, kLength)), 0, 1),
                         flatten(narrow(tokens, 1, 1, kLength)));
  };
  const auto evaluate = compile(loss_of);
  const auto step = compile([&](const Tensor& batch) {
    loss_of(batch).backward();
    clip_grad_norm_(model->parameters(), 1);
    adamw.step();
    adamw.zero_grad();
  });

  double held_out = 0;
  for (std::int64_t done = 1; done <= steps; ++done) {
    const Tensor batch = batches[kHeldOutBatches + done % (batches.size(0) - kHeldOutBatches)];
    if (done == steps) {
      const Profile profile = step.profile(batch);
      std::cout << "# " << name << ": " << std::ranges::count(profile.kernels, "matmul_fp8", &Profile::Kernel::name)
                << " matmuls of a step ran in FP8\n";
    } else {
      step(batch);
    }
    schedule.step();
    if (done % std::max<std::int64_t>(steps / kMeasurements, 1) != 0 && done < steps) continue;
    const NoGrad no_grad;
    held_out = 0;
    for (std::int64_t i = 0; i < kHeldOutBatches; ++i) held_out += evaluate(batches[i]).item() / kHeldOutBatches;
    std::cout << name << ' ' << done << ' ' << held_out << '\n' << std::flush;
  }
  return held_out;
}

}  // namespace

int main(int argc, char** argv) {
  const std::map<std::string, Precision> precisions{
      {"bf16", {}}, {"fp8", {.fp8 = true}}, {"bf16-state", {.bf16_state = true}}};
  std::string text, device = "cuda";
  std::vector<std::string> runs{"bf16", "fp8", "bf16-state"};
  std::int64_t steps = 1000;
  int seed = 0;
  CLI::App app("Trains a small language model in each precision, and prints its held-out losses");
  app.add_option("text", text, "A file of text, such as Debian's gcide.dict.dz after zcat")->required();
  app.add_option("--runs", runs, "The others are compared with the first")->check(CLI::IsMember(precisions));
  app.add_option("--steps", steps)->capture_default_str()->check(CLI::PositiveNumber);
  app.add_option("--seed", seed, "Of the first weights")->capture_default_str();
  app.add_option("--device", device)->capture_default_str();
  CLI11_PARSE(app, argc, argv);
  try {
    const Tensor batches = batches_of(text, Device(device));
    std::vector<double> losses;
    bool agree = true;
    for (const std::string& name : runs) {
      losses.push_back(train(name, precisions.at(name), batches, steps, seed));
      const double gap = losses.back() / losses.front() - 1;
      std::cout << "# " << name << ": held-out loss " << losses.back() << ", " << 100 * gap << "% from that of "
                << runs.front() << '\n';
      agree = agree && std::abs(gap) <= kMostGap;
    }
    return agree ? 0 : 1;
  } catch (const Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
