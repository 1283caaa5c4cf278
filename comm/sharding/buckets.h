// One collective for many tensors. Their pieces are packed into a block on each rank, and the block is what travels,
// unless they can go as they lie (unpacked.h).
#pragma once

#include <vector>

#include "comm/sharding/group_mesh.h"

namespace ferry::comm {

/// A tensor of a bucket. `split` is what the collective makes or undoes: it does not repeat, and has its dim to itself.
struct BucketEntry {
  Layout whole;
  Distribution others;
  Split split;
};

int64_t elements_in(const std::vector<BucketEntry>& entries);

/// The elements of a dense tensor, in the order of its memory.
inline Tensor flat_memory(const Tensor& x) { return alias(x, {{x.numel()}, {1}, impl(x).layout.offset}); }

/// An all-gather that has been queued. Compute waits for it only once its results are taken.
class BucketGather {
 public:
  /// The tensors are of one dtype, and each is all of its storage. They are converted to `dtype` as they are packed.
  BucketGather(const GroupMesh& mesh, Inputs tensors, AxisSet axes, DType dtype);

  /// The `i`th tensor, replicated along the axes.
  const Tensor& result(std::size_t i);

 private:
  const GroupMesh& mesh_;
  std::vector<BucketEntry> entries_;
  Tensors blocks_, results_;
};

}  // namespace ferry::comm
