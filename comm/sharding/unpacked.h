// A bucket of large tensors travels without a block, as one collective with a pattern for each tensor. NCCL runs those
// in one kernel. That saves copying every gathered weight out of a block, and every gradient into one.
#pragma once

#include <vector>

#include "comm/sharding/buckets.h"
#include "comm/sharding/exchange.h"

namespace ferry::comm {

/// Whether the tensors are large, and each rank's share of each is an equal run of its memory. All processes get the
/// same answer.
bool travels_unpacked(const Exchange& all, const std::vector<BucketEntry>& entries);

/// From the pieces of each entry, for each rank, to those of its result.
std::vector<Tensors> gather_unpacked(const Exchange& all, const std::vector<BucketEntry>& entries,
                                     std::vector<Tensors> shares);
std::vector<Tensors> scatter_unpacked(const Exchange& all, const std::vector<BucketEntry>& entries,
                                      std::vector<Tensors> terms);

}  // namespace ferry::comm
