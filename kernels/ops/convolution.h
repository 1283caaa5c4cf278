// A convolution ties three tensors together: the sum of y * conv(x, w) is linear in each. Its derivative by any one
// of them is a bilinear map of the other two: the convolution itself, its data gradient and its weight gradient.
#pragma once

#include <array>
#include <compare>
#include <functional>
#include <optional>

#include "kernels/runtime/backend.h"
#include "kernels/runtime/buffer.h"

namespace ferry::kernels {

/// Along the height, then along the width.
using Sides = std::array<int64_t, 2>;

/// Output position o and tap t meet at input position o * stride - padding + t * dilation.
struct Taps {
  Sides stride, padding, dilation;
  int64_t groups;

  /// Of a volume.
  struct Depth {
    int64_t stride = 1, padding = 0, dilation = 1;

    auto operator<=>(const Depth&) const = default;
  } depth = {};

  auto operator<=>(const Taps&) const = default;
};

struct Convolution {
  /// x is [batch, in, height, width], w [out, in / groups, height, width] and y [batch, out, height, width].
  /// Volumes have a depth before the height.
  enum Role { x, w, y };

  std::array<Buffer, 3> tensors;  // by role; in any layout; no size is zero
  Role result;                    // the one that is written
  Taps taps;
  bool channels_last = false;  // the layout to work in, where there is a choice
  bool deterministic = false;
  bool tf32 = false;  // whether cuDNN may round f32 operands to TF32

  /// Of the two tensors that are read. The result has that dtype or its wide form.
  DType dtype() const { return tensors[result == x ? w : x].dtype; }

  /// Whether it writes f32 from half tensors, as a rank does for its term of a sum.
  bool widens() const { return tensors[result].dtype != dtype(); }

  bool is_of_volumes() const { return tensors[x].shape.size() == 5; }
};

/// By cuDNN if it takes the problem, else as `convolve_by_im2col`.
void convolve(CpuStream& stream, const Convolution& convolution);
void convolve(CudaStream& stream, const Convolution& convolution);

/// Takes every problem on every device, and repeats to the bit.
void convolve_by_im2col(Stream& stream, const Convolution& convolution);

/// A convolution of volumes, as the sum of one of planes for each tap and each output in depth.
void convolve_by_planes(Stream& stream, const Convolution& convolution,
                        const std::function<void(const Convolution&)>& convolve_planes);

/// Of a dense tensor whose dim 1 is its channels.
Strides dense_strides(const Shape& shape, bool channels_last);

/// A convolution's tensors as a kernel needs them: dense, aligned, and in one dtype and layout. Others are copied.
/// A wide result stays wide.
class StagedTensors {
 public:
  static constexpr int64_t kAlignment = 32;

  StagedTensors(Stream& stream, const Convolution& convolution, DType dtype, bool channels_last);

  const Buffer& operator[](std::size_t role) const { return buffers_[role]; }

  /// Brings the result to where it was asked for.
  void deliver() const;

 private:
  Stream& stream_;
  const Convolution& convolution_;
  std::array<Buffer, 3> buffers_;
  std::array<std::optional<Scratch>, 3> copies_;
};

/// The windows of a dense channels-last x that some of y's lines see, as matrices [groups, pixels, taps * channels].
/// Lines are numbered through the whole batch.
struct Patches {
  Taps taps;
  Sides image, kernel, output;
  int64_t channels;                // in a group
  int64_t first_line, end_line;    // of y
  int64_t first_input, end_input;  // the lines of x that they reach

  int64_t pixels() const { return (end_line - first_line) * output[1]; }
  int64_t length() const { return kernel[0] * kernel[1] * channels; }
};

/// Copies the windows out of x. On a CPU they are f32 or f64.
void unfold(CpuStream& stream, const Patches& patches, const Buffer& x, void* matrices);
void unfold(CudaStream& stream, const Patches& patches, const Buffer& x, void* matrices);

/// The transpose of that: adds the windows into x.
void fold(CpuStream& stream, const Patches& patches, const void* matrices, const Buffer& x);
void fold(CudaStream& stream, const Patches& patches, const void* matrices, const Buffer& x);

}  // namespace ferry::kernels
