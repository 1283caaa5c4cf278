// Moves tensors onto a mesh, between placements, and off it. A plain tensor stands for the same value in every process,
// so a loss on it counts once.
#include <ferry/mesh.h>
#include <ferry/ops.h>

#include <algorithm>
#include <ostream>

#include "comm/collectives/collective.h"
#include "comm/groups/agreement.h"
#include "comm/sharding/between_meshes.h"
#include "engine/autograd/tape.h"
#include "engine/dispatch/logical_rank.h"
#include "engine/tensor/deferred.h"

namespace ferry::comm {
namespace {

/// The same values elsewhere: onto a group, within it, or off it.
struct Move final : ReshardOp {
  Move(const Device& target, Distribution wanted) : target(target), wanted(std::move(wanted)) {}
  Device target;
  Distribution wanted;

  std::string_view kind() const override { return "distribute"; }
  std::string_view name() const override { return "to"; }
  Attributes attributes() const override { return wanted.attributes(); }
  Specs infer(Inputs in) const override { return {{impl(in[0]).layout.packed(), in[0].dtype(), target}}; }
  Tensors backward(const Backward& pass) const override { return {pass.grad().to(pass.input_port().device)}; }

  void reshard(Inputs in, Outputs out) const override {
    if (!target.is_group()) return leave(in[0], out[0]);
    const GroupMesh& mesh = GroupMesh::of(out[0]);
    if (in[0].device() == target) return fill(out[0], wanted, redistributed(mesh, in[0]));
    const auto part = [&](std::size_t i) { return part_of(in[0], wanted, mesh.grid, mesh.ranks[i]); };
    fill(out[0], wanted, mesh.make_pieces(wanted.varying_axes(), part));
  }

  /// Taking a share of a replicated tensor is a logical rank's own work, which can then fuse with the rest of that.
  Tensors redistributed(const GroupMesh& mesh, const Tensor& x) const {
    Tensors pieces = mesh.pieces_as(x, wanted);
    if (!mesh.is_logical || !distribution_of(x).is_replicated() || wanted.split_axes() != mesh.grid.axes())
      return pieces;
    for (std::size_t i = 0; i < pieces.size(); ++i) {
      const Scoped whose(running_rank.rank, mesh.ranks[i]);
      pieces[i] = pieces[i].clone();
    }
    return pieces;
  }

  static void leave(const Tensor& x, const Tensor& output) {
    const GroupMesh& mesh = GroupMesh::of(x);
    mesh.check_has_ranks("to");
    const Distribution held = distribution_of(x);
    const bool in_boxes = std::ranges::all_of(held.splits, [](const Split& split) { return split.repeats == 1; });
    if (held.is_split() && in_boxes && mesh.state().job == nullptr) {
      count_collective("gather", bytes_of(x));
      const Tensors pieces = mesh.pieces_as(x, held.reduced());
      for (const int rank : mesh.ranks) {
        if (mesh.grid.index(rank, ~held.split_axes()) != 0) continue;
        const Tensor place = part_of(output, held.reduced(), mesh.grid, rank);
        place.copy_(pieces[rank]);
      }
      return;
    }
    const auto there = std::find(mesh.devices.begin(), mesh.devices.end(), output.device());
    output.copy_(mesh.pieces_as(x, {})[there == mesh.devices.end() ? 0 : there - mesh.devices.begin()]);
  }
};

/// Checks that every process passes the same plain tensor to `call`. A tensor made in a trace has no values to compare.
void check_same_everywhere(const GroupMesh& mesh, std::string_view call, std::string spelled_call, const Tensor& x) {
  if (mesh.state().job == nullptr || mesh.ranks.empty()) return check_defined(call, x);
  if (x.defined() && x.device() == mesh.device()) return;
  CallRecord own{.call = std::move(spelled_call)};
  if (x.defined()) {
    const Layout layout = impl(x).layout.packed();
    own.given = concat(x.dtype(), x.shape(), layout.is_row_major() ? "" : concat(" with strides ", layout.strides),
                       is_recorded({&x, 1}) ? " that requires a gradient" : "");
    if (impl(x).storage->data() != nullptr)
      wait_before(call, mesh.state(), [&] { own.facts = {static_cast<int64_t>(checksum(x))}; });
    if (is_deferred(x)) own.facts = {0, static_cast<int64_t>(fingerprint_of(x))};
  } else {
    own.problem = "the tensor is undefined; pass the same one in every process";
  }
  const std::vector<CallRecord> all = agree(call, mesh.state(), own);
  for (const CallRecord& record : all) {
    if (record.given == all[0].given) continue;
    fail(call, "the processes passed different tensors (", each_call(mesh.state(), all),
         "); pass the whole tensor in each, or join their own pieces with comm::from_local");
  }
  if (std::any_of(all.begin(), all.end(),
                  [&](const CallRecord& record) { return record.facts.size() != own.facts.size(); }))
    return;
  for (std::size_t i = 1; i < all.size(); ++i) {
    if (all[i].facts == all[0].facts) continue;
    fail(call, "a plain tensor (", own.given, ") joins a group, but has other values in process ",
         mesh.state().processes[i], " than in process ", mesh.state().processes[0],
         "; make it from the same seed or data in each, or join their own pieces with comm::from_local");
  }
}

Tensor move(const Tensor& x, const Device& device, const std::optional<Distribution>& wanted) {
  const bool between_groups = x.device().is_group() && device.is_group() && x.device() != device;
  if (!between_groups) return apply(Move(device, wanted.value_or(Distribution())), {x});
  // Where the values are elsewhere their splits are not known, so every process takes the second step.
  const Tensor arrived = hand_over(x, static_cast<const GroupMesh&>(*DeviceMesh::of(device)));
  return wanted ? apply(Move(device, *wanted), {arrived}) : arrived;
}

/// `held` with another placement along some axes. A dim that other axes split already is divided anew among them all.
Distribution with_placement(const char* call, const Distribution& held, const Grid& grid, AxisSet axes,
                            const Placement& placement, const Tensor& x) {
  const Shape& shape = x.shape();
  Distribution wanted{.partial = held.partial & ~axes};
  Split made;
  if (placement.kind == Placement::Kind::split) made = {axes, split_dim(call, shape, placement.dim)};
  if (placement.kind == Placement::Kind::partial && can_be_partial(x)) wanted.partial |= axes & grid.axes();
  AxisSet displaced = 0;
  for (const Split& split : held.splits) {
    const AxisSet others = split.axes & ~axes;
    Split kept = others == split.axes ? split : Split::even(grid, others, shape, split.dim);
    kept.yields = split.yields;
    if ((made.axes & grid.axes()) != 0 && split.dim == made.dim) {
      (split.yields ? displaced : made.axes) |= others;
    } else if (wanted.admits(kept)) {
      wanted = wanted.with(std::move(kept));
    }
  }
  if (made.axes != 0) wanted = wanted.with(Split::even(grid, made.axes, shape, made.dim));
  return with_yielding_split(wanted, grid, displaced, shape);
}

/// `x` itself if it lies so already.
Tensor place(const GroupMesh& mesh, const Tensor& x, const Distribution& wanted) {
  const bool there = x.device() == mesh.device() && locate(x) && distribution_of(x) == wanted;
  return there ? x : move(x, mesh.device(), wanted);
}

Tensor place(const char* call, const Tensor& x, const Group& group, const Placement& placement) {
  const GroupMesh& mesh = GroupMesh::of(group);
  const AxisSet axes = axes_of(group);
  check_same_everywhere(mesh, call, concat(call, '(', placement, mesh.along(axes), ')'), x);
  const Distribution held = x.device() == mesh.device() ? distribution_of(x) : Distribution();
  return place(mesh, x, with_placement(call, held, mesh.grid, axes, placement, x));
}

}  // namespace

void fill(const Tensor& output, const Distribution& distribution, Tensors pieces) {
  const DeviceMesh& mesh = *mesh_of(output);
  if (mesh.ranks.empty()) return Shards::of(output).hold(distribution.reduced(), {});
  const DType held = mesh.piece_dtype(output.dtype(), distribution);  // a conversion copies them already
  for (std::size_t i = 0; i < pieces.size(); ++i) {
    if (mesh.first_replica(i, distribution.varying_axes()) != i) pieces[i] = {};  // so that the first may own it
  }
  pieces = mesh.make_pieces(distribution.varying_axes(), [&](std::size_t i) {
    return pieces[i].device() != mesh.devices[i]                  ? pieces[i].to(mesh.devices[i])
           : owns_storage(pieces[i]) || pieces[i].dtype() != held ? pieces[i]
                                                                  : pieces[i].clone();
  });
  const Tensor made = assemble(impl(output).layout, output.device(), distribution, std::move(pieces), output.dtype());
  Shards::of(output).hold(distribution, Shards::of(made).pieces);
}

std::size_t split_dim(std::string_view call, const Shape& shape, int64_t dim) {
  if (shape.empty()) fail(call, "the tensor is 0-d and has no dim ", dim, " to split; replicate it");
  return wrap_dim(call, dim, std::ssize(shape));
}

std::string spelled(std::string_view call, const Mesh& mesh, const std::vector<Placement>& placements) {
  if (placements.size() != mesh.axes().size()) {
    fail(call, placements.size(), " placements were given for a mesh of ", spelled(mesh.axes()),
         "; give one for each axis");
  }
  std::string text;
  for (const Placement& placement : placements) text += concat(text.empty() ? "" : ", ", placement);
  return concat(call, '(', text, ')');
}

Distribution with_yielding_split(const Distribution& held, const Grid& grid, AxisSet axes, const Shape& shape) {
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    if (held.splits_dim(dim)) continue;
    Split split = Split::even(grid, axes, shape, dim);
    split.yields = true;
    return held.with(std::move(split));
  }
  return held;
}

Tensor GroupMesh::transfer(const Tensor& x, const Device& device, const std::optional<Distribution>& wanted) const {
  if (!x.device().is_group()) check_same_everywhere(*this, "to", "to(group)", x);
  return move(x, device, wanted);
}

Tensor distribute(const Tensor& x, const Group& group, const Placement& placement) {
  return place("distribute", x, group, placement);
}

Tensor shard(const Tensor& x, const Group& group, int64_t dim) {
  return place("shard", x, group, Placement::split(dim));
}

Tensor replicate(const Tensor& x, const Group& group) { return place("replicate", x, group, Placement::replicated()); }

Tensor distribute(const Tensor& x, const Mesh& mesh, const std::vector<Placement>& placements) {
  const GroupMesh& on = GroupMesh::of(mesh);
  check_same_everywhere(on, "distribute", spelled("distribute", mesh, placements), x);
  Distribution wanted;
  for (std::size_t axis = 0; axis < placements.size(); ++axis) {
    wanted = with_placement("distribute", wanted, on.grid, AxisSet{1} << axis, placements[axis], x);
  }
  return place(on, x, wanted);
}

std::optional<Group> group_of(const Tensor& x) {
  check_defined("group_of", x);
  if (mesh_of(x) == nullptr) return std::nullopt;
  return GroupMesh::of(x).group_along(~AxisSet{0});
}

std::vector<Placement> placements_of(const Tensor& x) {
  check_defined("placements_of", x);
  const Distribution held = distribution_of(x);
  std::vector<Placement> placements(mesh_of(x) == nullptr ? 0 : GroupMesh::of(x).axes.size());
  for (std::size_t axis = 0; axis < placements.size(); ++axis) {
    const AxisSet bit = AxisSet{1} << axis;
    if (const Split* split = held.split_on(bit)) placements[axis] = Placement::split(static_cast<int64_t>(split->dim));
    if ((held.partial & bit) != 0) placements[axis] = Placement::partial();
  }
  return placements;
}

Placement placement_of(const Tensor& x) {
  check_defined("placement_of", x);
  std::optional<Placement> common;
  const std::vector<Placement> placements = placements_of(x);
  for (std::size_t axis = 0; axis < placements.size(); ++axis) {
    if (mesh_of(x)->grid.sizes[axis] == 1) continue;
    if (common.value_or(placements[axis]) != placements[axis]) {
      fail("placement_of", "the tensor is ", *common, " on one axis of its mesh and ", placements[axis],
           " on another; use placements_of");
    }
    common = placements[axis];
  }
  return common.value_or(Placement::replicated());
}

std::ostream& operator<<(std::ostream& out, const Placement& placement) {
  if (placement.kind == Placement::Kind::split) return out << "split on dim " << placement.dim;
  return out << (placement.kind == Placement::Kind::partial ? "partial" : "replicated");
}

}  // namespace ferry::comm
