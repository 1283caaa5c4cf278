// For whom the calling thread launches ops, on a group that promises the same bits on any number of devices.
#pragma once

namespace ferry {

struct LogicalRank {
  /// For work that several logical ranks need, which each device does once: packing and moving pieces, which differs
  /// with where the ranks lie, and ops on replicas, which do not.
  static constexpr int kShared = -1, kReplicas = -2;

  const void* group = nullptr;  // null outside the ops of such a group
  int rank = kShared;

  bool is_one() const { return rank >= 0; }
  bool operator==(const LogicalRank&) const = default;
};

/// A trace notes it with each instruction, so that `compile` can keep the ranks of one device apart.
inline thread_local constinit LogicalRank running_rank;

/// Whether other ranks of a group, logical or not, may launch the same op on the same values. A trace notes that too.
inline thread_local constinit bool running_replica = false;

}  // namespace ferry
