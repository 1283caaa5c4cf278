// What a kernel needs to index a table of which this rank may hold only a range.
#pragma once

#include "kernels/cuda/device/params/index.cuh"
#include "kernels/cuda/runtime/gpu.h"
#include "kernels/cuda/runtime/launch.h"
#include "kernels/ops/index.h"

namespace ferry::kernels::cuda {

/// Where entry 0 of the indexed dim would be, if the table held it. Its layout counts in elements of `bytes`.
inline device::OutPointer origin_of_table(CudaStream& stream, const Indexing& indexing, std::size_t bytes) {
  auto* held = static_cast<std::byte*>(checked(stream, indexing.table.data).get());
  return device::OutPointer(held - indexing.first * indexing.table.strides[indexing.dim] * static_cast<int64_t>(bytes));
}

inline device::ShardReporter shard_reporter(CudaStream& stream, const Indexing& indexing) {
  return {.whole = {.report = stream.gpu().report(), .call = indexing.call},
          .first = indexing.first,
          .size = indexing.size()};
}

}  // namespace ferry::kernels::cuda
