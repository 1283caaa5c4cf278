#include "kernels/cuda/device/params/quantize.cuh"
#include "kernels/cuda/runtime/launch.h"
#include "kernels/ops/fp8.h"

namespace ferry::kernels {

void quantize(CudaStream& stream, const Quantization& job) {
  using device::kQuantizedPatch, device::kQuantizedTile;
  // The kernel's rows are the lines along which `x` lies.
  const std::size_t along = job.x.strides[1] == 1 ? 1 : 0, down = 1 - along;
  device::QuantizeParams params{.from = cuda::checked(stream, job.x.data),
                                .scale = cuda::checked(stream, job.scale.as<float>()),
                                .by_rows = {},
                                .by_columns = {},
                                .rows = job.x.shape[down],
                                .columns = job.x.shape[along],
                                .row_stride = job.x.strides[down]};
  bool fits = job.x.strides[along] == 1 && (params.rows | params.columns | params.row_stride) % kQuantizedPatch == 0 &&
              cuda::aligned(job.x.data, kQuantizedPatch * itemsize(job.x.dtype));
  for (const Buffer& target : job.targets) {
    (target.strides[along] == 1 ? params.by_rows : params.by_columns) = cuda::checked(stream, target.data);
    fits = fits && cuda::aligned(target.data, kQuantizedPatch);
  }
  if (!fits) return quantize_by_map(stream, job);
  constexpr int64_t kThreads = kQuantizedTile * kQuantizedTile / (kQuantizedPatch * kQuantizedPatch);
  const int64_t tiles = ceil_div(params.rows, kQuantizedTile) * ceil_div(params.columns, kQuantizedTile);
  cuda::launch(stream, "ops/quantize.cuh", cuda::instance("quantize", job.x.dtype),
               {.grid = {tiles}, .block = {kThreads}}, params);
}

}  // namespace ferry::kernels
