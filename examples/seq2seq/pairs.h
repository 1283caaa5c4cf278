// Reads a UTF-8 file of pairs, one a line: "source<TAB>target" or, if its name has "dict" in it, "word the rest".
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace example {

using Symbols = std::vector<std::int64_t>;

/// The sources or the targets. Their symbols are words if any of them has a space, and characters otherwise.
struct Side {
  explicit Side(const std::vector<std::string>& texts);

  std::string spell(const Symbols& symbols) const;

  bool by_words;
  std::vector<std::string> names{""};  // of the symbols; number 0 is kept for the end of a sequence
  std::vector<Symbols> sequences;
};

struct Pairs {
  Side source, target;
};

/// It skips blank lines, ";;;" comments, a dictionary's second pronunciations such as "read(2)", and a third column.
Pairs read_pairs(const std::string& path);

}  // namespace example
