// What a compiled step needs of a collective to put it into a GPU's graph, without knowing its transport.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "engine/dispatch/op.h"
#include "kernels/runtime/graph.h"

namespace ferry {

/// A graph that holds collectives. No host code runs between them, so their transports watch each launch as a whole.
class CollectiveGraph final : public kernels::Graph {
 public:
  explicit CollectiveGraph(std::unique_ptr<const kernels::Graph> graph) : graph_(std::move(graph)) {}

  /// It starts after the collectives that are on the communication stream. Throws once it has been revoked.
  void launch(kernels::Stream& stream) const override;

  /// After each launch, `watch` gets the fence at its end.
  void add_watcher(std::function<void(const kernels::Fence&)> watch) { watchers_.push_back(std::move(watch)); }

  /// Destroys the graph, without which a transport that gives up cannot end its communicator. Any thread may call this.
  /// It may block until a launch that is under way has ended.
  void revoke(const std::string& reason);

 private:
  std::vector<std::function<void(const kernels::Fence&)>> watchers_;
  mutable std::mutex mutex_;  // guards the two below
  std::shared_ptr<const kernels::Graph> graph_;
  std::string reason_;
};

class CollectiveOp : public Op {
 public:
  static constexpr std::string_view kKind = "collective";

  std::string_view kind() const final { return kKind; }
  OpClass op_class() const final { return OpClass::collective; }

  /// Whether `run` also takes a stream that records a graph. It then queues everything there, and leaves no fences. The
  /// answer is the same in all of its processes.
  virtual bool can_be_recorded() const = 0;

  /// Called for each graph that it has been recorded in.
  virtual void note_graph(const std::shared_ptr<CollectiveGraph>& graph) const = 0;
};

}  // namespace ferry
