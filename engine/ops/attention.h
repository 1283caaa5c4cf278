// The op under <ferry/attention.h>, which checks its arguments.
#pragma once

#include <ferry/tensor.h>

namespace ferry {

struct AttentionRule {
  double scale;
  bool causal;
  double dropout;
};

/// q, k and v have one dtype and the same leading dims. `bias` is undefined, or is added to the scores, which it
/// broadcasts to.
Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& bias, const AttentionRule& rule);

}  // namespace ferry
