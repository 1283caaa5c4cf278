// Losses, with PyTorch's names and defaults. Half types are computed in f32, and under autocast the result is f32 too.
#pragma once

#include <ferry/tensor.h>

#include <cstdint>

namespace FERRY_PUBLIC ferry {

/// `batchmean` is the sum divided by the size of the first dim.
enum class Reduction { mean, sum, none, batchmean };

// ---- Losses of each element. The input and the target have one shape: broadcasting is nearly always a mistake.

struct LossOptions {
  Reduction reduction = Reduction::mean;
};

Tensor mse_loss(const Tensor& input, const Tensor& target, LossOptions options = {});
Tensor l1_loss(const Tensor& input, const Tensor& target, LossOptions options = {});

struct HuberOptions {
  Reduction reduction = Reduction::mean;
  double delta = 1;  // the error at which it turns from quadratic to linear
};

Tensor huber_loss(const Tensor& input, const Tensor& target, HuberOptions options = {});

struct KLDivOptions {
  Reduction reduction = Reduction::mean;  // the divergence of each sample, averaged, is `batchmean`
  bool log_target = false;
};

/// `input` holds log-probabilities. An element whose target probability is 0 adds nothing.
Tensor kl_div(const Tensor& input, const Tensor& target, KLDivOptions options = {});

/// Both weights broadcast to the shape of the logits.
struct BCEWithLogitsOptions {
  Tensor weight = {};
  Reduction reduction = Reduction::mean;
  Tensor pos_weight = {};  // scales the term of the positive class
};

Tensor binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& target,
                                        const BCEWithLogitsOptions& options = {});

// ---- Losses over classes. The input is [classes], [batch, classes] or [batch, classes, ...], and integer labels have
// its shape without the classes. Their mean divides by the total weight of the labels that count.

struct NLLOptions {
  Tensor weight = {};                // [classes]
  std::int64_t ignore_index = -100;  // such labels count neither in the sum nor in the mean's divisor
  Reduction reduction = Reduction::mean;
};

Tensor nll_loss(const Tensor& log_probabilities, const Tensor& labels, const NLLOptions& options = {});

struct CrossEntropyOptions {
  Tensor weight = {};
  std::int64_t ignore_index = -100;
  Reduction reduction = Reduction::mean;
  double label_smoothing = 0;  // the share of the target that is spread over all classes
};

/// `labels` may also be floating probabilities of the logits' shape; the mean is then over the samples.
Tensor cross_entropy(const Tensor& logits, const Tensor& labels, const CrossEntropyOptions& options = {});

}  // namespace ferry
