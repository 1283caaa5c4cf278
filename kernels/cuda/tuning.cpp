#include "kernels/cuda/tuning.h"

#include <algorithm>
#include <limits>
#include <memory>
#include <vector>

#include "kernels/cuda/gpu.h"
#include "kernels/disk_cache.h"
#include "kernels/fail.h"
#include "kernels/settings.h"

namespace ferry::kernels::cuda {
namespace {

constexpr int kRounds = 3, kRepeats = 3;
constexpr float kHopeless = 1.3F;  // times the best so far: such a candidate sits out the later rounds
constexpr float kMargin = 0.98F;   // a lower rank must be quicker by more than the noise

class Stopwatch {
 public:
  explicit Stopwatch(CudaStream& stream) : stream_(stream) {}

  template <class Work>
  float milliseconds(const Work& work) {
    stream_.stall(150);  // the host gets ahead, so that its own time is not counted
    record(start_);
    for (int i = 0; i < kRepeats; ++i) work();
    record(stop_);
    float elapsed = 0;
    check(driver().cuEventSynchronize(stop_.get()), "timing a kernel");
    check(cuEventElapsedTime(&elapsed, start_.get(), stop_.get()), "timing a kernel");
    return elapsed;
  }

 private:
  using TimedEvent = std::unique_ptr<CUevent_st, decltype(&::cuEventDestroy)>;

  TimedEvent make_event() const {
    CUevent event = nullptr;
    check(driver().cuEventCreate(&event, CU_EVENT_DEFAULT), "making an event");
    return {event, cuEventDestroy};
  }

  void record(const TimedEvent& event) {
    check(driver().cuEventRecord(event.get(), stream_.handle()), "recording an event");
  }

  const Library& library = driver().library;
  FERRY_IMPORT(cuEventElapsedTime);
  FERRY_IMPORT(cuEventDestroy);
  CudaStream& stream_;
  TimedEvent start_ = make_event(), stop_ = make_event();
};

/// Candidates take turns, so that a change in the GPU's clock does not favour one.
std::size_t race(CudaStream& stream, const Candidates& candidates, const std::vector<std::size_t>& ranks) {
  Stopwatch stopwatch(stream);
  std::vector<float> times(ranks.size(), std::numeric_limits<float>::infinity());
  for (int round = 0; round < kRounds; ++round) {
    const float limit = kHopeless * *std::min_element(times.begin(), times.end());
    for (std::size_t i = 0; i < ranks.size(); ++i) {
      if (times[i] <= limit) times[i] = std::min(times[i], stopwatch.milliseconds([&] { candidates.run(ranks[i]); }));
    }
  }
  std::size_t best = 0;
  for (std::size_t i = 1; i < ranks.size(); ++i) {
    if (times[i] < kMargin * times[best]) best = i;
  }
  return ranks[best];
}

}  // namespace

std::optional<std::size_t> choose_quickest(CudaStream& stream, const Candidates& candidates) {
  const bool timed = candidates.most_timed > 0;
  const DiskCache cache(timed ? settings().cache_directory : "");
  const std::string key = timed ? concat(stream.gpu().describe(), ' ', candidates.count, ' ', candidates.key) : "";
  const std::optional<std::string> noted = cache.read(key);
  for (std::size_t rank = 0; rank < candidates.count; ++rank) {
    if ((!timed || noted == std::to_string(rank)) && candidates.prepare(rank)) return rank;
  }

  std::vector<std::size_t> usable;
  for (std::size_t rank = 0; rank < candidates.count && usable.size() < candidates.most_timed; ++rank) {
    if (candidates.prepare(rank)) usable.push_back(rank);
  }
  if (usable.empty()) return std::nullopt;
  const std::size_t best = race(stream, candidates, usable);
  cache.write(key, std::to_string(best));
  return best;
}

}  // namespace ferry::kernels::cuda
