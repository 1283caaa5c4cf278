#include <ferry/losses.h>

#include "engine/formula.h"
#include "engine/ops/internal.h"

namespace ferry {
namespace {

/// A loss that is a formula in each pair of elements. Its reduction is part of the same kernel.
Tensor pointwise_loss(const char* call, const Formula& formula, const Tensor& input, const Tensor& target,
                      Reduction reduction) {
  check_same_device(call, {input, target});
  if (input.shape() != target.shape()) {
    fail(call, "the input has shape ", input.shape(), " and the target ", target.shape(),
         "; make them equal with reshape or expand");
  }
  Call loss = formula.with(input, target);
  const Folded all(call, input.shape(), {}, false);
  if (reduction != Reduction::none) loss.sum(all, reduction == Reduction::mean ? static_cast<double>(all.count) : 1);
  return loss.run();
}

}  // namespace

Tensor mse_loss(const Tensor& input, const Tensor& target, LossOptions options) {
  static const Formula formula("mse_loss", Result::floating, [](Expr x, Expr y) { return square(x - y); });
  return pointwise_loss("mse_loss", formula, input, target, options.reduction);
}

Tensor cross_entropy(const Tensor& logits, const Tensor& labels, const CrossEntropyOptions& options) {
  static const Formula counted("cross_entropy", Result::promoted,
                               [](Expr label, Expr ignored) { return label != ignored; });
  check_floating("cross_entropy", logits);
  check_same_device("cross_entropy", {logits, labels});
  const std::size_t class_dim = logits.dim() > 1 ? 1 : 0;
  Shape samples = logits.shape();
  if (!samples.empty()) samples.erase(samples.begin() + class_dim);
  if (logits.dim() == 0 || labels.shape() != samples) {
    fail("cross_entropy", "the logits have shape ", logits.shape(), " and the labels ", labels.shape(),
         "; logits [batch, classes, ...] need labels [batch, ...]");
  }
  const Tensor rows = reshape(move_dim(logits, class_dim, samples.size()), {labels.numel(), logits.shape()[class_dim]});
  const Tensor column = reshape(checked_index("cross_entropy", labels), {labels.numel(), 1});
  Tensor loss = cross_entropy_rows(rows, column, options.ignore_index);
  loss = options.reduction == Reduction::none ? reshape(loss, samples) : sum(loss);
  if (options.reduction == Reduction::mean) {
    loss =
        loss / counted.with(column, options.ignore_index).sum(Folded("cross_entropy", column.shape(), {}, false)).run();
  }
  return modes().autocast ? loss : loss.to(logits.dtype());
}

}  // namespace ferry
