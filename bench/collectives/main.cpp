// reduce_add, broadcast and scatter against the loops of `.to` that they replace. Each case first checks that both ways
// give the same values and gradients, then times them in turns. run.py makes the table and the plot.
#include <benchmark/benchmark.h>
#include <ferry/autograd.h>
#include <ferry/comm.h>
#include <ferry/ops.h>
#include <ferry/random.h>

#include <algorithm>
#include <chrono>
#include <sstream>

#include "bench/common/timing.h"

using namespace ferry;

namespace {

using List = std::vector<Tensor>;
using Devices = std::vector<Device>;
using Way = List (*)(const List& inputs, const Devices& devices);

/// The first device is the root.
struct Contest {
  const char* name;
  Way collective, loop;
  bool input_on_each = false;
  bool root_keeps_a_share = false;  // so that only (n - 1) / n of the bytes cross a link
};

List copy_then_sum(const List& parts, const Devices& devices) {
  Tensor total = parts[0];
  for (std::size_t i = 1; i < parts.size(); ++i) total = total + parts[i].to(devices[0]);
  return {total};
}

List copy_to_each(const List& inputs, const Devices& devices) {
  List copies;
  for (const Device& device : devices) copies.push_back(inputs[0].to(device));
  return copies;
}

List split_and_copy(const List& inputs, const Devices& devices) {
  const auto count = std::ssize(devices);
  Shape lengths;
  for (std::int64_t i = 0; i < count; ++i) lengths.push_back((inputs[0].numel() + count - 1 - i) / count);
  List pieces = split(inputs[0], lengths);
  for (std::size_t i = 0; i < pieces.size(); ++i) pieces[i] = pieces[i].to(devices[i]);
  return pieces;
}

constexpr Contest kContests[]{
    {"reduce_add", [](const List& in, const Devices& to) { return List{comm::reduce_add(in, to[0])}; }, copy_then_sum,
     true},
    {"broadcast", [](const List& in, const Devices& to) { return comm::broadcast(in[0], to); }, copy_to_each},
    {"scatter", [](const List& in, const Devices& to) { return comm::scatter(in[0], to); }, split_and_copy, false,
     true},
};

class Trial {
 public:
  Trial(const Contest& contest, const Devices& devices, std::int64_t bytes) : devices_(devices) {
    for (std::size_t i = 0; i < (contest.input_on_each ? devices.size() : 1); ++i) {
      inputs_.push_back(randn({bytes / 4}, {f32, devices[i], true}));
    }
    for (const Tensor& output : contest.loop(inputs_, devices)) seeds_.push_back(randn_like(output));
  }

  /// The outputs, and with backward the gradients after them.
  List call(Way way, bool with_backward) const {
    const GradMode recording(with_backward);
    List results = way(inputs_, devices_);
    if (!with_backward) return results;
    backward(results, seeds_);
    for (const Tensor& input : inputs_) {
      results.push_back(input.grad());
      input.set_grad({});
    }
    return results;
  }

  bool agree(Way one, Way other) const {
    const List got = call(one, true), wanted = call(other, true);
    const auto same = [](const Tensor& a, const Tensor& b) { return allclose(a.detach(), b.detach(), 1e-5, 1e-5); };
    return std::equal(got.begin(), got.end(), wanted.begin(), wanted.end(), same);
  }

  /// The most memory that a forward call holds beyond what it returns.
  double temporary_bytes(Way way) const {
    for (const Device& device : devices_) reset_peak_memory(device);
    const List results = call(way, false);
    std::size_t bytes = 0;
    for (const Device& device : devices_) bytes += memory_stats(device).peak_bytes - memory_stats(device).live_bytes;
    return static_cast<double>(bytes);
  }

  /// For one call of a batch, with all devices idle before and after it.
  double seconds(Way way, bool with_backward, int calls) const {
    for (const Device& device : devices_) synchronize(device);
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < calls; ++i) call(way, with_backward);
    for (const Device& device : devices_) synchronize(device);
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / calls;
  }

 private:
  Devices devices_;
  List inputs_, seeds_;
};

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

bool all_agreed = true;

void measure(benchmark::State& state, const Contest& contest, bool with_backward) {
  const std::int64_t count = state.range(0), bytes = state.range(1);
  Devices devices;
  for (int i = 0; i < count; ++i) devices.push_back(cuda_device_count() > 0 ? cuda(i) : cpu(i));
  const Trial trial(contest, devices, bytes);
  if (!trial.agree(contest.collective, contest.loop)) {
    all_agreed = false;
    return state.SkipWithError("the collective and the loop give different values or gradients");
  }

  const auto calls = static_cast<int>(std::clamp<std::int64_t>((std::int64_t{1} << 30) / (bytes * count), 4, 40));
  for (const Way way : {contest.collective, contest.loop}) trial.seconds(way, with_backward, calls);  // fills the pools
  std::vector<double> collective, loop;
  for ([[maybe_unused]] auto batch : state) {
    collective.push_back(trial.seconds(contest.collective, with_backward, calls));
    loop.push_back(trial.seconds(contest.loop, with_backward, calls));
    state.SetIterationTime(collective.back());
  }

  const comm::Group group(devices);
  state.counters["collective_us"] = 1e6 * median(collective);
  state.counters["loop_us"] = 1e6 * median(loop);
  state.counters["temporary_bytes"] = trial.temporary_bytes(contest.collective);
  if (group.transport() == comm::TransportKind::nccl && !with_backward) {
    // As nccl-tests defines it: the rate at the busiest link, which can be compared with that link's.
    const std::int64_t crossing = contest.root_keeps_a_share ? bytes - bytes / count : bytes;
    state.counters["bus_GB/s"] = static_cast<double>(crossing) / median(collective) / 1e9;
  }
  std::ostringstream label;
  label << describe(devices[0]) << "; " << group;
  state.SetLabel(label.str());
  for (const Device& device : devices) empty_cache(device);
}

}  // namespace

int main(int argc, char** argv) {
  const int gpus = cuda_device_count();
  if (gpus == 1) {
    std::fputs("collectives: there is one GPU; set FERRY_VIRTUAL_GPUS=8, as run.py does\n", stderr);
    return 1;
  }
  std::vector<std::int64_t> counts{2, 4, 8};
  std::erase_if(counts, [&](std::int64_t count) { return gpus > 0 && count > gpus; });
  for (const Contest& contest : kContests) {
    for (const bool with_backward : {false, true}) {
      const std::string name = std::string(contest.name) + (with_backward ? "/backward" : "/forward");
      benchmark::RegisterBenchmark(name.c_str(), measure, contest, with_backward)
          ->ArgNames({"devices", "bytes"})
          ->ArgsProduct({counts, {4, 256, 16 << 10, 256 << 10, 4 << 20, 32 << 20, 256 << 20}})
          ->UseManualTime()
          ->Iterations(7)
          ->Unit(benchmark::kMicrosecond);
    }
  }
  return bench::run(argc, argv) != 0 || !all_agreed ? 1 : 0;
}
