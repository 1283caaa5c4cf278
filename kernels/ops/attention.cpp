#include "kernels/ops/attention.h"

#include <algorithm>

namespace ferry::kernels {

std::optional<Attention::Operand> Attention::with_joined_heads(Slot slot) const {
  Operand joined = operands[slot];
  const std::int64_t step = group_strides[slot];
  if (step == 0) return joined;
  if (joined.shape[1] > 1 && joined.strides[1] != group * step) return std::nullopt;
  joined.shape[1] *= group;
  joined.strides[1] = step;
  if (joined.shape[0] == 1) joined.strides[0] = std::max(joined.strides[0], joined.shape[1] * step);
  return joined;
}

const char* Attention::feature_beyond(std::initializer_list<Feature> offered) const {
  struct Need {
    Feature feature;
    bool needed;
    const char* name;
  };
  const std::array needs{Need{Feature::grouped_heads, group > 1, "grouped heads"},
                         Need{Feature::dropout, dropout > 0, "dropout"},
                         Need{Feature::bias, has(bias), "a bias"},
                         Need{Feature::bias_gradient, has(d_bias), "the gradient of a bias"},
                         Need{Feature::mask, has(mask), "a boolean mask"},
                         Need{Feature::key_lengths, has(key_lengths), "key lengths"},
                         Need{Feature::documents, has(document_offsets), "document offsets"},
                         Need{Feature::window, window > 0, "a window"},
                         Need{Feature::last_key_alignment, align_to_last_key, "alignment to the last key"},
                         Need{Feature::split_queries, origin.queries > operands[q].shape[2], "a share of the queries"},
                         Need{Feature::two_term_log_sum, operands[log_sum].shape[3] > 1, "a log-sum-exp in two terms"},
                         Need{Feature::stored_dropout, has(kept), "the bits of dropout"},
                         Need{Feature::wide_gradients, has(dk) && dtypes[dk] != dtype, "a rank's part of a gradient"}};
  for (const Need& need : needs) {
    if (need.needed && std::ranges::find(offered, need.feature) == offered.end()) return need.name;
  }
  return nullptr;
}

}  // namespace ferry::kernels
