#include <ferry/layers.h>

#include "engine/check.h"
#include "nn/init.h"

namespace ferry::nn {

Linear::Linear(int64_t in_features, int64_t out_features, LinearOptions options) {
  checked_numel("Linear", {out_features, in_features});
  weight = uniform_parameter({out_features, in_features}, in_features);
  if (options.bias) bias = uniform_parameter({out_features}, in_features);
}

Tensor Sequential::forward(Tensor x) const {
  for (const Step& step : steps_) x = step.call(x);
  return x;
}

void Sequential::list_members(Members& members) {
  for (std::size_t i = 0; i < steps_.size(); ++i) members.add(std::to_string(i), steps_[i].module);
}

void Sequential::fail_at(std::size_t index) const {
  fail("Sequential::at", "entry ", index, " of ", size(),
       " is not a module of the type asked for; check the index and type");
}

}  // namespace ferry::nn
