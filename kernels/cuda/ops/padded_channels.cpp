#include "kernels/cuda/ops/padded_channels.h"

#include <algorithm>

#include "kernels/cuda/cudnn/calls.h"
#include "kernels/cuda/device/params/convolution.cuh"
#include "kernels/cuda/runtime/launch.h"
#include "kernels/cuda/runtime/tuning.h"

namespace ferry::kernels::cuda {
namespace {

constexpr int64_t kChannelPack = 8;

/// A weight's output channels are padded too.
Buffer with_padded_channels(const Convolution& convolution, Convolution::Role role) {
  Shape shape = convolution.tensors[role].shape;
  for (std::size_t d = role == Convolution::w ? 0 : 1; d < 2; ++d)
    shape[d] = ceil_div(shape[d], kChannelPack) * kChannelPack;
  return {nullptr, convolution.tensors[role].dtype, shape, dense_strides(shape, /*channels_last=*/true)};
}

bool padding_pays(const Convolution& convolution) {
  const auto suits = [](const Buffer& x) {
    return itemsize(x.dtype) == 2 && x.strides == dense_strides(x.shape, /*channels_last=*/true) &&
           aligned(x.data, 16) && numel(x.shape) < 1 << 28;
  };
  const Shape& weight = convolution.tensors[Convolution::w].shape;
  const int64_t pixels = numel(convolution.tensors[Convolution::y].shape) / weight[0];
  return convolution.taps.groups == 1 && (weight[0] % kChannelPack != 0 || weight[1] % kChannelPack != 0) &&
         std::min(weight[0], weight[1]) >= kChannelPack && weight[2] * weight[3] > 1 &&
         std::ranges::all_of(convolution.tensors, suits) &&
         static_cast<double>(pixels) * static_cast<double>(numel(weight)) >= kWorthTiming;
}

void resize_channels(CudaStream& stream, const Buffer& from, const Buffer& to) {
  constexpr int64_t kResizeThreads = 256;
  const auto pixels = [](const Buffer& x) { return static_cast<std::uint32_t>(numel(x.shape) / x.shape[1]); };
  launch(stream, "ops/resize_matrix.cuh", "resize_matrix",
         {.grid = {ceil_div(numel(to.shape), kResizeThreads * kChannelPack)}, .block = {kResizeThreads}},
         device::ResizeMatrixParams{.from = checked(stream, from.data),
                                    .to = checked(stream, to.data),
                                    .from_rows = pixels(from),
                                    .from_columns = static_cast<std::uint32_t>(from.shape[1]),
                                    .to_rows = pixels(to),
                                    .to_columns = static_cast<std::uint32_t>(to.shape[1])});
}

}  // namespace

bool try_padded_channels(CudaStream& stream, const Convolution& convolution) {
  if (!padding_pays(convolution)) return false;
  Convolution padded = convolution;
  std::array<std::optional<Scratch>, 3> copies;
  for (const auto role : {Convolution::x, Convolution::w, Convolution::y}) {
    Buffer copy = with_padded_channels(convolution, role);
    if (copy.shape == convolution.tensors[role].shape) continue;
    copy.data = copies[role].emplace(stream, numel(copy.shape) * itemsize(copy.dtype)).data();
    if (role != convolution.result) resize_channels(stream, convolution.tensors[role], copy);
    padded.tensors[role] = copy;
  }
  if (!cudnn::convolve(stream, padded)) return false;
  if (const auto role = convolution.result; copies[role])
    resize_channels(stream, padded.tensors[role], convolution.tensors[role]);
  return true;
}

}  // namespace ferry::kernels::cuda
