#include "nn/training/same_checkpoint.h"

#include <ferry/ops.h>

#include <algorithm>

#include "comm/groups/agreement.h"
#include "engine/tensor/deferred.h"
#include "engine/tensor/lineage.h"

namespace ferry {
namespace {

// A step of training changes nearly every number, so a few tell two saves apart.
constexpr std::size_t kMostSampledTensors = 256;
constexpr int64_t kSampledElements = 8;

/// From the middle, since a table's first row is often padding.
Tensor sample_of(Tensor x) {
  for (int64_t dim = 0; dim < x.dim(); ++dim) {
    const int64_t length = std::min(x.size(dim), dim + 1 == x.dim() ? kSampledElements : 1);
    x = narrow(x, dim, (x.size(dim) - length) / 2, length);
  }
  return Evaluation().values_of(x);
}

}  // namespace

void check_same_checkpoint(const std::string& path, const StateDict& entries, const comm::GroupState& processes) {
  Hash hash;
  const std::size_t stride = (entries.size() / kMostSampledTensors + 1) | 1U;  // odd, as names often come in pairs
  for (std::size_t i = 0; const auto& [name, x] : entries) {
    hash.add(name).add(x.dtype()).add(x.shape());
    if (i++ % stride == 0 && x.numel() > 0) hash.add(checksum(sample_of(x)));
  }
  const std::vector<comm::CallRecord> all =
      comm::agree("load_checkpoint", processes,
                  {.call = "load_checkpoint", .given = path, .facts = {static_cast<int64_t>(hash.value())}});
  for (std::size_t i = 1; i < all.size(); ++i) {
    if (all[i].facts == all[0].facts) continue;
    throw comm::SharedFailure(concat("load_checkpoint: process ", processes.processes[0], " opened ", all[0].given,
                                     " and process ", processes.processes[i], " opened ", all[i].given,
                                     ", which hold different checkpoints; give all of them the same one"));
  }
}

}  // namespace ferry
