// Times work as the PyTorch baselines do: the median of 7 batches of calls, with the device idle around each.
#pragma once

#include <benchmark/benchmark.h>
#include <ferry/device.h>
#include <ferry/error.h>

#include <chrono>
#include <functional>
#include <memory>
#include <string>

namespace bench {

struct Case {
  std::function<void()> run;
  double bytes = 0;  // that one call must move, each input and output once; reported as GB/s
};

/// Registers `name`/`device`. `prepare` runs once, and what it makes is dropped when the case is done.
inline void add(const std::string& name, const ferry::Device& device, int calls, const std::function<Case()>& prepare) {
  constexpr int kBatches = 7, kWarmUp = 5;
  struct Prepared {
    Case work;
    int batches = 0;
  };
  const auto measure = [=, prepared = std::make_shared<Prepared>()](benchmark::State& state) {
    if (device.is_cuda() && ferry::cuda_device_count() == 0) return state.SkipWithError("skipped: there is no GPU");
    if (prepared->batches++ == 0) {
      ferry::reset_peak_memory(device);
      prepared->work = prepare();
      for (int i = 0; i < kWarmUp; ++i) prepared->work.run();
    }
    for ([[maybe_unused]] auto batch : state) {
      ferry::synchronize(device);
      const auto start = std::chrono::steady_clock::now();
      for (int i = 0; i < calls; ++i) prepared->work.run();
      ferry::synchronize(device);
      const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / calls;
      state.SetIterationTime(seconds);
      if (prepared->work.bytes > 0) state.counters["GB/s"] = prepared->work.bytes / seconds / 1e9;
    }
    state.counters["peak_GiB"] = static_cast<double>(ferry::memory_stats(device).peak_bytes) / (1 << 30);
    state.SetLabel(ferry::describe(device));
    if (prepared->batches < kBatches) return;
    *prepared = {};
    ferry::empty_cache(device);
  };
  benchmark::RegisterBenchmark((name + (device.is_cuda() ? "/cuda" : "/cpu")).c_str(), measure)
      ->UseManualTime()
      ->Iterations(1)
      ->Repetitions(kBatches)
      ->ReportAggregatesOnly()
      ->Unit(benchmark::kMicrosecond);
}

/// Runs the registered cases, with Google Benchmark's flags.
inline int run(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 1;
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
  return 0;
}

}  // namespace bench
