// The sum of a block from each rank. Logical ranks that make up a subtree of that sum on one device are added as their
// block is packed, so they share one block, and a line that lies on one device needs no collective at all.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "comm/sharding/exchange.h"

namespace ferry::comm {

/// The ranks whose terms go into one block.
struct Summands {
  std::vector<std::size_t> ranks;  // places among this process's ranks of the mesh
  std::vector<int> depths;         // in their subtree (comm/groups/sum_tree.h)

  /// Writes the sum of each run of `ranks.size()` terms to the next target.
  void add_up(Inputs terms, Outputs targets) const;

  auto operator<=>(const Summands&) const = default;
};

struct BlockSum {
  AxisSet varying;  // the axes along which the blocks differ
  int64_t total;    // elements of the whole tensors, for the agreement and the counters
  std::function<Tensor(const Summands&, DType)> pack;
  bool
      copies;  // whether the block of a single rank is a copy; if not, the transport can add the terms as it sends them

  /// For a reduce-scatter, how the line of one of this process's ranks divides its block.
  std::function<Division(std::size_t)> cut = {};
};

/// Each rank's result.
Tensors sum_blocks(const Exchange& all, const BlockSum& sum);

}  // namespace ferry::comm
