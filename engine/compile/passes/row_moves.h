// Gives a temporary matrix another place and wider gaps between its rows, by rewriting all that use it.
#pragma once

#include <map>

#include "engine/compile/ir/program.h"

namespace ferry::compiler {

/// Rows that lay `from` elements apart go to `block`, `to` apart, with the first at element `start`.
struct RowMove {
  int block;
  int64_t from, to, start = 0;
};

/// Moves that take effect together, or not at all.
class RowMoves {
 public:
  /// The instructions at `replaced` need not follow, since the caller replaces them.
  RowMoves(Program& program, const Uses& uses, std::vector<int> replaced = {})
      : program_(program), uses_(uses), replaced_(std::move(replaced)) {}

  /// Notes a move of all of `matrix`'s block, if that is a temporary and each kernel that uses it can follow.
  bool add(const View& matrix, const RowMove& move);

  void apply() &&;

 private:
  Program& program_;
  const Uses& uses_;
  std::vector<int> replaced_;
  std::map<int, Instruction> rewritten_;  // by position
};

}  // namespace ferry::compiler
