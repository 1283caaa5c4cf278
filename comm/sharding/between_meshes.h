// Tensors that go from one mesh to another, whose ranks may be in other processes.
//
// A process may own no rank of a mesh. A tensor there still has its shape and dtype, but no pieces, and ops on it do
// nothing. So every process can run the same code, also where only some hold the values.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "comm/sharding/group_mesh.h"

namespace ferry::comm {

struct Parcel {
  std::vector<Tensor> tensors = {};  // some may be undefined
  std::vector<int64_t> facts = {};
};

/// Gives the ranks of `to` the parcel that those of `from` have, without its history. The processes of both call it,
/// and those that only receive pass an empty one. Between meshes of one shape a tensor keeps its splits, and each rank
/// sends its piece to the rank in its place. Otherwise it arrives replicated.
Parcel hand_over(std::string_view call, const Parcel& parcel, const GroupMesh& from, const GroupMesh& to);

/// The same for one tensor, as a recorded op.
Tensor hand_over(const Tensor& x, const GroupMesh& to);

/// If the tensors lie on meshes that do not all have the same processes, a group with a rank in each of those.
/// Several meshes of logical ranks always have one, so that what is done with it does not depend on where they lie.
std::optional<Group> group_spanning(const std::vector<Tensor>& tensors);

/// The mesh of the other axes, over the ranks that have `index` along `axes`.
const GroupMesh& slice_of(const GroupMesh& mesh, AxisSet axes, int index);

/// A copy of `x` on that slice of its mesh, without its history. It does not communicate, so `x` must be one that can
/// be located, and neither partial nor split along `axes`.
Tensor copy_to_slice(const Tensor& x, AxisSet axes, int index);

}  // namespace ferry::comm
