// Sharded tensors. A tensor whose device is a group is one value that lies on all of the group's ranks, and every op
// gives what it would give on one device. Every process of the group runs the same ops. docs/parallelism.md has more.
#pragma once

#include <ferry/group.h>
#include <ferry/tensor.h>

#include <cstddef>
#include <cstdint>
#include <iosfwd>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace FERRY_PUBLIC ferry {
namespace comm {

/// How a tensor lies on the ranks. In a group of one rank, every tensor is replicated.
struct Placement {
  enum class Kind { replicated, split, partial };

  /// Each rank holds all of it.
  static Placement replicated() { return {}; }

  /// Each rank holds a share of `dim`. Shares may differ in size, and be empty.
  static Placement split(std::int64_t dim) { return {Kind::split, dim}; }

  /// It is the sum of what the ranks hold. The first op that needs the sum makes the tensor itself replicated.
  static Placement partial() { return {Kind::partial}; }

  bool operator==(const Placement&) const = default;

  Kind kind = Kind::replicated;
  std::int64_t dim = 0;
};

std::ostream& operator<<(std::ostream& out, const Placement& placement);

/// Empty for a plain tensor.
std::optional<Group> group_of(const Tensor& x);

/// Replicated for a plain tensor.
Placement placement_of(const Tensor& x);

// ---- These are differentiable. A plain `x` must be the same in every process. `x.to(device)` makes it plain again.

/// `x` itself if it lies so already. A new split is even, and the first ranks take the remainder.
Tensor distribute(const Tensor& x, const Group& group, const Placement& placement);
Tensor shard(const Tensor& x, const Group& group, std::int64_t dim = 0);
Tensor replicate(const Tensor& x, const Group& group);

/// A tensor from a piece for each rank that this process owns: the pieces joined, their sum, or for `replicated` the
/// piece of rank 0.
Tensor from_local(const std::vector<Tensor>& pieces, const Group& group, const Placement& placement);

/// Copies of what this process's ranks hold. Losses that the ranks compute from them add up.
std::vector<Tensor> to_local(const Tensor& x);

/// Counts what sharded tensors make the calling thread communicate, from its construction to the end of its scope.
class Traffic {
 public:
  Traffic();
  Traffic(const Traffic&) = delete;
  Traffic& operator=(const Traffic&) = delete;
  ~Traffic();

  struct Count {
    std::size_t calls = 0;
    std::size_t bytes = 0;  // of the whole tensors
  };

  /// By name, such as "all_reduce", and then by the op that needed it.
  std::map<std::string, std::map<std::string, Count>> collectives;

  /// By op: the calls for which a split input was gathered so that every rank could do all of the work.
  std::map<std::string, Count> fallbacks;

  /// Of one collective, over all ops.
  Count total(const std::string& collective) const;
};

std::ostream& operator<<(std::ostream& out, const Traffic& traffic);

}  // namespace comm
}  // namespace ferry
