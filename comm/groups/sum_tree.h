// The one order in which logical ranks are added. The tree halves the interval [0, L) again and again, and so does the
// laying of L ranks on a power of two of devices, each of which then holds exactly one subtree.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "comm/groups/group_state.h"

namespace ferry::comm {

/// The tree over some ranks, and its largest subtrees that lie on one device. `homes` names each rank's device.
struct SumTree {
  struct Subtree {
    int first, count, depth;
  };

  template <class Homes>
  explicit SumTree(const Homes& homes) : depths(homes.size()) {
    descend(std::span(homes), 0, 1, 0, false);
  }

  /// Makes each subtree's first leaf stand for all of it.
  void collapse() {
    for (Subtree& subtree : subtrees) {
      subtree.count = 1;
      depths[subtree.first] = subtree.depth;
    }
  }

  std::vector<int> depths;  // of the leaves
  std::vector<Subtree> subtrees;

 private:
  /// Visits one of `parts` equal parts of the interval, which has at least one leaf.
  template <class Home>
  void descend(std::span<const Home> homes, std::int64_t part, std::int64_t parts, int depth, bool is_held) {
    const auto first = static_cast<int>(start_of_run(part, parts, std::ssize(homes)));
    const auto count = static_cast<int>(start_of_run(part + 1, parts, std::ssize(homes))) - first;
    if (!is_held && std::ranges::count(homes.subspan(first, count), homes[first]) == count) {
      subtrees.push_back({first, count, depth});
      is_held = true;
    }
    depths[first] = depth;
    if (count == 1) return;
    for (const int half : {0, 1}) descend(homes, 2 * part + half, 2 * parts, depth + 1, is_held);
  }
};

}  // namespace ferry::comm
