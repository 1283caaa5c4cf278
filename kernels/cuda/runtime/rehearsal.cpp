#include "kernels/cuda/runtime/rehearsal.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <map>
#include <thread>
#include <tuple>

#include "kernels/cpu/runtime/threads.h"
#include "kernels/runtime/compile_ahead.h"
#include "kernels/runtime/settings.h"
#include "kernels/support/per_thread.h"
#include "kernels/support/scoped.h"
#include "kernels/support/signals.h"

namespace ferry::kernels {
namespace {

using CubinKey = std::tuple<std::string, std::string, int>;

/// The kernels that one rehearsal found missing. They are compiled in the order of their launches.
struct Rehearsal {
  std::map<CubinKey, std::shared_future<cuda::Cubin>> cubins;
  std::vector<std::packaged_task<cuda::Cubin()>> jobs;
  std::atomic<std::size_t> next{0};
  std::vector<std::jthread> threads;  // last, so that they stop first
};

thread_local Rehearsal* rehearsal_under_way = nullptr;

std::weak_ptr<const Rehearsal>& last_rehearsal() {
  return per_thread([] { return std::weak_ptr<const Rehearsal>(); });
}

}  // namespace

bool cuda::is_rehearsing() { return rehearsal_under_way != nullptr; }

std::optional<cuda::Cubin> cuda::cubin_of(const KernelSource& source, int architecture) {
  const auto build = [=] { return compile_cached(source, architecture, settings().cache_directory); };
  const CubinKey key(source.entry, source.code, architecture);
  if (is_rehearsing()) {
    const auto [entry, is_new] = rehearsal_under_way->cubins.try_emplace(key);
    if (is_new) entry->second = rehearsal_under_way->jobs.emplace_back(build).get_future();
    return std::nullopt;
  }
  const std::shared_ptr<const Rehearsal> ahead = last_rehearsal().lock();
  return ahead != nullptr && ahead->cubins.contains(key) ? ahead->cubins.at(key).get() : build();
}

// Measuring records the tasks into a graph that is thrown away, so the copies and vendors' calls among them do not run.
std::shared_ptr<const void> compile_ahead(CudaStream& stream, std::span<GraphTask> tasks) {
  const auto rehearsal = std::make_shared<Rehearsal>();
  {
    const Scoped under_way(rehearsal_under_way, rehearsal.get());
    measure_scratch(stream, tasks);
  }
  Rehearsal& own = *rehearsal;
  while (own.threads.size() < std::min<std::size_t>(cpu::thread_count(), own.jobs.size())) {
    own.threads.push_back(quiet_thread<std::jthread>([&own](const std::stop_token& stop) {
      for (std::size_t job = 0; !stop.stop_requested() && (job = own.next++) < own.jobs.size();) own.jobs[job]();
    }));
  }
  last_rehearsal() = rehearsal;
  return rehearsal;
}

}  // namespace ferry::kernels
