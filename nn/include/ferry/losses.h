#pragma once

#include <ferry/tensor.h>

#include <cstdint>

namespace ferry {

enum class Reduction { mean, sum, none };

struct LossOptions {
  Reduction reduction = Reduction::mean;
};

/// The shapes must be equal: broadcasting here is nearly always a mistake.
Tensor mse_loss(const Tensor& input, const Tensor& target, LossOptions options = {});

struct CrossEntropyOptions {
  std::int64_t ignore_index = -100;  // such labels count neither in the sum nor in the mean's divisor
  Reduction reduction = Reduction::mean;
};

/// `logits` is [classes], [batch, classes] or [batch, classes, ...]; `labels` has its shape without the classes.
Tensor cross_entropy(const Tensor& logits, const Tensor& labels, const CrossEntropyOptions& options = {});

}  // namespace ferry
