// Chooses among the GPU's matmuls: ferry's own for tiny, few-row and unaligned ones, and otherwise cuBLASLt's.
#include "kernels/ops/matmul.h"

#include "kernels/cuda/ops/aligned_matmul.h"
#include "kernels/cuda/ops/cublas_matmul.h"
#include "kernels/cuda/ops/few_rows_matmul.h"
#include "kernels/cuda/runtime/gpu.h"
#include "kernels/ops/map.h"
#include "kernels/support/immortal.h"

namespace ferry::kernels {
namespace {

constexpr int64_t kMostTerms = 1 << 20;  // of a matmul that is not left to cuBLASLt

/// A small matmul is all launch, and cuBLASLt's launch is slow and often two. This is one reduction of the terms
/// [batch, m, n, k], the first of which carries the bias.
void sum_terms(CudaStream& stream, const Matmul& operands) {
  using enum Function;
  static const ScalarProgram& term =
      immortal<ScalarProgram>(ScalarProgram(4, {{mul, {0, 1}}, {constant}, {where, {3, 5, 2}}, {add, {4, 6}}}, {7}));
  const Buffer &a = operands.a, &b = operands.b, &out = operands.out;
  const int64_t batch = out.shape[0], m = out.shape[1], n = out.shape[2], k = a.shape[2];
  const Source bias = operands.bias == nullptr
                          ? Source::of(0)
                          : Source{.buffer = dense_buffer(const_cast<void*>(operands.bias), a.dtype, {n, 1})};
  const Mapping terms{&term,
                      wide(out.dtype),
                      {batch, m, n, k},
                      {{.buffer = {a.data, a.dtype, {batch, m, 1, k}, {a.strides[0], a.strides[1], 0, a.strides[2]}}},
                       {.buffer = {b.data, b.dtype, {batch, 1, n, k}, {b.strides[0], 0, b.strides[2], b.strides[1]}}},
                       bias,
                       {.kind = Source::Kind::index, .buffer = dense_buffer(nullptr, i64, {k})}},
                      {dense_buffer(out.data, out.dtype, {batch, m, n, 1})}};
  map_reduce(stream, terms, ReduceOp::sum, 1);
}

}  // namespace

void matmul(CudaStream& stream, const Matmul& operands) {
  if (cuda::try_aligned_matmul(stream, operands,
                               [](CudaStream& on, const Matmul& part) { cuda::cublas_matmul(on, part); }))
    return;
  if (operands.accumulates()) return cuda::cublas_matmul(stream, operands);
  const bool is_dense = operands.out.shape[1] == 1 || operands.out.strides[1] <= operands.out.shape[2];
  if (is_dense && numel(operands.out.shape) <= kMostTerms / operands.a.shape[2]) return sum_terms(stream, operands);
  if (is_dense && cuda::try_few_rows_matmul(stream, operands)) return;
  if (operands.bias == nullptr || operands.out.dtype == operands.a.dtype) return cuda::cublas_matmul(stream, operands);
  // cuBLASLt writes f32 straight from half factors, but then takes its bias in f32 too.
  const Shape columns{operands.out.shape[2]};
  const Scratch bias(stream, columns[0] * itemsize(operands.out.dtype));
  copy(stream, dense_buffer(const_cast<void*>(operands.bias), operands.a.dtype, columns),
       dense_buffer(bias.data(), operands.out.dtype, columns));
  cuda::cublas_matmul(stream, {operands.a, operands.b, operands.out, bias.data(), operands.timed});
}

void scaled_matmul(CudaStream& stream, const Matmul& operands, const Fp8Scaling& scaling) {
  if (!suits_fp8_tensor_cores(operands)) return emulate_scaled_matmul(stream, operands, scaling);
  cuda::cublas_matmul(stream, operands, scaling);
}

}  // namespace ferry::kernels
