// ferry's half of bench/compare: trains one workload, compiled, and prints its figures and losses as a line of JSON.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <chrono>
#include <iostream>

#include "bench/steps/workloads.h"

using namespace ferry;

namespace {

template <class Work>
double seconds_of(const Device& device, int calls, const Work& work) {
  synchronize(device);
  const auto start = std::chrono::steady_clock::now();
  for (int call = 0; call < calls; ++call) work();
  synchronize(device);
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

struct Flags {
  std::string workload, device = "cuda", start, trace;
  int steps = 20;
  bool profile = false, program = false;
};

void measure(const bench::Recipe& recipe, const Flags& flags) {
  constexpr int kWarmUp = 3, kBatches = 7;
  const Device device(flags.device);
  manual_seed(0);
  bench::Workload workload = recipe.make(device);
  workload.loss = zeros({}, {.device = device});
  if (!flags.start.empty()) {
    StateDict start = workload.model->state_dict();
    for (const auto& [name, tensor] : workload.data) start["data." + name] = tensor;
    save_safetensors(flags.start, start);
  }

  const auto step = compile([&] { workload.step(); }, {.log = flags.program ? &std::cerr : nullptr});
  std::string losses;
  const auto train = [&] {
    step();
    losses += (losses.empty() ? "" : ", ") + std::to_string(workload.loss.item<double>());
  };
  const double warm_up = seconds_of(device, kWarmUp, train);
  seconds_of(device, flags.steps - kWarmUp, train);
  std::array<double, kBatches> times{};
  for (double& time : times) time = seconds_of(device, recipe.calls, step) / recipe.calls;
  std::sort(times.begin(), times.end());

  std::cout << R"({"us": )" << 1e6 * times[kBatches / 2] << R"(, "warm_up_s": )" << warm_up << R"(, "peak_gib": )"
            << static_cast<double>(memory_stats(device).peak_bytes) / (1 << 30) << R"(, "losses": [)" << losses
            << "]}\n";
  if (flags.profile) std::cerr << step.profile();
  if (!flags.trace.empty()) step.profile().save_chrome_trace(flags.trace);
}

}  // namespace

int main(int argc, char** argv) {
  std::map<std::string, bench::Recipe> recipes;
  for (const bench::Recipe& recipe : bench::recipes()) recipes[recipe.name] = recipe;
  Flags flags;
  CLI::App app("Trains one workload as a compiled step, and prints its time, memory and losses");
  app.add_option("workload", flags.workload)->required()->check(CLI::IsMember(recipes));
  app.add_option("--device", flags.device)->capture_default_str();
  app.add_option("--steps", flags.steps, "Steps whose losses are printed")->capture_default_str();
  app.add_option("--save-start", flags.start, "A safetensors file for the first weights and the data");
  app.add_option("--trace", flags.trace, "A file for a Chrome trace of one step");
  app.add_flag("--profile", flags.profile, "Print where the time goes");
  app.add_flag("--program", flags.program, "Print the program after each pass");
  CLI11_PARSE(app, argc, argv);
  try {
    measure(recipes.at(flags.workload), flags);
  } catch (const Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
