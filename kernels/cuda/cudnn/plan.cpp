// cuDNN's heuristics rank the engines, and the first is often not the quickest. So the leading ones are timed, and the
// winner's place in the ranking is noted on disk, which spares later processes the building and timing of the others.
#include "kernels/cuda/cudnn/plan.h"

#include <ferry/shape.h>

#include <algorithm>
#include <limits>
#include <numeric>

#include "kernels/disk_cache.h"
#include "kernels/settings.h"

namespace ferry::kernels::cudnn {
namespace {

constexpr std::size_t kMostRanked = 128;
constexpr int kMostTimed = 12, kRepeats = 3;

class Stopwatch {
 public:
  explicit Stopwatch(CudaStream& stream) : stream_(stream) {}

  template <class Work>
  float milliseconds(const Work& work) {
    stream_.stall(200);  // the host gets ahead, so that its own time is not counted
    record(start_);
    work();
    record(stop_);
    float elapsed = 0;
    cuda::check(cuda::driver().cuEventSynchronize(stop_.get()), "timing a kernel");
    cuda::check(cuEventElapsedTime(&elapsed, start_.get(), stop_.get()), "timing a kernel");
    return elapsed;
  }

 private:
  using TimedEvent = std::unique_ptr<CUevent_st, decltype(&::cuEventDestroy)>;

  TimedEvent make_event() const {
    CUevent event = nullptr;
    cuda::check(cuda::driver().cuEventCreate(&event, CU_EVENT_DEFAULT), "making an event");
    return {event, cuEventDestroy};
  }

  void record(const TimedEvent& event) {
    cuda::check(cuda::driver().cuEventRecord(event.get(), stream_.handle()), "recording an event");
  }

  const Library& library = cuda::driver().library;
  FERRY_IMPORT(cuEventElapsedTime);
  FERRY_IMPORT(cuEventDestroy);
  CudaStream& stream_;
  TimedEvent start_ = make_event(), stop_ = make_event();
};

std::vector<Descriptor> ranked_engines(const Descriptor& graph) {
  std::vector<Descriptor> configs;
  for (const cudnnBackendHeurMode_t mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
    try {
      const std::vector<Descriptor> found =
          Descriptor(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)
              .set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph)
              .set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, mode)
              .finalize()
              .get_parts(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, kMostRanked);
      configs.insert(configs.end(), found.begin(), found.end());
    } catch (const Refusal&) {
      if (mode == CUDNN_HEUR_MODE_FALLBACK && configs.empty()) throw;
    }
  }
  return configs;
}

bool is_barred(const Descriptor& config, const Wishes& wishes) {
  const Descriptor engine = config.get_parts(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1).at(0);
  std::vector<cudnnBackendNumericalNote_t> notes(CUDNN_NUMERICAL_NOTE_TYPE_COUNT);
  notes.resize(engine.get_all(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE, notes.size(), notes.data()));
  return std::find_first_of(notes.begin(), notes.end(), wishes.barred.begin(), wishes.barred.end()) != notes.end();
}

/// Null unless the engine meets the wishes and runs: some fail only then, for want of a library.
std::unique_ptr<Plan> try_engine(const Session& session, const Descriptor& config, Addresses addresses,
                                 const Wishes& wishes) {
  try {
    if (is_barred(config, wishes)) return nullptr;
    auto plan = std::make_unique<Plan>(session, config);
    if (plan->workspace_bytes() > wishes.most_workspace) return nullptr;
    plan->run(session, addresses);
    return plan;
  } catch (const Refusal&) {
    return nullptr;
  }
}

}  // namespace

Plan::Plan(const Session& session, const Descriptor& engine_config) : plan_(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR) {
  plan_.set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, session.handle())
      .set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, engine_config)
      .finalize();
  workspace_bytes_ = plan_.get(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE);
}

void Plan::run(const Session& session, Addresses addresses) const {
  const Scratch workspace(session.stream(), workspace_bytes_);
  Shape ids(addresses.size());
  std::iota(ids.begin(), ids.end(), 0);
  for (const void* address : addresses) session.stream().checked(address);
  Descriptor pack(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
  pack.set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, ids)
      .set_all(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, addresses.size(), addresses.data())
      .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, workspace.data())
      .finalize();
  check(api().cudnnBackendExecute(session.handle(), plan_.raw(), pack.raw()), "running a plan");
}

std::unique_ptr<Plan> choose_plan(const Session& session, const Descriptor& graph, Addresses addresses,
                                  const Wishes& wishes) {
  const std::vector<Descriptor> configs = ranked_engines(graph);
  const DiskCache cache(settings().cache_directory);
  const std::string key = concat("cuDNN ", api().cudnnGetVersion(), ' ', session.stream().gpu().describe(), ' ',
                                 configs.size(), ' ', wishes.key);
  const std::optional<std::string> noted = wishes.timed ? cache.read(key) : std::nullopt;
  for (std::size_t place = 0; place < configs.size(); ++place) {
    if (wishes.timed && noted != std::to_string(place)) continue;
    if (auto plan = try_engine(session, configs[place], addresses, wishes)) return plan;
  }

  std::unique_ptr<Plan> best;
  std::size_t best_place = 0;
  float best_time = std::numeric_limits<float>::infinity();
  Stopwatch stopwatch(session.stream());
  for (std::size_t place = 0, timed = 0; wishes.timed && place < configs.size() && timed < kMostTimed; ++place) {
    std::unique_ptr<Plan> plan = try_engine(session, configs[place], addresses, wishes);
    if (plan == nullptr) continue;
    ++timed;
    const float time = stopwatch.milliseconds([&] {
      for (int i = 0; i < kRepeats; ++i) plan->run(session, addresses);
    });
    if (time >= best_time) continue;
    best = std::move(plan);
    best_place = place;
    best_time = time;
  }
  if (best == nullptr) throw Refusal(concat("none of cuDNN's ", configs.size(), " engines takes ", wishes.key));
  cache.write(key, std::to_string(best_place));
  return best;
}

}  // namespace ferry::kernels::cudnn
