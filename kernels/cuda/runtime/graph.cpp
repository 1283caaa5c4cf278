// One stream records all the tasks. Before each it is told which nodes to follow, so branches need no events.
#include "kernels/runtime/graph.h"

#include <algorithm>

#include "kernels/cuda/runtime/gpu.h"
#include "kernels/cuda/runtime/launch.h"
#include "kernels/support/immortal.h"
#include "kernels/support/scoped.h"

namespace ferry::kernels {
namespace {

using cuda::check;

struct Calls {
  const Library& library = cuda::driver().library;
  FERRY_IMPORT(cuStreamBeginCapture);
  FERRY_IMPORT(cuStreamEndCapture);
  FERRY_IMPORT(cuStreamGetCaptureInfo);
  FERRY_IMPORT(cuStreamUpdateCaptureDependencies);
  FERRY_IMPORT(cuGraphInstantiateWithFlags);
  FERRY_IMPORT(cuGraphLaunch);
  FERRY_IMPORT(cuGraphDestroy);
  FERRY_IMPORT(cuGraphExecDestroy);
};

const Calls& calls() {
  static const Calls& loaded = immortal<Calls>();
  return loaded;
}

using Nodes = std::vector<CUgraphNode>;
using Recording = std::unique_ptr<CUgraph_st, decltype(&::cuGraphDestroy)>;

/// A stream that is only ever captured. Its working memory is a stack in the current task's scratch.
class Recorder final : public CudaStream {
 public:
  explicit Recorder(cuda::Gpu& gpu) : CudaStream(gpu, false) {}

  /// While measuring, the tasks have no scratch and get the pool's memory.
  Recording capture(std::span<const GraphTask> tasks, std::vector<std::size_t>* measured = nullptr) {
    const cuda::Current current(gpu());
    measuring_ = measured != nullptr;
    cuda::EarlyStarts& early_starts = cuda::EarlyStarts::of_thread();
    const Scoped recording_starts(early_starts, {});
    // Relaxed, so that neither this thread nor the host program's others are barred from any call.
    check(calls().cuStreamBeginCapture(handle(), CU_STREAM_CAPTURE_MODE_RELAXED), "starting a graph");
    try {
      std::vector<Nodes> ends;
      for (const GraphTask& task : tasks) {
        Nodes before;
        for (const int earlier : task.after) before.insert(before.end(), ends[earlier].begin(), ends[earlier].end());
        follow(before);
        early_starts.allowed = task.after.size() == 1;
        task_ = &task;
        most_ = 0;
        task.launch(*this);
        ends.push_back(last_nodes());
        if (measured != nullptr) measured->push_back(most_);
      }
    } catch (...) {
      finish();
      throw;
    }
    Recording recording = finish();
    if (recording == nullptr) fail("compile", "CUDA could not record the step's kernels as a graph");
    return recording;
  }

  void* allocate(std::size_t bytes) override {
    constexpr std::size_t kAlignment = 256;
    const std::size_t start = stack_.empty() ? 0 : stack_.back().end;
    const std::size_t end = start + (bytes + kAlignment - 1) / kAlignment * kAlignment;
    if (!measuring_ && end > task_->scratch_bytes) {
      fail("compile", "a kernel asked for ", end, " bytes of working memory after asking for ", task_->scratch_bytes);
    }
    void* data = measuring_ ? gpu().compute().allocate(bytes) : static_cast<std::byte*>(task_->scratch) + start;
    stack_.push_back({data, end});
    most_ = std::max(most_, end);
    return data;
  }

  void free(void* data, std::size_t bytes) noexcept override {
    if (measuring_) gpu().compute().free(data, bytes);
    std::erase_if(stack_, [data](const Loan& loan) { return loan.data == data; });
  }

 private:
  struct Loan {
    void* data;
    std::size_t end;
  };

  void follow(Nodes nodes) {
    std::sort(nodes.begin(), nodes.end());
    nodes.erase(std::unique(nodes.begin(), nodes.end()), nodes.end());
#if CUDA_VERSION >= 13000
    check(calls().cuStreamUpdateCaptureDependencies(handle(), nodes.data(), nullptr, nodes.size(),
                                                    CU_STREAM_SET_CAPTURE_DEPENDENCIES),
          "recording a graph");
#else
    check(calls().cuStreamUpdateCaptureDependencies(handle(), nodes.data(), nodes.size(),
                                                    CU_STREAM_SET_CAPTURE_DEPENDENCIES),
          "recording a graph");
#endif
  }

  Nodes last_nodes() {
    CUstreamCaptureStatus status{};
    const CUgraphNode* nodes = nullptr;
    std::size_t count = 0;
#if CUDA_VERSION >= 13000
    const CUgraphEdgeData* edges = nullptr;
    check(calls().cuStreamGetCaptureInfo(handle(), &status, nullptr, nullptr, &nodes, &edges, &count),
          "recording a graph");
#else
    check(calls().cuStreamGetCaptureInfo(handle(), &status, nullptr, nullptr, &nodes, &count), "recording a graph");
#endif
    open_.insert(open_.end(), nodes, nodes + count);
    return {nodes, nodes + count};
  }

  /// A capture must end behind all of its branches.
  Recording finish() noexcept {
    try {
      follow(open_);
    } catch (const Error&) {
      // Ignored: the capture is ruined, which ending it reports.
    }
    open_.clear();
    CUgraph graph = nullptr;
    calls().cuStreamEndCapture(handle(), &graph);
    return {graph, calls().cuGraphDestroy};
  }

  const GraphTask* task_ = nullptr;
  bool measuring_ = false;
  std::vector<Loan> stack_;
  std::size_t most_ = 0;
  Nodes open_;
};

/// A device's recorder, for one thread at a time. Vendor libraries remember streams, so it is never destroyed.
template <class Use>
auto with_recorder(cuda::Gpu& gpu, const Use& use) {
  struct Slot {
    std::mutex mutex;
    std::optional<Recorder> recorder;
  };
  static auto& slots = immortal<std::array<Slot, kMaxDevices>>();
  Slot& slot = slots[gpu.index()];
  const std::lock_guard lock(slot.mutex);
  return use(slot.recorder ? *slot.recorder : slot.recorder.emplace(gpu));
}

class CudaGraph final : public Graph {
 public:
  CudaGraph(cuda::Gpu& gpu, const Recording& recording) : gpu_(gpu) {
    const cuda::Current current(gpu);
    check(calls().cuGraphInstantiateWithFlags(&graph_, recording.get(), 0), "preparing a graph");
  }

  /// The driver lets a launch that is under way finish.
  ~CudaGraph() override {
    const cuda::Current current(gpu_);
    calls().cuGraphExecDestroy(graph_);
  }

  void launch(Stream& any_stream) const override {
    auto& stream = static_cast<CudaStream&>(any_stream);
    const cuda::Current current(gpu_);
    stream.maybe_stall();
    check(calls().cuGraphLaunch(graph_, stream.handle()), "launching a graph");
  }

 private:
  cuda::Gpu& gpu_;
  CUgraphExec graph_ = nullptr;
};

}  // namespace

std::unique_ptr<const Graph> record_graph(CudaStream& stream, std::span<const GraphTask> tasks) {
  const Recording recording = with_recorder(stream.gpu(), [&](Recorder& recorder) { return recorder.capture(tasks); });
  return std::make_unique<const CudaGraph>(stream.gpu(), recording);
}

void measure_scratch(CudaStream& stream, std::span<GraphTask> tasks) {
  std::vector<std::size_t> measured;
  with_recorder(stream.gpu(), [&](Recorder& recorder) { return recorder.capture(tasks, &measured); });
  for (std::size_t i = 0; i < tasks.size(); ++i) tasks[i].scratch_bytes = measured[i];
}

}  // namespace ferry::kernels
