// ferry-finetune: trains a published decoder, or LoRA adapters for it, on a file of text or of conversations.
#include <ferry/mesh.h>
#include <ferry/models/finetune.h>
#include <ferry/models/lora.h>
#include <ferry/models/tokenizer.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <charconv>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <iomanip>
#include <iostream>

#include "tools/models/command.h"

using namespace ferry;

namespace {

struct Settings {
  std::string model, data, held_out_data, out, devices;
  std::vector<std::string> mesh;
  bool lora = false, fully_sharded = false, skip_bad_lines = false;
  std::optional<std::int64_t> length, lora_rank;
  std::optional<double> lora_alpha;
  std::int64_t logical_ranks = 0, seed = 0, max_line_bytes = models::ReadOptions().max_line_bytes;
  double held_out = 0.05;
  models::LoraOptions adapters;
  models::FinetuneOptions training;
};

std::atomic<int> stop_signal = 0;

/// A second Ctrl-C ends the process at once. mpirun passes SIGUSR1 on, without killing its processes soon after.
void save_on_signals() {
  for (const int signal : {SIGINT, SIGTERM, SIGUSR1}) {
    struct sigaction action = {};
    action.sa_handler = [](int number) { stop_signal = number; };
    action.sa_flags = static_cast<int>(SA_RESTART | (signal == SIGINT ? SA_RESETHAND : 0));
    sigaction(signal, &action, nullptr);
  }
}

/// From "data=4" and "model=2". The axis of the data takes the ranks that are left, unless it is given.
comm::Mesh parse_mesh(const comm::Group& group, const std::vector<std::string>& sizes) {
  std::vector<comm::Mesh::Axis> axes = {{"data", -1}, {"model", 1}};
  for (const std::string& text : sizes) {
    const auto axis = std::ranges::find_if(axes, [&](const auto& each) { return text.starts_with(each.name + '='); });
    const char* end = text.data() + text.size();
    if (axis == axes.end() || std::from_chars(&text[axis->name.size() + 1], end, axis->size).ptr != end ||
        text.back() == '=')
      throw Error("--mesh has " + text + "; give the sizes of the axes data and model, as in data=4,model=2");
  }
  if (axes.back().size == 1) axes.pop_back();
  return {group, axes};
}

/// A document ends with a token at which generation stops: the tokenizer's, if that is one of them.
std::optional<std::int64_t> document_end(const models::CausalLM& model) {
  const std::vector<std::int64_t> ends = model.eos_token_ids();
  if (ends.size() == 1) return ends.front();
  const std::optional<std::int64_t> own = models::Tokenizer::load(model.origin).eos_token_id();
  return ends.empty() || std::ranges::count(ends, own) > 0 ? own : ends.front();
}

models::PackedData read_data(const Settings& settings, const models::CausalLM& model, bool prints) {
  const std::int64_t context = model.max_length().value_or(model.config.size("max_position_embeddings", 2048));
  models::PackOptions packing{.length = settings.length.value_or(std::min<std::int64_t>(context, 1024)),
                              .batch_size = settings.training.batch_size};
  if (model.max_length() && packing.length > context)
    throw Error("--length may be at most " + std::to_string(context) + ", the number of this model's positions");
  models::ReadOptions reading{document_end(model), static_cast<std::size_t>(settings.max_line_bytes)};
  if (settings.skip_bad_lines) {
    reading.on_bad_line = [prints](const std::string& message) {
      if (prints) std::cerr << "skipped: " << message << '\n';
    };
  }
  if (settings.held_out_data.empty()) packing.held_out = settings.held_out;
  const auto packed = [&](const std::string& path) {
    return pack(read_documents(path, model.origin, reading), packing);
  };
  models::PackedData data = packed(settings.data);
  if (!settings.held_out_data.empty()) data.held_out = packed(settings.held_out_data).train;
  return data;
}

void print_plan(const comm::Mesh& mesh, const models::CausalLM& model, const models::PackedData& data,
                std::chrono::duration<double> reading) {
  std::int64_t all = 0, trained = 0;
  for (const Tensor& parameter : model.parameters()) {
    all += parameter.numel();
    trained += parameter.requires_grad() ? parameter.numel() : 0;
  }
  std::cout << mesh << '\n'
            << "read " << data.train.tokens << " tokens into " << data.train.rows.size << " rows in " << std::fixed
            << std::setprecision(2) << reading.count() << " s, with " << data.held_out.tokens << " more held out\n"
            << "training " << trained << " of " << all << " weights\n"
            << std::flush;
}

/// On a terminal the line is drawn over, unless it has a held-out loss.
void print_progress(const models::FinetuneProgress& progress, bool is_terminal) {
  std::printf("%sstep %lld/%lld", is_terminal ? "\r\033[K" : "", static_cast<long long>(progress.step),
              static_cast<long long>(progress.steps));
  if (progress.loss) {
    const auto left = static_cast<long long>(progress.seconds_left);
    std::printf("  loss %.4f  %.0f tokens/s  %lld:%02lld:%02lld left", *progress.loss, progress.tokens_per_second,
                left / 3600, left / 60 % 60, left % 60);
  } else if (progress.step > 0) {
    std::printf("  resumed");
  }
  if (progress.held_out_loss) std::printf("  held-out loss %.4f", *progress.held_out_loss);
  if (!is_terminal || !progress.loss || progress.held_out_loss || progress.step == progress.steps) std::printf("\n");
  std::fflush(stdout);
}

int run(Settings settings) {
  const bool has_adapter_flag = settings.lora_rank || settings.lora_alpha || settings.adapters.dropout != 0 ||
                                !settings.adapters.target_modules.empty();
  const bool adds_lora = settings.lora || has_adapter_flag;
  if (settings.logical_ranks != static_cast<int>(settings.logical_ranks) || settings.max_line_bytes < 1)
    throw Error("--logical-ranks must be a count of ranks, and --max-line-bytes above 0");
  const comm::Group group = tools::job_group(settings.devices, static_cast<int>(settings.logical_ranks));
  const comm::Mesh mesh = parse_mesh(group, settings.mesh);
  models::FinetuneOptions& training = settings.training;

  // Frozen weights need no master copy in f32.
  models::ModelOptions placement{.device = group.size() > 1 ? Device(mesh) : group.device(),
                                 .dtype = adds_lora && (training.autocast || training.fp8) ? bf16 : f32};
  if (mesh.axes().size() > 1 && group.size() > 1) placement.tensor_parallel = mesh["model"];
  if (settings.fully_sharded && group.size() > 1) placement.fully_sharded = mesh["data"];
  const auto model = models::load_causal_lm(settings.model, placement);
  manual_seed(training.seed = settings.seed);
  if (has_lora(*model) && has_adapter_flag)
    throw Error(settings.model + " is an adapter, which keeps its own settings; leave out the --lora-... flags");
  if (adds_lora && !has_lora(*model)) {
    settings.adapters.r = settings.lora_rank.value_or(16);
    settings.adapters.alpha = settings.lora_alpha.value_or(2.0 * settings.adapters.r);
    add_lora(*model, settings.adapters);
  }
  const auto start = std::chrono::steady_clock::now();
  const models::PackedData data = read_data(settings, *model, tools::is_first(group));
  if (tools::is_first(group)) print_plan(mesh, *model, data, std::chrono::steady_clock::now() - start);

  if (group.size() > 1) training.batch_device = mesh["data"];
  training.report_every = model->device().is_cuda() ? 10 : 1;                     // a report waits for the GPUs
  const bool is_terminal = isatty(STDOUT_FILENO) != 0 && tools::is_alone(group);  // mpirun gives one even for a file
  training.on_progress = [&](const models::FinetuneProgress& progress) { print_progress(progress, is_terminal); };
  training.should_stop = [] { return stop_signal != 0; };
  save_on_signals();
  const bool finished = finetune(*model, data, settings.out, training);
  if (tools::is_first(group))
    std::cout << (finished ? "saved in " : "\nstopped; the same command resumes from ") << settings.out << '\n';
  return finished ? 0 : 128 + (stop_signal != 0 ? stop_signal.load() : SIGTERM);
}

}  // namespace

int main(int argc, char** argv) {
  Settings s;
  models::FinetuneOptions& t = s.training;
  const std::vector<tools::Flag> flags = {
      {"model", &s.model, "A hub name or a folder. That of a LoRA adapter trains the adapter further", true},
      {"--data", &s.data, "Plain text, or JSON Lines with text, with prompt and completion, or with messages", true},
      {"--out", &s.out, "A new or empty folder, or that of this run to resume it", true},
      {"--overwrite", &t.overwrite, "Replace the model that the folder has"},
      {"--skip-bad-lines", &s.skip_bad_lines, "Name the lines that cannot be read, and go on"},
      {"--max-line-bytes", &s.max_line_bytes, "A longer line is a bad one"},
      {"--held-out", &s.held_out, "The share of the data to keep from training, for the held-out loss"},
      {"--held-out-data", &s.held_out_data, "A file for the held-out loss, in place of that share"},
      {"--lora", &s.lora, "Train LoRA adapters, and not all weights. Each --lora-... flag implies it"},
      {"--lora-rank", &s.lora_rank, "By default 16"},
      {"--lora-alpha", &s.lora_alpha, "By default twice the rank"},
      {"--lora-dropout", &s.adapters.dropout, "Of an adapter's input"},
      {"--lora-targets", &s.adapters.target_modules,
       "Such as q_proj,v_proj; by default all of the blocks' projections"},
      {"--length", &s.length, "Tokens in a row; by default 1024, or the model's context if that is less"},
      {"--batch", &t.batch_size, "Rows in a step, over all devices"},
      {"--micro-batches", &t.micro_batches, "Runs each step in this many parts, in less memory"},
      {"--epochs", &t.epochs, "Passes over the data"},
      {"--steps", &t.steps, "In place of --epochs"},
      {"--lr", &t.lr, "The peak learning rate; by default 2e-4 for adapters and 2e-5 for all weights"},
      {"--warmup", &t.warmup, "The share of the steps in which the rate climbs"},
      {"--weight-decay", &t.weight_decay, "Of the matrices"},
      {"--max-grad-norm", &t.max_grad_norm, "Gradients are clipped to it"},
      {"--seed", &s.seed, "For the adapters, the order of the rows and dropout"},
      {"--evaluate-every", &t.evaluate_every, "Steps between held-out losses"},
      {"--save-every", &t.save_every, "Steps between checkpoints"},
      {"--bf16", &t.autocast, "Compute in bf16, which is much quicker on a GPU"},
      {"--fp8", &t.fp8, "As --bf16, with the blocks' large matmuls in FP8. A GPU must be sm_89 or later"},
      {"--devices,--device", &s.devices, "Such as cpu:0,cpu:1; by default every GPU, or one a process under mpirun"},
      {"--mesh", &s.mesh, "Such as data=4,model=2, where model is tensor parallel; by default all is data"},
      {"--fully-sharded", &s.fully_sharded,
       "Split the model's weights and their optimizer state over the data axis too"},
      {"--logical-ranks", &s.logical_ranks, "Gives the same bits on any number of devices up to this one"}};
  return tools::run_command(
      "Fine-tunes a published decoder. On Ctrl-C or SIGTERM it saves, and the same command resumes", flags, argc, argv,
      [&] { return run(s); });
}
