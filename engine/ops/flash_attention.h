// Attention as a fused primitive that never stores the scores.
#pragma once

#include "engine/ops/attention.h"

namespace ferry {

/// The tensors are all [batch, heads, rows, columns], or with grouped heads all [batch, key heads, group, rows,
/// columns]. On a GPU q, k and v have aligned rows. On a CPU the result is wide.
Tensor flash_attention(const AttentionInputs& inputs, const AttentionRule& rule);

/// The GPU's kernels load 16 bytes at a time: this many elements of a half type.
inline constexpr int64_t kAttentionAlignment = 8;

/// [batch, heads, rows, columns] stored as [batch, rows, heads, columns], so that joining the heads is a view. The
/// heads may be two dims.
inline Layout heads_inside(const Shape& shape) {
  return shape.size() == 4 ? Layout::in_order(shape, {3, 1, 2, 0}) : Layout::in_order(shape, {4, 2, 1, 3, 0});
}

/// `x` itself if the kernels can read its layout, as with the slices of a packed QKV projection; else an aligned copy.
Tensor with_aligned_rows(const Tensor& x);

}  // namespace ferry
