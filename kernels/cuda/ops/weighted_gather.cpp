#include "kernels/ops/weighted_gather.h"

#include <algorithm>

#include "kernels/cuda/device/params/weighted_gather.cuh"
#include "kernels/cuda/runtime/gpu.h"
#include "kernels/cuda/runtime/launch.h"

namespace ferry::kernels {

void weighted_gather(CudaStream& stream, const WeightedGather& job) {
  constexpr int64_t kBlock = 256, kPack = 4, kMostApart = 8;
  const auto& [table, weights, points] = job.tensors;
  const int64_t channels = table.shape[1], taps = weights.shape[1];
  const auto has_packs = [](const Buffer& buffer) {
    return buffer.strides[1] == 1 && buffer.shape[1] % kPack == 0 && buffer.strides[0] % kPack == 0 &&
           buffer.strides[2] % kPack == 0 && cuda::aligned(buffer.data, kPack * itemsize(buffer.dtype));
  };
  // A warp's atomic adds are quickest on neighbouring addresses, so those threads take one channel each.
  const bool together = table.strides[1] == 1;
  const bool packs = job.result == WeightedGather::points && has_packs(table) && has_packs(points);
  const int64_t width = packs ? kPack : together ? 1 : std::min(channels, kMostApart);
  const int64_t threads =
      points.shape[0] * points.shape[2] * (job.result == WeightedGather::weights ? taps : ceil_div(channels, width));
  const char* number = threads < int64_t{1} << 32 ? "u32" : "u64";
  const auto entry = job.result == WeightedGather::weights
                         ? cuda::instance("weigh_taps", table.dtype, points.dtype, number)
                         : cuda::instance(job.result == WeightedGather::points ? "gather_taps" : "scatter_taps",
                                          table.dtype, points.dtype, number, width, together);
  const auto strided = [&](const Buffer& buffer) {
    return device::WeightedGatherParams::Strided{cuda::checked(stream, buffer.data), buffer.strides[0],
                                                 buffer.strides[1], buffer.strides[2]};
  };
  cuda::launch(stream, "ops/weighted_gather.cuh", entry, {.grid = {ceil_div(threads, kBlock)}, .block = {kBlock}},
               device::WeightedGatherParams{.table = strided(table),
                                            .weights = strided(weights),
                                            .points = strided(points),
                                            .index = strided(job.index),
                                            .ends = cuda::checked(stream, job.ends),
                                            .channels = channels,
                                            .entries = table.shape[2],
                                            .taps = taps,
                                            .point_count = points.shape[2],
                                            .threads = threads,
                                            .reporter = {.report = stream.gpu().report(), .call = job.call}});
}

}  // namespace ferry::kernels
