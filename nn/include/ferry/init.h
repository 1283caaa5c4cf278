// PyTorch's ways to start a parameter. Each writes in place, unseen by the tape, and returns its tensor.
#pragma once

#include <ferry/tensor.h>

namespace FERRY_PUBLIC ferry {
namespace nn::init {

const Tensor& uniform_(const Tensor& tensor, double low = 0, double high = 1);
const Tensor& normal_(const Tensor& tensor, double mean = 0, double std = 1);
const Tensor& constant_(const Tensor& tensor, double value);

/// The rest take a weight [out, in, ...].
const Tensor& xavier_uniform_(const Tensor& weight, double gain = 1);
const Tensor& xavier_normal_(const Tensor& weight, double gain = 1);

enum class Fan { in, out };

struct KaimingOptions {
  double negative_slope = 0;  // of the leaky ReLU that follows: 0 for a ReLU, 1 for none
  Fan mode = Fan::in;         // keep the variance of the activations, or of their gradients
};

const Tensor& kaiming_uniform_(const Tensor& weight, const KaimingOptions& options = {});
const Tensor& kaiming_normal_(const Tensor& weight, const KaimingOptions& options = {});

}  // namespace nn::init
}  // namespace ferry
