#include <ferry/losses.h>

#include <limits>

#include "engine/formula.h"
#include "engine/ops/in_range.h"
#include "engine/ops/internal.h"
#include "engine/ops/softmax.h"

namespace ferry {
namespace {

DType loss_dtype(DType dtype) { return modes().autocast ? wide(dtype) : dtype; }

Argument or_one(const Tensor& weight) { return weight.defined() ? Argument(weight) : Argument(1); }

/// Runs `terms` with their reduction in the same kernel.
Tensor reduced(const char* call, Call terms, Reduction reduction) {
  const Shape& shape = terms.shape();
  const Folded all(call, shape, {}, false);
  if (reduction == Reduction::sum) terms.sum(all);
  if (reduction == Reduction::mean) terms.sum(all, static_cast<double>(all.count));
  if (reduction == Reduction::batchmean) terms.sum(all, shape.empty() ? 1 : static_cast<double>(shape[0]));
  return terms.run();
}

/// A loss that is a formula in each pair of elements, and in `others`.
template <class... Others>
Tensor pointwise_loss(const char* call, const Formula& formula, const Tensor& input, const Tensor& target,
                      Reduction reduction, const Others&... others) {
  check_same_device(call, {input, target});
  if (input.shape() != target.shape()) {
    fail(call, "the input has shape ", input.shape(), " and the target ", target.shape(),
         "; make them equal with reshape or expand");
  }
  Call terms = formula.with(input, target, others...);
  terms.as(loss_dtype(terms.dtype()));
  return reduced(call, std::move(terms), reduction);
}

/// The input of a loss over classes, as one row for each sample.
struct ClassRows {
  ClassRows(const char* call, const Tensor& input, const Tensor& weight) : call(call), input(input), weight(weight) {
    check_floating(call, input);
    if (input.dim() == 0) fail(call, "the input is 0-d; it must be [classes] or [batch, classes, ...]");
    class_dim = input.dim() > 1 ? 1 : 0;
    classes = input.shape()[class_dim];
    samples = input.shape();
    samples.erase(samples.begin() + class_dim);
    if (!weight.defined()) return;
    check_same_device(call, {input, weight});
    if (weight.shape() != Shape{classes}) {
      fail(call, "the weight has shape ", weight.shape(), "; give one for each class: [", classes, ']');
    }
  }

  Tensor rows_of(const Tensor& x) const {
    return reshape(move_dim(x, class_dim, samples.size()), {kernels::numel(samples), classes});
  }

  Tensor column_of(const Tensor& labels) const {
    check_same_device(call, {input, labels});
    if (labels.shape() != samples) {
      fail(call, "the input has shape ", input.shape(), " and the labels ", labels.shape(),
           "; an input [batch, classes, ...] needs labels [batch, ...]");
    }
    return reshape(checked_index(call, labels), {labels.numel(), 1});
  }

  /// Labels that can index the classes: the ignored ones are 0.
  Tensor indices(const Tensor& column, int64_t ignored) const {
    return in_range(call, where(column == ignored, 0, column), classes);
  }

  /// The weight of each label, or nothing if the classes have none.
  Tensor weights_of(const Tensor& column, int64_t ignored) const {
    if (!weight.defined()) return {};
    const Tensor index = indices(column, ignored);
    return where(column == ignored, 0, gather(expand(weight.to(dtype()), {index.size(0), classes}), 1, index));
  }

  /// Reduces one loss for each row. A mean divides by their number.
  Tensor finish(const Tensor& losses, Reduction reduction) const {
    const Tensor shaped = reshape(losses, samples);
    return reduced(call, Formula::identity().bind({shaped}, call).as(loss_dtype(input.dtype())), reduction);
  }

  /// Likewise, but a mean divides by the total of `weights`, or without them by the number of labels that count.
  Tensor finish(const Tensor& losses, Reduction reduction, const Tensor& column, int64_t ignored,
                const Tensor& weights) const {
    static const Formula counts("count_labels", Result::promoted, [](Expr label, Expr skip) { return label != skip; });
    if (reduction != Reduction::mean) return finish(losses, reduction);
    const Tensor total = weights.defined() ? sum(weights) : reduced(call, counts.with(column, ignored), Reduction::sum);
    return (sum(losses) / total).to(loss_dtype(input.dtype()));
  }

  DType dtype() const { return wide(input.dtype()); }

  const char* call;
  Tensor input, weight;
  std::size_t class_dim;
  int64_t classes;
  Shape samples;
};

/// For each row, the sum of its elements' `terms`.
Tensor row_sums(const ClassRows& of, Call terms) {
  return terms.as(of.dtype()).sum(Folded(of.call, terms.shape(), 1, true)).run();
}

Tensor cross_entropy_with_probabilities(const ClassRows& of, const Tensor& target, const CrossEntropyOptions& options) {
  static const Formula term("cross_entropy", Result::floating,
                            [](Expr log_p, Expr share, Expr weight, Expr kept, Expr spread) {
                              return -chain(weight * (share * kept + spread), log_p);
                            });
  const double smoothing = options.label_smoothing;
  const Tensor log_p = log_softmax(of.rows_of(of.input).to(of.dtype()), 1);
  const Call terms = term.with(log_p, of.rows_of(target), or_one(of.weight), 1 - smoothing,
                               smoothing / static_cast<double>(of.classes));
  return of.finish(row_sums(of, terms), options.reduction);
}

}  // namespace

Tensor mse_loss(const Tensor& input, const Tensor& target, LossOptions options) {
  static const Formula formula("mse_loss", Result::floating, [](Expr x, Expr y) { return square(x - y); });
  return pointwise_loss("mse_loss", formula, input, target, options.reduction);
}

Tensor l1_loss(const Tensor& input, const Tensor& target, LossOptions options) {
  static const Formula formula("l1_loss", Result::floating, [](Expr x, Expr y) { return abs(x - y); });
  return pointwise_loss("l1_loss", formula, input, target, options.reduction);
}

Tensor huber_loss(const Tensor& input, const Tensor& target, HuberOptions options) {
  static const Formula formula("huber_loss", Result::floating, [](Expr x, Expr y, Expr delta) {
    return where(abs(x - y) < delta, 0.5 * square(x - y), delta * (abs(x - y) - 0.5 * delta));
  });
  if (!(options.delta > 0)) fail("huber_loss", "delta is ", options.delta, "; use a value above 0");
  return pointwise_loss("huber_loss", formula, input, target, options.reduction, options.delta);
}

Tensor kl_div(const Tensor& input, const Tensor& target, KLDivOptions options) {
  static const Formula plain("kl_div", Result::floating,
                             [](Expr log_q, Expr p) { return where(p == 0, 0, p * (log(p) - log_q)); });
  static const Formula logged("kl_div", Result::floating, [](Expr log_q, Expr log_p) {
    return where(log_p == -std::numeric_limits<double>::infinity(), 0, exp(log_p) * (log_p - log_q));
  });
  return pointwise_loss("kl_div", options.log_target ? logged : plain, input, target, options.reduction);
}

Tensor binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& target,
                                        const BCEWithLogitsOptions& options) {
  static constexpr const char* kCall = "binary_cross_entropy_with_logits";
  // Each side of zero has its own smooth form: with abs and relu, the derivatives at zero would be wrong.
  static const Formula formula(kCall, Result::floating, [](Expr x, Expr y, Expr weight, Expr pos_weight) {
    const Expr tail = log1p(exp(where(x > 0, -x, x)));
    return weight * (chain(pos_weight * y, tail + where(x > 0, 0, -x)) + chain(1 - y, tail + where(x > 0, x, 0)));
  });
  check_floating(kCall, logits);
  for (const Tensor& weight : {options.weight, options.pos_weight}) {
    if (!weight.defined() || broadcast_shapes(kCall, logits.shape(), weight.shape()) == logits.shape()) continue;
    fail(kCall, "a weight has shape ", weight.shape(), " and the logits ", logits.shape(),
         "; it must broadcast to their shape");
  }
  return pointwise_loss(kCall, formula, logits, target, options.reduction, or_one(options.weight),
                        or_one(options.pos_weight));
}

Tensor nll_loss(const Tensor& log_probabilities, const Tensor& labels, const NLLOptions& options) {
  static const Formula term("nll_loss", Result::floating,
                            [](Expr log_p, Expr weight, Expr skipped) { return where(skipped, 0, -log_p * weight); });
  const ClassRows of("nll_loss", log_probabilities, options.weight);
  const int64_t ignored = options.ignore_index;
  const Tensor column = of.column_of(labels), weights = of.weights_of(column, ignored);
  const Tensor chosen = gather(of.rows_of(log_probabilities), 1, of.indices(column, ignored));
  const Tensor losses = term.with(chosen, or_one(weights), column == ignored).as(of.dtype()).run();
  return of.finish(losses, options.reduction, column, ignored, weights);
}

Tensor cross_entropy(const Tensor& logits, const Tensor& labels, const CrossEntropyOptions& options) {
  static const Formula surprise("cross_entropy", Result::floating, [](Expr x, Expr peak, Expr log_sum, Expr weight) {
    return weight * (log_sum - (x - peak));
  });
  static const Formula blend("cross_entropy", Result::floating,
                             [](Expr own, Expr all, Expr skipped, Expr kept, Expr spread) {
                               return where(skipped, 0, own * kept + all * spread);
                             });
  const ClassRows of("cross_entropy", logits, options.weight);
  const double smoothing = options.label_smoothing;
  if (!(smoothing >= 0 && smoothing <= 1)) {
    fail("cross_entropy", "label_smoothing is ", smoothing, "; use a value from 0 to 1");
  }
  check_same_device("cross_entropy", {logits, labels});
  if (is_floating(labels.dtype()) && labels.shape() == logits.shape()) {
    return cross_entropy_with_probabilities(of, labels, options);
  }

  const int64_t ignored = options.ignore_index;
  const Tensor rows = of.rows_of(logits), column = of.column_of(labels), weights = of.weights_of(column, ignored);
  const RowLosses found = row_losses(rows, column, ignored);
  Tensor losses = weights.defined() ? found.loss * weights : found.loss;
  if (smoothing > 0) {
    const Tensor of_all = row_sums(of, surprise.with(rows, found.peak, found.log_sum, or_one(of.weight)));
    losses = blend(losses, of_all, column == ignored, 1 - smoothing, smoothing / static_cast<double>(of.classes));
  }
  return of.finish(losses, options.reduction, column, ignored, weights);
}

}  // namespace ferry
