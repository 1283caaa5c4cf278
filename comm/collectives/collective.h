// The one primitive behind all collectives.
#pragma once

#include "comm/collectives/pattern.h"
#include "comm/groups/group_state.h"
#include "engine/dispatch/collective_op.h"

namespace ferry::comm {

/// Its inputs are the tensors of the sources that this process owns, and its outputs those of the targets, or a token
/// if it owns none. An input beyond those only puts the op on the tape, for the sake of another process's gradient.
class Collective final : public CollectiveOp {
 public:
  /// Several patterns are for `apply_together`.
  Collective(const Group& group, std::vector<Pattern> patterns) : group_(group), patterns_(std::move(patterns)) {}
  Collective(const Collective&) = delete;
  Collective& operator=(const Collective&) = delete;

  std::string_view name() const override { return pattern_.name(); }
  Attributes attributes() const override;
  Specs infer(Inputs inputs) const override;
  void run(kernels::Stream& stream, Inputs inputs, Outputs outputs) const override;
  Tensors backward(const Backward& pass) const override;
  bool kernel_accepts(Inputs inputs) const override;
  std::optional<Tensors> decompose(Inputs inputs) const override;
  bool can_be_recorded() const override;
  void note_graph(const std::shared_ptr<CollectiveGraph>& graph) const override;

 private:
  Group group_;
  std::vector<Pattern> patterns_;
  const Pattern& pattern_ = patterns_.front();
};

/// How many of `ranks` this process owns.
std::size_t count_owned(const GroupState& group, Ranks ranks);

/// Applies a pattern that all processes have agreed on. `recorded` is whether any of their inputs needs a gradient.
std::vector<Tensor> apply_collective(const Group& group, Pattern pattern, Inputs inputs, bool recorded);

/// Applies patterns of one kind, from all ranks to all, as one collective that is not recorded. Each has a dense tensor
/// for each owned rank among the inputs and the results, one pattern after another. The group must have a transport.
Tensors apply_together(const Group& group, std::vector<Pattern> patterns, Inputs inputs);

/// If not, its collectives run as their decompositions.
bool has_transport(const Group& group);

/// Whether an op on these would go on the tape.
bool is_recorded(Inputs inputs);

}  // namespace ferry::comm
