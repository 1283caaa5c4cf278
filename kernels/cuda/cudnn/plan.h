// From a graph to the engine that runs it.
#pragma once

#include "kernels/cuda/cudnn/library.h"

namespace ferry::kernels::cudnn {

/// A graph's tensors: the one at position i has the unique id i.
using Addresses = std::span<void* const>;

class Plan {
 public:
  /// Throws a Refusal if the engine does not take its graph.
  Plan(const Session& session, const Descriptor& engine_config);

  std::size_t workspace_bytes() const { return workspace_bytes_; }
  void run(const Session& session, Addresses addresses) const;

 private:
  Descriptor plan_;
  std::size_t workspace_bytes_;
};

struct Wishes {
  std::vector<cudnnBackendNumericalNote_t> barred;
  std::size_t most_workspace;
  bool timed;       // whether to time the leading engines, or take the first
  std::string key;  // names the problem, under which the quickest is noted in the disk cache
};

/// Engines are tried on `addresses`, whose results they overwrite. Throws a Refusal if none will do.
std::unique_ptr<Plan> choose_plan(const Session& session, const Descriptor& graph, Addresses addresses,
                                  const Wishes& wishes);

}  // namespace ferry::kernels::cudnn
