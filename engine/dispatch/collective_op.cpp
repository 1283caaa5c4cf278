#include "engine/dispatch/collective_op.h"

namespace ferry {

// The launch may block behind a collective that is stuck, so it must not hold the lock that `revoke` takes.
void CollectiveGraph::launch(kernels::Stream& stream) const {
  std::unique_lock lock(mutex_);
  if (graph_ == nullptr) fail("compile", "the group has failed, in ", reason_);
  std::shared_ptr<const kernels::Graph> graph = graph_;
  lock.unlock();
  stream.wait(stream.backend().communication().record());
  std::exchange(graph, nullptr)->launch(stream);
  for (const auto& watch : watchers_) watch(stream.record());
}

void CollectiveGraph::revoke(const std::string& reason) {
  std::shared_ptr<const kernels::Graph> last;  // destroyed outside the lock
  const std::lock_guard lock(mutex_);
  if (graph_ != nullptr) reason_ = reason;
  last = std::move(graph_);
}

}  // namespace ferry
