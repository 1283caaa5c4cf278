// Batched matmul through OpenBLAS, for the problems that matmul_paths.h does not take.
// 1. Half types are converted to f32, and the bias, if any, is copied into the output.
// 2. The output's longer side is cut into panels, and ferry's threads each call a single-threaded GEMM on theirs. If
//    the host program runs OpenBLAS with threads of its own, the whole matmul is left to those. A panel's size decides
//    OpenBLAS's order of additions, so unless the matmul may be `timed` the panels depend on the shape alone.
// 3. A half result is rounded once, at the end.
#include "kernels/ops/matmul.h"

#include <limits>
#include <mutex>

#include "kernels/cpu/ops/matmul_paths.h"
#include "kernels/cpu/runtime/blas.h"
#include "kernels/cpu/runtime/threads.h"
#include "kernels/ops/map.h"
#include "kernels/support/fail.h"

namespace ferry::kernels {
namespace {

constexpr int64_t kTaskSize = int64_t{1} << 20;  // multiplications that are worth a thread
constexpr int64_t kPanelMultiple = 32;

// Each panel packs the other operand again, so panels that are cut for an unknown number of threads are not narrow.
constexpr int64_t kMostFixedPanels = 32, kNarrowestFixedPanel = 128;

template <class T, class Gemm>
void multiply(Gemm gemm, const BlasMatrix& a, const BlasMatrix& b, const Buffer& out, bool accumulate, bool timed) {
  const int64_t batch = out.shape[0], m = out.shape[1], n = out.shape[2], k = a.buffer.shape[2];
  if (std::max({m, n, k, a.leading, b.leading}) > std::numeric_limits<blasint>::max()) {
    fail("matmul", "a ", m, " x ", k, " by ", k, " x ", n, " matmul has a dim too large for BLAS; split it");
  }
  const bool host_threads = cpu::blas().openblas_get_num_threads() > 1;
  const int64_t side = std::max(m, n);
  const int64_t fixed = std::min(ceil_div(side, kNarrowestFixedPanel) * batch, kMostFixedPanels);
  const int64_t threads = host_threads ? 1 : timed ? cpu::thread_count() : fixed;
  const int64_t wanted = std::clamp<int64_t>(m * n * k / kTaskSize, 1, ceil_div(threads, batch));
  const int64_t width = ceil_div(ceil_div(side, wanted), kPanelMultiple) * kPanelMultiple;
  const int64_t panels = ceil_div(side, width);
  const int64_t grain = host_threads ? batch : kTaskSize / (m * n * k);
  const auto order = [](const BlasMatrix& matrix) { return matrix.transposed ? CblasTrans : CblasNoTrans; };
  cpu::parallel_for(batch * panels, grain, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t item = task / panels, start = task % panels * width, length = std::min(width, side - start);
      const int64_t row = m > n ? start : 0, column = m > n ? 0 : start;
      const std::lock_guard inside(cpu::blas_guard());
      gemm(CblasRowMajor, order(a), order(b), static_cast<blasint>(m > n ? length : m),
           static_cast<blasint>(m > n ? n : length), static_cast<blasint>(k), T(1),
           a.buffer.as<T>() + item * a.buffer.strides[0] + row * a.buffer.strides[1], static_cast<blasint>(a.leading),
           b.buffer.as<T>() + item * b.buffer.strides[0] + column * b.buffer.strides[2],
           static_cast<blasint>(b.leading), T(accumulate), out.as<T>() + (item * m + row) * n + column,
           static_cast<blasint>(n));
    }
  });
}

}  // namespace

void matmul(CpuStream& stream, const Matmul& operands) {
  const bool accumulates = operands.accumulates();
  if (!accumulates && (cpu::try_few_row_matmul(stream, operands) || cpu::try_half_matmul(stream, operands))) return;
  const DType stored = operands.out.dtype, dtype = wide(stored);
  const BlasMatrix a(stream, operands.a, dtype), b(stream, operands.b, dtype);
  const Scratch widened(stream, dtype == stored ? 0 : numel(operands.out.shape) * itemsize(dtype));
  const Buffer out = dtype == stored ? operands.out : dense_buffer(widened.data(), dtype, operands.out.shape);
  const bool biased = operands.bias != nullptr;
  if (accumulates && dtype != stored) copy(stream, operands.out, out);
  if (biased && !accumulates)
    copy(stream, dense_buffer(const_cast<void*>(operands.bias), operands.a.dtype, {out.shape[2]}), out);
  if (dtype == f32) {
    multiply<float>(cpu::blas().cblas_sgemm, a, b, out, biased, operands.timed);
  } else {
    multiply<double>(cpu::blas().cblas_dgemm, a, b, out, biased, operands.timed);
  }
  if (dtype != stored) copy(stream, out, operands.out);
}

}  // namespace ferry::kernels
