#include "kernels/cuda/ops/padded_matmul.h"

#include <array>

#include "kernels/cuda/runtime/gpu.h"
#include "kernels/ops/map.h"

namespace ferry::kernels::cuda {
namespace {

constexpr int64_t kAlignedElements = 8;

/// Which of a batch of matrices' two dims is the dense one.
std::size_t dense_dim(const Buffer& matrices) { return matrices.strides[2] == 1 || matrices.strides[1] != 1 ? 2 : 1; }

/// Matrices of at least `rows` x `columns` with `given` in their corner: itself, if it has that size and is aligned.
class PaddedMatrices {
 public:
  PaddedMatrices(const Buffer& given, int64_t rows, int64_t columns) : buffer(given), given_(given) {
    const std::size_t across = 3 - dense_dim(given);
    if (rows == given.shape[1] && columns == given.shape[2] && given.strides[across] % kAlignedElements == 0) return;
    const int64_t pitch = ceil_div(across == 1 ? columns : rows, 8) * 8;
    buffer = {nullptr,
              given.dtype,
              {given.shape[0], rows, columns},
              across == 1 ? Strides{rows * pitch, pitch, 1} : Strides{pitch * columns, 1, pitch}};
  }

  std::size_t copied_bytes() const {
    return buffer.data == given_.data ? 0 : buffer.shape[0] * buffer.strides[0] * itemsize(buffer.dtype);
  }

  /// Takes the memory for a copy. An operand is then copied in, with zeros after the end of its `terms` dim.
  void stage(CudaStream& stream, std::optional<std::size_t> terms) {
    if (copied_bytes() == 0) return;
    buffer.data = memory_.emplace(stream, copied_bytes()).data();
    if (!terms) return;
    copy(stream, given_, corner());
    const int64_t own = given_.shape[*terms];
    fill(stream, Source::of(0), buffer.slice(*terms, own, buffer.shape[*terms] - own));
  }

  void deliver(CudaStream& stream) const {
    if (memory_) copy(stream, corner(), given_);
  }

  Buffer buffer;

 private:
  Buffer corner() const { return buffer.slice(1, 0, given_.shape[1]).slice(2, 0, given_.shape[2]); }

  const Buffer& given_;
  std::optional<Scratch> memory_;
};

/// The rates are shares of the GPU's peaks, measured on an H100.
bool padding_pays(const GpuDescription& gpu, double multiply_adds, std::size_t copied_bytes) {
  constexpr double kAligned = 0.6, kUnaligned = 0.12, kCopying = 0.55, kLaunches = 10;
  const double peak = gpu.sms * gpu.cycles_per_us * gpu.tensor_core_fmas;
  return multiply_adds / peak * (1 / kUnaligned - 1 / kAligned) >
         kLaunches + 2 * static_cast<double>(copied_bytes) / (kCopying * gpu.memory_bytes_per_us);
}

}  // namespace

bool try_padded_matmul(CudaStream& stream, const Matmul& operands) {
  const Buffer &a = operands.a, &b = operands.b, &out = operands.out;
  if (a.dtype != bf16 && a.dtype != f16) return false;
  const auto padded_if = [](bool is_dense, int64_t size) {
    return is_dense && !getenv("TRY_LD") ? ceil_div(size, kAlignedElements) * kAlignedElements : size;
  };
  const int64_t m = padded_if(dense_dim(a) == 1, a.shape[1]), n = padded_if(true, b.shape[2]);
  const int64_t k = padded_if(dense_dim(a) == 2 || dense_dim(b) == 1, a.shape[2]);
  PaddedMatrices left(a, m, k), right(b, k, n), result(out, m, n);
  const std::size_t bytes = left.copied_bytes() + right.copied_bytes() + result.copied_bytes();
  const double multiply_adds = static_cast<double>(numel(out.shape)) * static_cast<double>(k);
  if (bytes == 0 || !padding_pays(stream.gpu().description(), multiply_adds, bytes)) return false;

  left.stage(stream, 2);
  right.stage(stream, 1);
  result.stage(stream, std::nullopt);
  Matmul padded = operands;
  padded.a = left.buffer;
  padded.b = right.buffer;
  padded.out = result.buffer;
  const Shape columns{out.shape[2]};
  const Scratch bias(stream, operands.bias != nullptr && n > columns[0] ? n * itemsize(a.dtype) : 0);
  if (bias.data() != nullptr) {
    padded.bias = bias.data();
    copy(stream, dense_buffer(const_cast<void*>(operands.bias), a.dtype, columns),
         dense_buffer(bias.data(), a.dtype, columns));
  }
  matmul(stream, padded);
  result.deliver(stream);
  return true;
}

}  // namespace ferry::kernels::cuda
