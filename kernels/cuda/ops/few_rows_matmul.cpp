#include "kernels/cuda/ops/few_rows_matmul.h"

#include <bit>

#include "kernels/cuda/codegen/few_rows_tiling.h"
#include "kernels/cuda/runtime/gpu.h"
#include "kernels/ir/few_rows.h"

namespace ferry::kernels::cuda {

bool try_few_rows_matmul(CudaStream& stream, const Matmul& operands) {
  const Buffer &a = operands.a, &b = operands.b, &out = operands.out;
  const GpuDescription& gpu = stream.gpu().description();
  const int64_t rows = out.shape[1], columns = out.shape[2], terms = a.shape[2];
  const Fusion::MatmulOperands matmul{.dtype = a.dtype,
                                      .terms = terms,
                                      .left = {.stride = a.strides[1], .term_stride = a.strides[2]},
                                      .right = {.stride = b.strides[2], .term_stride = b.strides[1]}};
  if (out.shape[0] != 1 || out.dtype != a.dtype || !aligned(a.data, 16) || !aligned(b.data, 16) ||
      !has_few_rows(gpu, rows, columns, matmul)) {
    return false;
  }
  // A few kernels serve every count of rows.
  const auto most_rows =
      static_cast<int64_t>(std::bit_ceil<std::uint64_t>(a.dtype == f32 || rows > 8 || rows <= 2 ? rows : 8));
  const bool along_terms = b.strides[1] == 1;
  const FewRowsTiling tiling({a.dtype, most_rows, terms, {&columns, 1}, along_terms, /*stages_left=*/false}, gpu);
  launch(stream, "fused/few_rows_plain.cuh",
         instance("few_rows_matmul", a.dtype, most_rows, tiling.tile.width, tiling.tile.stages, along_terms),
         tiling.config(),
         device::FewRowsParams{.left = checked(stream, a.data),
                               .right = checked(stream, b.data),
                               .bias = checked(stream, operands.bias),
                               .out = checked(stream, out.data),
                               .left_stride = a.strides[1],
                               .right_stride = b.strides[along_terms ? 2 : 1],
                               .rows = static_cast<int>(rows),
                               .columns = static_cast<int>(columns),
                               .terms = static_cast<int>(terms)});
  return true;
}

}  // namespace ferry::kernels::cuda
