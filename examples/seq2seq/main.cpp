// Trains an LSTM to turn one sequence into another, by default English spelling into phonemes, and tries it on pairs
// that it has not seen.
#include <ferry/ferry.h>

#include <algorithm>
#include <filesystem>
#include <iomanip>
#include <iostream>
#include <span>
#include <stdexcept>

#include "examples/common/program.h"
#include "examples/common/progress.h"
#include "examples/models/seq2seq.h"
#include "examples/seq2seq/pairs.h"

using namespace ferry;
using example::Pairs;
using example::Seq2Seq;
using example::Symbols;
using std::int64_t;

namespace {

constexpr const char* kDictionary = "/usr/share/pocketsphinx/model/en-us/cmudict-en-us.dict";
constexpr int64_t kIgnored = -100, kMostHeldOut = 2000;

struct Settings {
  std::string path = kDictionary;
  int64_t steps = 3000, batch = 256, width = 256, samples = 10, seed = 0;
  double lr = 3e-3;
};

using Choice = std::span<const int64_t>;  // numbers of pairs

/// The chosen sequences as columns, split over the group. Each is followed by its end mark, and then by `padding`.
Tensor columns(const example::Side& side, Choice chosen, int64_t padding, const comm::Group& group) {
  const int64_t batch = std::ssize(chosen);
  int64_t steps = 0;
  for (const int64_t pair : chosen) steps = std::max<int64_t>(steps, std::ssize(side.sequences[pair]) + 1);
  steps = (steps + 7) / 8 * 8;  // each length is compiled for, so there should be few
  Symbols grid(steps * batch, padding);
  for (int64_t column = 0; column < batch; ++column) {
    int64_t step = 0;
    for (const int64_t symbol : side.sequences[chosen[column]]) grid[step++ * batch + column] = symbol;
    grid[step * batch + column] = Seq2Seq::kEnd;
  }
  return comm::shard(tensor(grid, {steps, batch}), group, 1);
}

Tensor lengths_of(const Tensor& source) { return sum(source != Seq2Seq::kEnd, 0); }

void train(Seq2Seq& model, const Pairs& pairs, Choice training, const comm::Group& group, const Settings& settings) {
  optim::AdamW adamw(model.parameters(), {.lr = settings.lr});
  const auto step = compile([&](const Tensor& source, const Tensor& target) {
    const Tensor previous = pad(maximum(slice(target, 0, 0, -1), Seq2Seq::kEnd), {0, 0, 1, 0}, Seq2Seq::kEnd);
    adamw.zero_grad();
    Tensor loss = cross_entropy(flatten(model(source, lengths_of(source), previous), 0, 1), flatten(target),
                                {.ignore_index = kIgnored});
    loss.backward();
    adamw.step();
    return loss;
  });
  example::Progress progress("training", settings.steps);
  for (int64_t done = 0; done < settings.steps; ++done) {
    std::vector<int64_t> chosen = randint(0, std::ssize(training), {settings.batch}).to_vector<int64_t>();
    for (int64_t& pair : chosen) pair = training[pair];
    const Tensor source = columns(pairs.source, chosen, Seq2Seq::kEnd, group);
    adamw.set_lr(settings.lr * (1 - static_cast<double>(done) / static_cast<double>(settings.steps)));
    progress.step(step(source, columns(pairs.target, chosen, kIgnored, group)));
  }
}

void evaluate(Seq2Seq& model, const Pairs& pairs, Choice held_out, const comm::Group& group, const Settings& settings) {
  int64_t tried = 0, right = 0;
  for (Choice rest = held_out; !rest.empty();) {
    const Choice chosen = rest.first(std::min<std::size_t>(rest.size(), settings.batch));
    rest = rest.subspan(chosen.size());
    const Tensor source = columns(pairs.source, chosen, Seq2Seq::kEnd, group);
    const int64_t steps = columns(pairs.target, chosen, Seq2Seq::kEnd, group).size(0);
    const Tensor written = model.translate(source, lengths_of(source), steps).to(cpu());
    for (int64_t column = 0; column < std::ssize(chosen); ++column) {
      Symbols guess = select(written, 1, column).to_vector<int64_t>();
      guess.erase(std::find(guess.begin(), guess.end(), Seq2Seq::kEnd), guess.end());
      const Symbols& truth = pairs.target.sequences[chosen[column]];
      right += guess == truth;
      if (tried++ >= settings.samples) continue;
      std::cout << "  " << std::left << std::setw(16) << pairs.source.spell(pairs.source.sequences[chosen[column]])
                << " -> " << pairs.target.spell(guess)
                << (guess == truth ? "" : "   (should be " + pairs.target.spell(truth) + ')') << '\n';
    }
  }
  std::cout << "Exactly right on " << right << " of " << tried << " held-out pairs (" << 100 * right / tried << "%)\n";
}

void run(const comm::Group& group, const Settings& settings) {
  if (settings.path == kDictionary && !std::filesystem::exists(kDictionary)) {
    throw std::runtime_error(
        "the CMU pronouncing dictionary is not installed; run `sudo apt install pocketsphinx-en-us`, or name a file");
  }
  if (settings.width % 2 != 0) throw std::runtime_error("--width must be even: each direction has half of it");
  const Pairs pairs = example::read_pairs(settings.path);
  const int64_t count = std::ssize(pairs.source.sequences);
  if (count < 2) throw std::runtime_error(settings.path + " needs at least two pairs: one is held out");
  const int64_t sources = std::ssize(pairs.source.names), targets = std::ssize(pairs.target.names);
  std::cout << count << " pairs, from " << sources - 1 << " symbols to " << targets - 1 << '\n';

  manual_seed(settings.seed);
  const std::vector<int64_t> order = randperm(count).to_vector<int64_t>();
  const int64_t held_out = std::clamp<int64_t>(count / 10, 1, kMostHeldOut);
  Seq2Seq model(sources, targets, settings.width);
  model.to(group);
  train(model, pairs, Choice(order).subspan(held_out), group, settings);
  evaluate(model, pairs, Choice(order).first(held_out), group, settings);
}

}  // namespace

int main(int argc, char** argv) {
  Settings settings;
  return example::Program("Trains an LSTM sequence-to-sequence model, and prints its guesses for held-out pairs")
      .flag("file", settings.path,
            "UTF-8, a pair on each line: source<TAB>target or, with 'dict' in its name, a word and its pronunciation. "
            "A side is split into words if it has spaces, else into characters")
      .flag("--steps", settings.steps, "Training steps")
      .flag("--batch", settings.batch, "Pairs in each step", 1)
      .flag("--width", settings.width, "Size of the embeddings and the hidden state; even", 2)
      .flag("--lr", settings.lr, "Learning rate at the start; it falls to zero")
      .flag("--samples", settings.samples, "Held-out pairs to print")
      .flag("--seed", settings.seed, "Seeds the weights, the split and the batches")
      .run_on_group(argc, argv, [&](const comm::Group& group) { run(group, settings); });
}
