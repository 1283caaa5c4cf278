// Checks the arguments of the grouped matmul.
#include "engine/ops/grouped_matmul.h"

#include <ferry/layers.h>

#include "engine/dispatch/op.h"
#include "engine/ops/in_range.h"
#include "nn/modules/segments.h"

namespace ferry {
namespace {

constexpr const char* kGroupedMatmul = "grouped_mm";

/// As the matmul would cast it, but before it is copied.
Tensor cast_for_matmul(const Tensor& x) { return x.dtype() == f64 ? x : x.to(autocast_dtype().value_or(x.dtype())); }

}  // namespace

Tensor grouped_mm(const Tensor& a, const Tensor& b, const Tensor& offs) {
  check_same_device(kGroupedMatmul, {a, b, offs});
  for (const Tensor& x : {a, b}) check_floating(kGroupedMatmul, x);
  if (a.dim() != 2 || b.dim() != 3 || a.size(1) != b.size(1) || b.size(0) == 0 || offs.shape() != Shape{b.size(0)}) {
    fail(kGroupedMatmul, "the shapes are ", a.shape(), ", ", b.shape(), " and ", offs.shape(),
         "; they must be [rows, in], [groups, in, out] and [groups], with at least one group");
  }
  const Tensor x = cast_for_matmul(a), matrices = cast_for_matmul(b);
  if (x.dtype() != matrices.dtype()) {
    fail(kGroupedMatmul, "one side is ", a.dtype(), " and the other ", b.dtype(), "; convert one with .to(",
         promote_types(a.dtype(), b.dtype()), ')');
  }
  const int64_t rows = a.size(0);
  const Tensor ends = in_range("grouped_mm: an offset is {}; each must be from 0 to the number of rows",
                               checked_index(kGroupedMatmul, offs), rows + 1);
  in_range("grouped_mm: the offsets give a group {} rows; give the cumsum of the groups' sizes", segment_lengths(ends),
           rows + 1);
  return grouped_matmul(x, matrices, ends);
}

}  // namespace ferry
