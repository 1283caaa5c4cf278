// Brings attention's inputs into the form that a kernel takes, or else hands them to the decomposition.
#include "engine/ops/attention.h"

#include <algorithm>

#include "engine/dispatch/decomposed.h"
#include "engine/formula/formula.h"
#include "engine/ops/attention_decomposition.h"
#include "engine/ops/flash_attention.h"
#include "engine/ops/internal.h"

namespace ferry {
namespace {

template <class Change>
AttentionInputs with_each_input(AttentionInputs in, const Change& change) {
  for (Tensor* x : {&in.q, &in.k, &in.v, &in.bias, &in.mask, &in.key_lengths, &in.document_offsets}) {
    if (x->defined()) *x = change(*x);
  }
  return in;
}

/// The dims before the heads become one batch dim.
Tensor with_four_dims(Tensor x, const Shape& of_queries) {
  while (x.dim() < std::max<int64_t>(4, std::ssize(of_queries))) x = unsqueeze(x, 0);
  if (x.dim() == 4) return x;
  Shape shape = x.shape();
  const int64_t outer = x.dim() - 3;
  if (std::count(shape.begin(), shape.begin() + outer, 1) < outer)
    std::copy_n(of_queries.begin(), outer, shape.begin());
  return flatten(expand(x, shape), 0, outer - 1);
}

/// Grouped heads get a dim of their own, along which k and v are broadcast. The key heads then correspond one to one
/// among the tensors, as sharding needs.
AttentionInputs with_group_dim(const AttentionInputs& in) {
  const int64_t heads = in.q.size(1), key_heads = in.k.size(1);
  if (heads == key_heads) return in;
  return with_each_input(in, [&](const Tensor& x) {
    return x.size(1) == heads ? unflatten(x, 1, {key_heads, heads / key_heads}) : unsqueeze(x, 2);
  });
}

/// Drops what cannot change the result, since more kernels accept what is left.
AttentionRule simplified(AttentionRule rule, const AttentionInputs& in) {
  const int64_t queries = in.q.size(-2), keys = in.k.size(-2);
  if (rule.window >= std::max(queries, keys)) rule.window = 0;
  if (rule.align_to_last_key && queries == 1) rule.causal = false;
  const bool uses_positions = rule.causal || rule.window > 0 || in.document_offsets.defined();
  if (!uses_positions || (queries == keys && !in.key_lengths.defined())) rule.align_to_last_key = false;
  return rule;
}

/// Why `on_gpu_kernels` cannot take the inputs, or null.
const char* gpu_obstacle(const AttentionInputs& in, const AttentionRule& rule) {
  if (in.q.dtype() == wide(in.q.dtype())) return "the GPU's kernels take only bf16 and f16";
  if (rule.dropout > 0) return "the GPU's kernels have no dropout";
  if (in.bias.defined() && in.bias.requires_grad() && is_grad_enabled()) {
    return "the GPU's kernels give a bias no gradient";
  }
  if (in.q.numel() == 0 || in.v.numel() == 0) return "a tensor is empty";
  // Decoding may have a new length each time, and building a kernel would cost far more than it saves.
  if (in.q.size(-2) == 1 || in.k.size(-2) == 1) return "the GPU's kernels need at least two queries and two keys";
  if (in.q.size(-1) % kAttentionAlignment != 0 || in.v.size(-1) % kAttentionAlignment != 0) {
    return "the GPU's kernels need widths that divide by 8";
  }
  if (needs_score_mask(in, rule) && in.k.size(-2) % kAttentionAlignment != 0) {
    return "with more than a causal mask, the GPU's kernels need a number of keys that divides by 8";
  }
  return nullptr;
}

Tensor with_heads_repeated(const Tensor& x, int64_t heads) {
  if (x.size(1) == heads) return x;
  return flatten(expand(unsqueeze(x, 2), {x.size(0), x.size(1), heads / x.size(1), x.size(2), x.size(3)}), 1, 2);
}

/// The GPU's kernels know only plain heads, causality and a bias. So grouped heads are repeated, and all else that
/// hides keys goes into the bias.
Tensor on_gpu_kernels(const AttentionInputs& in, const AttentionRule& rule) {
  const DType dtype = in.q.dtype();
  const auto per_head = [&](const Tensor& x) {
    return with_aligned_rows(with_heads_repeated(filled_part(x, in.key_lengths, dtype), in.q.size(1)));
  };
  AttentionInputs plain{with_aligned_rows(in.q), per_head(in.k), per_head(in.v)};
  if (!needs_score_mask(in, rule)) return flash_attention(plain, rule);

  // The kernels need a finite bias in a half type. Softmax is shift invariant, so each row is shifted to a maximum of
  // zero. A fully masked row gets a zero bias instead, and its result is zeroed afterwards.
  static const Formula shifted(kAttentionCall, Result::floating, [](Expr bias, Expr row_max, Expr floor) {
    return where(row_max == -kInfinity, 0, maximum(bias - row_max, floor));
  });
  Shape shape{1, 1, in.q.size(2), in.k.size(2)};
  for (const Tensor& x : {in.bias, in.mask, in.key_lengths, in.document_offsets}) {
    if (x.defined()) shape = broadcast_shapes(kAttentionCall, shape, {x.size(0), x.size(1), 1, 1});
  }
  const Tensor full = masked_scores(0, shape, in, rule), row_max = max(full, -1, true);
  const double floor = dtype == f16 ? -65504 : -1e30;
  plain.bias = shifted.with(full, row_max, floor).as(dtype).laid_out(Layout::row_major(shape)).run();
  const Tensor out = flash_attention(plain, {rule.scale});
  static const Formula zeroed(kAttentionCall, Result::floating,
                              [](Expr out, Expr row_max) { return where(row_max == -kInfinity, 0, out); });
  return zeroed.with(out, row_max).as(dtype).laid_out(heads_inside(out.shape())).run();
}

Tensor attention_of_four_dims(const AttentionInputs& in, const AttentionRule& rule) {
  const DType dtype = in.q.dtype();
  if (!in.q.device().is_cuda()) {
    // Backward reads the kernel's result, so the caller gets another, which it is free to write.
    const Tensor out = flash_attention(with_group_dim(in), rule);
    return out.dtype() == dtype && out.requires_grad() ? out.clone() : out.to(dtype);
  }
  if (in.q.size(-2) == 1 && in.q.size(-1) % kAttentionAlignment == 0 && in.v.size(-1) % kAttentionAlignment == 0) {
    // One query goes to the kernels as it is.
    AttentionInputs aligned = in;
    for (Tensor* x : {&aligned.q, &aligned.k, &aligned.v}) *x = with_aligned_rows(*x);
    return flash_attention(with_group_dim(aligned), rule);
  }
  const char* obstacle = gpu_obstacle(in, rule);
  if (obstacle == nullptr) return on_gpu_kernels(in, rule);
  note_decomposition(kAttentionCall, obstacle);
  return decomposed_attention(with_group_dim(in), rule).to(dtype);
}

}  // namespace

Tensor attention(const AttentionInputs& inputs, AttentionRule rule) {
  const Autocast exact(std::nullopt);
  Shape shape = inputs.q.shape();
  shape.back() = inputs.k.size(-2);
  checked_numel(kAttentionCall, shape);  // each score has an index
  shape.back() = inputs.v.size(-1);
  checked_numel(kAttentionCall, shape);

  const AttentionInputs in =
      with_each_input(inputs, [&](const Tensor& x) { return with_four_dims(x, inputs.q.shape()); });
  rule = simplified(rule, in);
  const auto run = [&](const Draw& draw) {
    rule.draw = draw;
    return reshape(attention_of_four_dims(in, rule), shape);
  };
  return rule.dropout > 0 ? with_next_draw(default_generator(), run) : run({});
}

}  // namespace ferry
