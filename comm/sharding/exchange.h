// A collective of sharded tensors, which runs in every line along some axes of a mesh.
#pragma once

#include "comm/collectives/collective.h"
#include "comm/groups/agreement.h"
#include "comm/sharding/group_mesh.h"

namespace ferry::comm {

/// What is the same in all of the lines of one collective.
struct Exchange {
  const GroupMesh& mesh;
  AxisSet axes;
  DType sent, received;

  Pattern pattern(Shape shape, std::optional<Division> cut = {}, std::optional<Division> join = {}) const {
    const Ranks all{0, mesh.grid.count(axes)};
    Pattern made{all, all, sent, std::move(shape), std::move(cut), std::move(join)};
    made.exact = is_deterministic();
    made.shares_results = true;
    if (received != sent) made.rounded = received;
    return made;
  }

  /// Has the whole mesh agree on the collective of a tensor of `shape`, and counts it.
  void announce(std::string_view name, const Shape& shape) const {
    if (mesh.state().job != nullptr) {
      const CallRecord own{.call = concat(name, " of ", received, shape, mesh.along(axes), " for ", OnPieces::cause(),
                                          is_deterministic() ? ", deterministic" : "")};
      if (!defer_agreement(mesh.state(), own.call)) agree(OnPieces::cause(), mesh.state(), own);
    }
    count_collective(name, kernels::numel(shape) * itemsize(sent));
  }

  /// Announces it, and calls `run(line)` for each line in which this process has a rank. That gives their results.
  template <class Run>
  Tensors in_each_line(std::string_view name, const Shape& shape, const Run& run) const {
    announce(name, shape);
    Tensors results(mesh.ranks.size());
    for (const GroupState::Line& line : mesh.lines(axes)) {
      Tensors own = run(line);
      for (std::size_t i = 0; i < line.owned.size(); ++i) results[line.owned[i]] = std::move(own[i]);
    }
    return results;
  }

  /// Likewise, with `run(group, rank, pieces)`: the line, the first rank that this process has there, and their pieces.
  template <class Run>
  Tensors in_each_line(std::string_view name, const Shape& shape, const Tensors& pieces, const Run& run) const {
    return in_each_line(name, shape, [&](const GroupState::Line& line) {
      Tensors own;
      for (const std::size_t i : line.owned) own.push_back(pieces[i]);
      return run(line.group, mesh.ranks[line.owned[0]], std::move(own));
    });
  }
};

}  // namespace ferry::comm
