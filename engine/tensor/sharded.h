// Sharded tensors: those whose device is a group or a mesh. Each has an ordinary layout over a logical storage, whose
// memory is really held by the ranks, one piece (local shard) each. Views, versions and the tape therefore work as for
// any other tensor. A view's pieces are derived from its layout when an op needs them.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "engine/dispatch/op.h"
#include "engine/tensor/distribution.h"

namespace ferry {

/// What a Device that names a mesh points to; a plain group is a mesh of one axis. comm/sharding/ implements it, and
/// none is ever destroyed. A list of pieces holds a plain tensor for each rank that this process owns. All processes
/// make the same calls.
struct __attribute__((visibility("hidden"))) detail::DeviceMesh {
  virtual ~DeviceMesh() = default;

  std::string name;
  Grid grid;
  std::vector<std::string> axis_names;  // none for a plain group
  std::vector<int> ranks;               // this process's, which may be none, and their devices
  std::vector<Device> devices;
  bool on_gpus = false;
  bool rounds_terms = false;    // see GroupOptions
  bool is_logical = false;      // whether its ranks are logical ones, whose ops are all deterministic
  bool shares_devices = false;  // whether two of this process's ranks are on one device

  /// Ranks on one device share one tensor for the values that they have in common. This is the first of this process's
  /// ranks that is on the device of its `i`th one, and in the same place along the `varying` axes.
  std::size_t first_replica(std::size_t i, AxisSet varying) const;

  /// A list of pieces, in which `make(i)` is called only for first replicas.
  template <class Make>
  Tensors make_pieces(AxisSet varying, const Make& make) const {
    Tensors pieces;
    for (std::size_t i = 0; i < ranks.size(); ++i) {
      const std::size_t first = first_replica(i, varying);
      pieces.push_back(first == i ? Tensor(make(i)) : pieces[first]);
    }
    return pieces;
  }

  /// " along data and model", or nothing for a plain group.
  std::string along(AxisSet axes) const;

  /// The dtype of the pieces of a tensor of `dtype`. Partial sums stay wide until the ranks have added them, like an
  /// accumulator on one device: if rounded first, they could cancel to nothing or overflow.
  DType piece_dtype(DType dtype, const Distribution& distribution) const;

  /// Runs a primitive on the pieces of its tensors. An output that has no pieces yet gets the distribution that is
  /// cheapest to make.
  virtual void launch(const OpPointer& op, Inputs inputs, Outputs outputs) const = 0;

  /// A recorded copy of `x` on `device`. One of the two is on this group. `wanted` is for a device that is a group.
  /// Without it the copy is replicated, but keeps its splits between meshes of one shape.
  virtual Tensor transfer(const Tensor& x, const Device& device, const std::optional<Distribution>& wanted) const = 0;

  /// The pieces that `x` has or would have under `wanted`, for reading. Only partial sums may be wider than `x`.
  virtual Tensors pieces_as(const Tensor& x, const Distribution& wanted) const = 0;

  /// All-reduces the partial tensors among `tensors` in place, with one collective for each dtype.
  virtual void reduce(Inputs tensors) const = 0;

  /// A tensor that can be located, and is partial along the axes of `split` unless it has been reduced.
  struct Scatter {
    Tensor terms;
    Layout layout;  // of the result
    Split split;    // it does not repeat, and no other split has its dim
  };

  /// Reduce-scatters them into new tensors, with one collective for each dtype. It is not recorded.
  virtual Tensors reduce_scatter(std::span<const Scatter> scatters) const = 0;

  /// Frees the parameters that have been gathered ahead of their use. All processes must call it.
  virtual void drop_prefetched() const = 0;

  /// All of a mesh's devices are equal, but each remembers the axes by which it was named.
  Device device(AxisSet named = ~AxisSet{0}) const { return {this, on_gpus, named}; }
  static AxisSet named_axes(const Device& device) { return device.axes_; }

  /// Null for a plain device.
  static const DeviceMesh* of(const Device& device) { return device.mesh_; }
};

using detail::DeviceMesh;

inline const DeviceMesh* mesh_of(const Tensor& tensor) { return DeviceMesh::of(impl(tensor).device); }

/// The storage of a sharded tensor. It has no memory of its own.
class __attribute__((visibility("hidden"))) Shards final : public Storage {
 public:
  Shards(const DeviceMesh& mesh, Layout whole, DType dtype);

  static Shards& of(const Tensor& tensor) { return static_cast<Shards&>(*impl(tensor).storage); }

  /// Sets or replaces the pieces. They must have their `piece_layout` and `piece_dtype`, and belong to no other tensor.
  /// Only those of first replicas are kept.
  void hold(const Distribution& given, Tensors held);

  /// The memory of one of its pieces under a layout that counts from the piece's start.
  Tensor view(std::size_t piece, Layout layout) const;

  const DeviceMesh& mesh;
  Layout whole;  // that of the tensor that it was made for
  Distribution distribution;
  Tensors pieces;  // none until the op that makes it has been launched

  /// Across processes: a hash of the ops, shapes and numbers that its values come from, on which all must agree.
  std::uint64_t lineage = 0;

  /// A tensor's storage as it is now.
  class Version {
   public:
    explicit Version(const Tensor& x);

    /// Null if it has been written, or has gone, since.
    std::shared_ptr<Storage> current() const;

   private:
    std::weak_ptr<Storage> storage_;
    std::uint64_t version_;
    std::uint32_t generation_;
  };

  /// It was made by converting a view of another tensor, which was split only to save memory.
  struct Cast {
    Version source;
    Layout view;

    /// The source's storage, if `x` is all of the result and neither has been written.
    std::shared_ptr<Storage> source_of(const Tensor& x) const;
  };

  std::optional<Cast> cast;
  std::shared_ptr<void> gathered;  // for comm/sharding/prefetch.h

  /// The splits of `distribution` as splits of the flat logical storage, the outermost first.
  std::vector<Split> stripes;
};

/// A sharded tensor without pieces, for `DeviceMesh::launch` to write.
Tensor declare(Layout layout, DType dtype, const Device& device);

/// New, unwritten memory on a group.
Tensor allocate(Layout layout, DType dtype, const Device& device, const Distribution& distribution);

/// A sharded tensor of the dense `layout` that takes over `pieces`, or copies of those that are in another order or
/// dtype. It has the dtype of `pieces` unless one is given.
Tensor assemble(Layout layout, const Device& device, const Distribution& distribution, Tensors pieces,
                std::optional<DType> dtype = {});

/// A sharded tensor as the ranks hold it.
struct Located {
  Distribution distribution;
  Tensors pieces;
};

/// Empty for a view that cuts across the ranks' ranges, so that its elements form no piece. It never communicates.
std::optional<Located> locate(const Tensor& x);

/// All of the memory behind `x`, in the layout that it was made for.
Tensor memory_of(const Tensor& x);

// ---- These take plain tensors too, which count as replicated and are their own only piece.

/// Replicated for a view that cannot be located.
Distribution distribution_of(const Tensor& x);

/// Whether the ranks hold shares of `dim`, which may count from the end.
bool is_split_along(const Tensor& x, int64_t dim);

/// Views of the memory that this process holds of `x`. If that cannot be located, they are gathered copies.
Tensors pieces_of(const Tensor& x);

/// This process's devices of a group, or else the device itself.
std::vector<Device> members_of(const Device& device);

/// Whether `x` lies on a mesh of which this process owns no rank.
inline bool is_elsewhere(const Tensor& x) { return mesh_of(x) != nullptr && mesh_of(x)->ranks.empty(); }

/// Whether it lies on a dry run's GPU, where it reads as zeros.
bool is_modelled(const Tensor& x);

/// `x` on the device of `model`, and split or replicated as that is. Differentiable.
Tensor placed_like(const Tensor& x, const Tensor& model);

}  // namespace ferry
