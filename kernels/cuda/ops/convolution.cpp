#include "kernels/ops/convolution.h"

#include <algorithm>

#include "kernels/cuda/cudnn/calls.h"
#include "kernels/cuda/device/params/convolution.cuh"
#include "kernels/cuda/ops/depthwise.h"
#include "kernels/cuda/ops/padded_channels.h"
#include "kernels/cuda/runtime/launch.h"

namespace ferry::kernels {
namespace {

constexpr int64_t kThreads = 256;

void launch_patches(CudaStream& stream, const char* kernel, std::string_view element, const Patches& patches,
                    const void* from, void* to, int64_t count) {
  const Taps& taps = patches.taps;
  cuda::launch(stream, "ops/im2col.cuh", cuda::instance(kernel, element),
               {.grid = {ceil_div(count, kThreads)}, .block = {kThreads}},
               device::Im2colParams{.from = cuda::checked(stream, from),
                                    .to = cuda::checked(stream, to),
                                    .count = count,
                                    .stride = {taps.stride[0], taps.stride[1]},
                                    .padding = {taps.padding[0], taps.padding[1]},
                                    .dilation = {taps.dilation[0], taps.dilation[1]},
                                    .groups = taps.groups,
                                    .image = {patches.image[0], patches.image[1]},
                                    .kernel = {patches.kernel[0], patches.kernel[1]},
                                    .output = {patches.output[0], patches.output[1]},
                                    .channels = patches.channels,
                                    .first_line = patches.first_line,
                                    .end_line = patches.end_line,
                                    .first_input = patches.first_input});
}

/// False if cuDNN is wanted and refuses. Its engines for a wide weight gradient are several times slower than matmuls.
bool convolve_by_library(CudaStream& stream, const Convolution& convolution) {
  const bool by_matmuls = convolution.result == Convolution::w && convolution.widens() && convolution.taps.groups == 1;
  if (by_matmuls) convolve_by_im2col(stream, convolution);
  return by_matmuls || cudnn::convolve(stream, convolution);
}

/// cuDNN pads an image's few channels to 8, and is slow on them even so. Blocks of its pixels, taken as the channels of
/// one, make the same convolution with stride 1 and fewer taps. Along each side a block is the whole kernel if there is
/// room for it, and otherwise one stride, for which the kernel is padded with zeros.
class Blocked {
 public:
  explicit Blocked(const Convolution& convolution) : original_(convolution), block_(convolution.taps.stride) {
    constexpr int64_t kDeepest = 64;
    const Shape& weight = convolution.tensors[w].shape;
    for (const std::size_t side : {1, 0}) {
      const int64_t taps = weight[2 + side];
      if (taps < block_[side] || weight[1] * taps * block_[1 - side] <= kDeepest) block_[side] = taps;
      kernel_[side] = ceil_div(taps, block_[side]);
    }
    depth_ = ceil_div(weight[1] * block_[0] * block_[1], 16) * 16;
  }

  bool pays() const {
    const Buffer& image = original_.tensors[x];
    const auto reach = [](const Buffer& buffer) { return make_loop(buffer.shape, {&buffer}); };
    const Loop image_reach = reach(image), weight_reach = reach(original_.tensors[w]);
    const bool on_tensor_cores = image.dtype == f32 ? original_.tf32 : image.dtype != f64;
    return original_.channels_last && on_tensor_cores && image.shape[1] < 8 && original_.taps.groups == 1 &&
           original_.taps.dilation == Sides{1, 1} && block_ != Sides{1, 1} &&
           std::max(numel(shape_of(x)), numel(shape_of(w))) < int64_t{1} << 31 &&
           cuda::index_type({&image_reach, &weight_reach}) == std::string_view("i32");
  }

  bool run(CudaStream& stream) const {
    const Scratch image(stream, numel(shape_of(x)) * itemsize(original_.tensors[x].dtype)),
        weight(stream, numel(shape_of(w)) * itemsize(original_.tensors[w].dtype));
    Convolution blocked = original_;
    blocked.taps = {.stride = {1, 1}, .padding = {0, 0}, .dilation = {1, 1}, .groups = 1};
    for (const auto role : {x, w}) {
      const Shape shape = shape_of(role);
      const DType dtype = original_.tensors[role].dtype;
      blocked.tensors[role] = {(role == x ? image : weight).data(), dtype, shape,
                               dense_strides(shape, /*channels_last=*/true)};
      const int64_t threads = shape[0] * shape[2] * ceil_div(shape[3], 4) * depth_ / 8;
      if (role != original_.result) move(stream, "to_blocks", role, blocked.tensors[role], threads);
    }
    if (!convolve_by_library(stream, blocked)) return false;
    if (const auto role = original_.result; role != y) {
      const Shape& shape = original_.tensors[role].shape;
      move(stream, "from_blocks", role, blocked.tensors[role], numel(shape) / shape[1]);
    }
    return true;
  }

 private:
  using enum Convolution::Role;

  Shape shape_of(Convolution::Role role) const {
    const auto side = [&](std::size_t i) {
      return kernel_[i] + (role == x ? original_.tensors[y].shape[2 + i] - 1 : 0);
    };
    return {original_.tensors[role].shape[0], depth_, side(0), side(1)};
  }

  void move(CudaStream& stream, const char* kernel, Convolution::Role role, const Buffer& blocks,
            int64_t threads) const {
    const Buffer& plain = original_.tensors[role];
    const Sides &stride = original_.taps.stride, padding = role == x ? original_.taps.padding : Sides{};
    const auto entry = cuda::instance(kernel, plain.dtype, plain.shape[1], block_[0], block_[1], depth_);
    cuda::launch(stream, "ops/space_to_depth.cuh", entry, {.grid = {ceil_div(threads, kThreads)}, .block = {kThreads}},
                 device::SpaceToDepthParams{
                     .image = cuda::checked(stream, plain.data),
                     .blocks = cuda::checked(stream, blocks.data),
                     .batch = plain.shape[0],
                     .height = plain.shape[2],
                     .width = plain.shape[3],
                     .image_strides = {plain.strides[0], plain.strides[1], plain.strides[2], plain.strides[3]},
                     .stride = {stride[0], stride[1]},
                     .padding = {padding[0], padding[1]},
                     .rows = blocks.shape[2],
                     .columns = blocks.shape[3]});
  }

  const Convolution& original_;
  Sides block_, kernel_ = {};
  int64_t depth_ = 0;
};

}  // namespace

void unfold(CudaStream& stream, const Patches& patches, const Buffer& x, void* matrices) {
  const auto pack = static_cast<int64_t>(16 / itemsize(x.dtype));  // a thread copies 16 bytes if it can
  const bool in_packs = patches.channels % pack == 0;
  Patches copied = patches;
  if (in_packs) copied.channels /= pack;
  launch_patches(stream, "unfold", in_packs ? "uint4" : to_string(x.dtype), copied, x.data, matrices,
                 copied.taps.groups * copied.pixels() * copied.length());
}

void fold(CudaStream& stream, const Patches& patches, const void* matrices, const Buffer& x) {
  launch_patches(stream, "fold_patches", to_string(x.dtype), patches, matrices, x.data,
                 (patches.end_input - patches.first_input) * x.shape[3] * x.shape[1]);
}

void convolve(CudaStream& stream, const Convolution& convolution) {
  if (convolution.is_of_volumes()) {
    if (cudnn::convolve(stream, convolution)) return;
    return convolve_by_planes(stream, convolution, [&](const Convolution& planes) { convolve(stream, planes); });
  }
  if (cuda::try_depthwise(stream, convolution)) return;
  if (const Blocked blocked(convolution); blocked.pays() && blocked.run(stream)) return;
  if (cuda::try_padded_channels(stream, convolution) || convolve_by_library(stream, convolution)) return;
  cudnn::warn_of_fallback("a convolution runs without cuDNN, which is slower");
  convolve_by_im2col(stream, convolution);
}

}  // namespace ferry::kernels
