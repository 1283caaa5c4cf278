#include "engine/ops/flash_attention.h"

#include <algorithm>
#include <utility>

#include "engine/autograd/remade_output.h"
#include "engine/autograd/tape.h"
#include "engine/dispatch/axes.h"
#include "engine/dispatch/decomposed.h"
#include "engine/formula/formula.h"
#include "engine/ops/attention_decomposition.h"
#include "engine/tensor/sharded.h"
#include "kernels/ops/attention.h"

namespace ferry {
namespace {

using Problem = kernels::Attention;
using ProblemSlots = SmallVector<Problem::Slot, 8>;

constexpr int64_t kKeysInWord = 64;  // of `Problem::kept`

void describe_operand(Problem& problem, Problem::Slot slot, const Layout& layout, DType dtype) {
  const bool grouped = layout.shape.size() == 5;
  problem.dtypes[slot] = dtype;
  problem.group_strides[slot] = grouped && layout.shape[2] > 1 ? layout.strides[2] : 0;
  // The stride of a dim of size 1 is never used, but cuDNN still checks it.
  int64_t span = 1;
  for (std::size_t d = 4; d-- > 0;) {
    const std::size_t own = grouped && d >= 2 ? d + 1 : d;
    problem.operands[slot].shape[d] = layout.shape[own];
    problem.operands[slot].strides[d] = layout.shape[own] == 1 ? span : layout.strides[own];
    if (layout.shape[own] > 1) span = std::max(span, layout.shape[own] * layout.strides[own]);
  }
}

/// The base of the forward and the backward op. Their inputs begin with q, k, v and any bias.
struct Flash : Op {
  Flash(const AttentionRule& rule, const Problem::Origin& origin, ProblemSlots reads, ProblemSlots writes)
      : rule(rule), origin(origin), reads(std::move(reads)), writes(std::move(writes)) {}
  AttentionRule rule;
  Problem::Origin origin;
  ProblemSlots reads, writes;  // the kernel's slot for each input, and for each of `results_of`

  Attributes attributes() const override {
    Attributes all{{"scale", rule.scale}, {"is_causal", rule.causal}, {"dropout_p", rule.dropout}};
    if (rule.align_to_last_key) all.insert(all.end(), {{"align_to_last_key", true}, {"queries", origin.queries}});
    if (rule.window > 0) all.emplace_back("window", rule.window);
    if (rule.dropout > 0) {
      const Shape strides(origin.score_strides.begin(), origin.score_strides.end());
      all.insert(all.end(), {{"seed", rule.draw.seed}, {"draw", rule.draw.counter}});
      all.insert(all.end(), {{"uniform", strides}, {"first", origin.first_score}});
    }
    if (origin.first_query > 0) all.emplace_back("first_query", origin.first_query);
    for (const auto& [slot, name] : {std::pair(Problem::bias, "bias"),
                                     {Problem::mask, "mask"},
                                     {Problem::key_lengths, "key_lengths"},
                                     {Problem::document_offsets, "document_offsets"},
                                     {Problem::kept, "kept"}}) {
      if (uses(slot)) all.emplace_back(name, true);
    }
    return all;
  }

  OpClass op_class() const override { return OpClass::per_sample; }

  /// Along batch and heads. A part of a group or of the queries leaves partial gradients, which must not be packed.
  Axes axes(Inputs in, Outputs out) const override {
    const Shape& whole = in[0].shape();
    const std::size_t rows = whole.size() - 2, splittable = out.size() < writes.size() ? 2 : rows + 1;
    const auto labels = [&](Problem::Slot slot, const Tensor& x) {
      const bool of_keys = slot == Problem::k || slot == Problem::v || slot == Problem::dk || slot == Problem::dv;
      return Axes::labels(x.shape(), whole, [&](std::size_t d) {
        return d < splittable && out[0].shape()[d] == whole[d] && !(of_keys && d == rows) && slot != Problem::draw;
      });
    };
    Axes axes{.positional = rule.dropout > 0 ? ~std::uint64_t{0} : std::uint64_t{1} << rows};
    for (std::size_t i = 0; i < in.size(); ++i) axes.inputs.push_back(labels(reads[i], in[i]));
    for (std::size_t i = 0; i < out.size(); ++i) axes.outputs.push_back(labels(writes[i], out[i]));
    return axes;
  }

  OperandSet takes_spaced_rows(const Device& /*device*/) const override { return {.inputs = 0b111}; }

  /// Two matmuls over the scores that the queries see, and five in backward.
  double multiply_adds(Inputs in, Outputs /*out*/) const override {
    const auto keys = static_cast<double>(in[1].size(-2));
    const double seen =
        std::min(rule.causal ? keys / 2 : keys, rule.window > 0 ? static_cast<double>(rule.window) : keys);
    return (writes[0] == Problem::out ? 2 : 5) * static_cast<double>(in[0].numel()) * seen;
  }

  bool kernel_accepts(Inputs in) const override {
    if (in[0].numel() == 0 || in[2].numel() == 0) return refuse_kernel("a tensor is empty");
    Problem problem = problem_of(in, results_of(in));
    // A rank may be given some of the queries, which not every kernel takes. So ask as if they were part of more.
    if (mesh_of(in[0]) != nullptr && in[0].size(-2) > 1) ++problem.origin.queries;
    const std::string refusal = kernels::dispatch(impl(in[0]).storage->backend().compute(),
                                                  [&](auto& on) { return flash_attention_refusal(on, problem); });
    return refusal.empty() || refuse_kernel(refusal);
  }

  void run(kernels::Stream& stream, Inputs in, Outputs out) const override {
    Problem::Addresses addresses{};
    for (std::size_t i = 0; i < in.size(); ++i) addresses[reads[i]] = buffer_of(in[i]).data;
    Specs results = results_of(in);
    for (std::size_t i = 0; i < results.size(); ++i) {
      const Tensor& output = out[std::min(i, out.size() - 1)];
      addresses[writes[i]] = buffer_of(output).at(results[i].layout.offset);
      results[i].dtype = output.dtype();  // a partial sum is wide
      if (out.size() == results.size()) results[i].layout.strides = impl(output).layout.strides;
    }
    kernels::dispatch(stream, [&](auto& on) { kernels::flash_attention(on, problem_of(in, results), addresses); });
  }

  /// The tensors that the kernel writes. If they outnumber the op's outputs, the rest are packed into the last output,
  /// at their offsets.
  virtual Specs results_of(Inputs in) const { return infer(in); }

 protected:
  bool uses(Problem::Slot slot) const {
    return std::ranges::find(reads, slot) != reads.end() || std::ranges::find(writes, slot) != writes.end();
  }

  Tensor input_in(Problem::Slot slot, Inputs in) const {
    const auto* found = std::ranges::find(reads, slot);
    return found == reads.end() ? Tensor() : in[found - reads.begin()];
  }

  AttentionInputs named(Inputs in) const {
    return {in[0],
            in[1],
            in[2],
            input_in(Problem::bias, in),
            input_in(Problem::mask, in),
            input_in(Problem::key_lengths, in),
            input_in(Problem::document_offsets, in)};
  }

  static Layout result_layout(Inputs in, const Shape& shape) {
    return in[0].device().is_cuda() ? heads_inside(shape) : Layout::row_major(shape);
  }

  template <class Pass>
  static OpPointer moved_to(const Piece& piece, Pass op) {
    const bool of_queries = piece.label == piece.inputs[0].dim() - 2;
    op.origin.first_score += piece.start * op.origin.score_strides[of_queries ? 3 : piece.label];
    if (of_queries) op.origin.first_query += piece.start;
    return std::make_shared<const Pass>(std::move(op));
  }

 private:
  Problem problem_of(Inputs in, const Specs& results) const {
    const DeviceMesh* mesh = mesh_of(in[0]);
    Problem problem{.dtype = in[0].dtype(),
                    .scale = rule.scale,
                    .causal = rule.causal,
                    .deterministic = is_deterministic() || (mesh != nullptr && mesh->is_logical),
                    .align_to_last_key = rule.align_to_last_key,
                    .window = rule.window,
                    .dropout = rule.dropout,
                    .group = in[0].dim() == 5 ? in[0].size(2) : 1,
                    .origin = origin};
    for (std::size_t i = 0; i < in.size(); ++i) describe_operand(problem, reads[i], impl(in[i]).layout, in[i].dtype());
    for (std::size_t i = 0; i < results.size(); ++i) {
      describe_operand(problem, writes[i], results[i].layout, results[i].dtype);
    }
    return problem;
  }
};

/// Whether q, k and v are the thirds of one projection, in that order.
bool are_packed(Inputs in) {
  const Layout& q = impl(in[0]).layout;
  const auto follows = [&](int64_t i) {
    const Layout& next = impl(in[i]).layout;
    return next.shape == q.shape && next.strides == q.strides && next.offset == q.offset + i * q.shape[1] * q.shape[3];
  };
  return q.shape.size() == 4 && follows(1) && follows(2) && !is_split_along(in[0], 2);
}

/// Inputs: the forward op's inputs and outputs, then d_out. Outputs: the gradients of q, k, v and, if `of_bias`, the
/// bias. If `packed`, the three are one tensor, concatenated along the heads, which the backward of the projection's
/// split can use without a copy.
struct FlashGradient final : Flash {
  FlashGradient(const Flash& forward, bool of_bias, bool packed)
      : Flash(forward.rule, forward.origin, forward.reads, {Problem::dq, Problem::dk, Problem::dv}),
        of_bias(of_bias),
        packed(packed) {
    for (const Problem::Slot slot : forward.writes) reads.push_back(slot);
    reads.push_back(Problem::d_out);
    if (of_bias) writes.push_back(Problem::d_bias);
  }
  bool of_bias, packed;

  std::string_view kind() const override { return "attention_backward"; }
  std::string_view name() const override { return "scaled_dot_product_attention_backward"; }
  Attributes attributes() const override { return Flash::attributes() + Attributes{{"of_bias", of_bias}}; }
  OpPointer for_piece(const Piece& piece) const override { return moved_to(piece, *this); }

  OperandSet takes_spaced_rows(const Device& device) const override {
    return {.inputs = 0b111, .outputs = device.is_cuda() && !packed ? 0b111U : 0U};
  }

  Specs infer(Inputs in) const override {
    const Shape& q = in[0].shape();
    if (packed) return {{heads_inside({q[0], 3 * q[1], q[2], q[3]}), in[0].dtype()}};
    Specs gradients;
    for (const Tensor& x : in.first(3)) gradients.push_back({result_layout(in, x.shape()), x.dtype()});
    if (of_bias) gradients.push_back({Layout::row_major(in[3].shape()), in[3].dtype()});
    return gradients;
  }

  Specs results_of(Inputs in) const override {
    Specs results = infer(in);
    if (!packed) return results;
    Spec third = results[0];
    third.layout.shape = in[0].shape();
    results.clear();
    for (; results.size() < 3; third.layout.offset += in[0].size(1) * in[0].size(3)) results.push_back(third);
    return results;
  }

  /// Gradients that are themselves recorded come from the decomposition, so this op never reaches the tape.
  bool kernel_accepts(Inputs in) const override {
    return is_grad_enabled() ? refuse_kernel("the kernel has no second derivative") : Flash::kernel_accepts(in);
  }
  Tensors backward(const Backward& /*pass*/) const override { fail(name(), "only its decomposition has a gradient"); }

  std::optional<Tensors> decompose(Inputs in) const override {
    const Tensors all = decomposed_attention_backward(named(in), rule, in.back(), of_bias);
    return packed ? Tensors{cat({all[0], all[1], all[2]}, 1)} : all;
  }
};

/// Outputs: the result, and for `backward` each row's log of the sum of exp(score) and, if `stores_kept`, a bit for
/// each weight that says whether dropout kept it.
struct FlashAttention final : Flash, RemakesOutput {
  FlashAttention(const AttentionRule& rule, const Problem::Origin& origin, ProblemSlots reads, bool stores_kept)
      : Flash(rule, origin, std::move(reads), {Problem::out, Problem::log_sum}) {
    if (stores_kept) writes.push_back(Problem::kept);
  }

  std::string_view kind() const override { return "attention"; }
  std::string_view name() const override { return kAttentionCall; }
  Saves saves(const Needs& /*needs*/) const override {
    return {.inputs = ~0ULL, .outputs = uses(Problem::kept) ? 0b111U : 0b11U};
  }
  bool is_differentiable(std::size_t output) const override { return output == 0; }
  OpPointer for_piece(const Piece& piece) const override { return moved_to(piece, *this); }

  Specs infer(Inputs in) const override {
    const bool on_gpu = in[0].device().is_cuda();
    const DType dtype = in[0].dtype();
    Shape out = in[0].shape(), log_sum = out;
    out.back() = in[2].size(-1);
    log_sum.back() = kernels::log_sum_terms(on_gpu, dtype, uses(Problem::bias));
    Specs specs{{result_layout(in, out), on_gpu ? dtype : wide(dtype)}, {Layout::row_major(log_sum), wide(dtype)}};
    if (!uses(Problem::kept)) return specs;
    // The queries are innermost, so that a tile's bits lie together.
    out.back() = kernels::ceil_div(in[1].size(-2), kKeysInWord);
    specs.push_back({Layout::in_order(out, out.size() == 4 ? Shape{2, 3, 1, 0} : Shape{3, 4, 2, 1, 0}), i64});
    return specs;
  }

  std::optional<Tensors> decompose(Inputs in) const override {
    Tensors outputs(writes.size());
    outputs[0] = decomposed_attention(named(in), rule).to(infer(in)[0].dtype);
    return outputs;
  }

  Tensors backward(const Backward& pass) const override {
    Tensors inputs;
    for (std::size_t i = 0; i < pass.input_count(); ++i) inputs.push_back(pass.input(i));
    // Dropout's draw is among the inputs, so a second run drops the same weights.
    const Tensor out = is_overwritten(pass.output_port())
                           ? apply_all(std::make_shared<const FlashAttention>(*this), inputs)[0]
                           : pass.output();
    const bool on_gpu = out.device().is_cuda();
    inputs.push_back(out);
    for (std::size_t i = 1; i < writes.size(); ++i) inputs.push_back(pass.output(i));
    inputs.push_back(on_gpu ? with_aligned_rows(with_layout(pass.grad(), impl(out).layout)) : pass.grad());
    const bool of_bias = reads.size() > 3 && reads[3] == Problem::bias && pass.needs(3);
    const bool packed = on_gpu && !of_bias && are_packed(inputs);
    const Tensors found = apply_all(std::make_shared<const FlashGradient>(*this, of_bias, packed), inputs);
    return packed ? Tensors(chunk(found[0], 3, 1)) : found;
  }
};

/// Backward would draw twice more, and its pass over the keys can use only a quarter of what it draws. So a bit is kept
/// for each weight, as long as the bits are no larger than q, k, v and the result in a half type.
bool is_worth_storing_kept(const AttentionInputs& in, const AttentionRule& rule) {
  constexpr int64_t kBitsForEachFeature = int64_t{4} * 16;
  const bool has_backward = in.q.requires_grad() || in.k.requires_grad() || in.v.requires_grad() ||
                            (in.bias.defined() && in.bias.requires_grad());
  return rule.dropout > 0 && in.q.device().is_cuda() && has_backward && is_grad_enabled() &&
         in.k.size(-2) / kBitsForEachFeature <= in.q.size(-1);
}

}  // namespace

Tensor with_aligned_rows(const Tensor& x) {
  const Layout& layout = impl(x).layout;
  bool fits = layout.strides.back() == 1 && layout.offset % kAttentionAlignment == 0;
  for (std::size_t d = 0; d + 1 < layout.shape.size(); ++d) {
    fits = fits && (layout.shape[d] == 1 || (layout.strides[d] > 0 && layout.strides[d] % kAttentionAlignment == 0));
  }
  return fits ? x : Formula::identity().bind({x}, "contiguous").laid_out(heads_inside(x.shape())).run();
}

Tensor flash_attention(const AttentionInputs& inputs, const AttentionRule& rule) {
  Tensors tensors;
  ProblemSlots slots;
  const auto add = [&](Problem::Slot slot, const Tensor& x) {
    if (!x.defined()) return;
    tensors.push_back(x);
    slots.push_back(slot);
  };
  add(Problem::q, inputs.q);
  add(Problem::k, inputs.k);
  add(Problem::v, inputs.v);
  add(Problem::bias, inputs.bias);
  add(Problem::mask, inputs.mask);
  add(Problem::key_lengths, inputs.key_lengths);
  add(Problem::document_offsets, inputs.document_offsets);

  Problem::Origin origin{.queries = inputs.q.size(-2)};
  if (rule.dropout > 0) {
    add(Problem::draw, reshape(apply(DrawAsTensor(rule.draw, inputs.q.device()), {}), {1, 1, 1, 2}));
    Shape scores = inputs.q.shape();
    scores.back() = inputs.k.size(-2);
    const Strides by = kernels::row_major(scores);
    origin.score_strides = {by[0], by[1], by[2], by[by.size() - 2]};
  }
  return apply_all(std::make_shared<const FlashAttention>(rule, origin, slots, is_worth_storing_kept(inputs, rule)),
                   tensors)[0];
}

}  // namespace ferry
