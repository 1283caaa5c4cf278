#include "kernels/ops/grouped_matmul.h"

#include <optional>
#include <utility>

#include "kernels/cuda/device/params/grouped_matmul.cuh"
#include "kernels/cuda/runtime/launch.h"
#include "kernels/cuda/runtime/tensor_map.h"
#include "kernels/ops/map.h"

namespace ferry::kernels {
namespace {

/// One matrix or a batch of them, as TMA takes it: copied unless its rows are dense and start on 16 bytes.
class TmaMatrices {
 public:
  TmaMatrices(CudaStream& stream, Buffer matrices) {
    if (matrices.shape.size() == 2) {
      matrices.strides.insert(matrices.strides.begin(), matrices.shape[0] * matrices.strides[0]);
      matrices.shape.insert(matrices.shape.begin(), 1);
    }
    const Strides& strides = matrices.strides;
    const auto suits = [](int64_t stride) { return stride > 0 && stride % 8 == 0; };
    if (strides[2] != 1 || !suits(strides[1]) || !suits(strides[0]) || !cuda::aligned(matrices.data, 16)) {
      void* memory = copy_.emplace(stream, numel(matrices.shape) * itemsize(matrices.dtype)).data();
      const Buffer given = std::exchange(matrices, dense_buffer(memory, matrices.dtype, matrices.shape));
      copy(stream, given, matrices);
    }
    const Shape& shape = matrices.shape;
    map = cuda::tensor_map(stream.gpu(), stream.checked(matrices.data), {1, shape[0], shape[1], shape[2]},
                           {shape[0] * strides[0], strides[0], strides[1], 1});
  }

  device::TensorMap map;

 private:
  std::optional<Scratch> copy_;
};

}  // namespace

void grouped_matmul(CudaStream& stream, const GroupedMatmul& operands) {
  using Patch = device::GroupedPatch;
  const Buffer &a = operands.a, &out = operands.out;
  Buffer b = operands.b;
  const bool contracts_runs = out.shape.size() == 3, by_columns = !contracts_runs && b.strides[1] == 1;
  const int64_t groups = (contracts_runs ? out : b).shape[0], rows = a.shape[0], inner = a.shape[1];
  const int64_t columns = out.shape.back();
  if (by_columns) {
    std::swap(b.shape[1], b.shape[2]);
    std::swap(b.strides[1], b.strides[2]);
  }
  const TmaMatrices left(stream, a), right(stream, b);
  const auto entry = contracts_runs
                         ? cuda::instance("contract_runs", a.dtype)
                         : cuda::instance("multiply_runs", a.dtype, by_columns ? "Terms::along" : "Terms::down");
  const int64_t down = contracts_runs ? groups * ceil_div(inner, Patch::kRows) : ceil_div(rows, Patch::kRows) + groups;
  cuda::launch(stream, "ops/grouped_matmul.cuh", entry,
               {.grid = {down * ceil_div(columns, Patch::kColumns)},
                .block = {Patch::kThreads},
                .shared_bytes = Patch::kSharedBytes},
               device::GroupedMatmulParams{.left = left.map,
                                           .right = right.map,
                                           .ends = cuda::checked(stream, operands.ends),
                                           .out = cuda::checked(stream, out.data),
                                           .groups = static_cast<int>(groups),
                                           .rows = static_cast<int>(rows),
                                           .inner = static_cast<int>(inner),
                                           .columns = static_cast<int>(columns)});
}

}  // namespace ferry::kernels
