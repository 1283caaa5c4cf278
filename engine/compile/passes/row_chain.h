// Finds the instructions around a huge temporary that can run on some of its rows at a time.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "engine/compile/ir/program.h"

namespace ferry::compiler {

/// Primitives that are all independent along one dim of their operands, the *rows*, except that some sum over it. Such
/// a sum is read only outside the chain. Whatever else the chain writes has its rows outermost, across a whole block,
/// so an equal share of each instruction's rows is an equal share of each block.
struct RowChain {
  static constexpr int kNoRows = -1;

  struct Link {
    int64_t label = 0, rows = 0;                    // in the op's sharding rule, and the size there
    SmallVector<int, 6> inputs = {}, outputs = {};  // each operand's dim of rows
  };

  std::map<int, Link> links;  // by position

  /// For each position from the first link's to the last one's, whether it waits for a link. No link waits for such an
  /// instruction, unless it is one itself.
  std::vector<bool> follows = {};

  int first() const { return links.begin()->first; }
  int last() const { return links.rbegin()->first; }
};

/// The chain of all that uses the result of instruction `source`, or a temporary about as large that such instructions
/// use, and of all that must come between two of them. Nothing if that is not a chain, or is long.
std::optional<RowChain> row_chain_from(const Program& program, const Uses& uses, int source);

}  // namespace ferry::compiler
