// Pooling and interpolation of [batch, channels, height, width]; the batch dim is optional, and the 1d forms have no
// height. Channels-last inputs give channels-last results and gradients, and gradients repeat to the bit.
#pragma once

#include <ferry/module.h>
#include <ferry/plane_size.h>

#include <cstdint>
#include <optional>

namespace FERRY_PUBLIC ferry {

struct MaxPoolOptions {
  PlaneSize stride = {};  // the kernel's size unless given
  PlaneSize padding = 0;
  PlaneSize dilation = 1;
  bool ceil_mode = false;  // keep a last window that hangs over the edge
};

struct AvgPoolOptions {
  PlaneSize stride = {};  // the kernel's size unless given
  PlaneSize padding = 0;
  bool ceil_mode = false;
  bool count_include_pad = true;
  std::optional<std::int64_t> divisor_override = {};
};

/// The first of equal maxima gets the whole gradient. NaN is the maximum of any window that holds one.
Tensor max_pool1d(const Tensor& x, std::int64_t kernel_size, const MaxPoolOptions& options = {});
Tensor max_pool2d(const Tensor& x, PlaneSize kernel_size, const MaxPoolOptions& options = {});
Tensor avg_pool1d(const Tensor& x, std::int64_t kernel_size, const AvgPoolOptions& options = {});
Tensor avg_pool2d(const Tensor& x, PlaneSize kernel_size, const AvgPoolOptions& options = {});
Tensor adaptive_max_pool1d(const Tensor& x, std::int64_t output_size);
Tensor adaptive_max_pool2d(const Tensor& x, PlaneSize output_size);
Tensor adaptive_avg_pool1d(const Tensor& x, std::int64_t output_size);
Tensor adaptive_avg_pool2d(const Tensor& x, PlaneSize output_size);

enum class Interpolation { nearest, bilinear };

/// Give either the size or the scale factor.
struct InterpolateOptions {
  PlaneSize size = {};
  std::optional<double> scale_factor = {};
  Interpolation mode = Interpolation::nearest;
  bool align_corners = false;  // for bilinear: match the centres of the corner pixels, not their outer edges
};

/// Resizes [batch, channels, height, width]. Under autocast the result is f32.
Tensor interpolate(const Tensor& x, const InterpolateOptions& options);

namespace nn {

struct MaxPool1d : Module {
  explicit MaxPool1d(std::int64_t kernel_size, const MaxPoolOptions& options = {})
      : kernel_size(kernel_size), options(options) {}
  Tensor forward(const Tensor& x) const { return max_pool1d(x, kernel_size, options); }

  std::int64_t kernel_size;
  MaxPoolOptions options;
  FERRY_MEMBERS()
};

struct AvgPool1d : Module {
  explicit AvgPool1d(std::int64_t kernel_size, const AvgPoolOptions& options = {})
      : kernel_size(kernel_size), options(options) {}
  Tensor forward(const Tensor& x) const { return avg_pool1d(x, kernel_size, options); }

  std::int64_t kernel_size;
  AvgPoolOptions options;
  FERRY_MEMBERS()
};

struct AdaptiveMaxPool1d : Module {
  explicit AdaptiveMaxPool1d(std::int64_t output_size) : output_size(output_size) {}
  Tensor forward(const Tensor& x) const { return adaptive_max_pool1d(x, output_size); }

  std::int64_t output_size;
  FERRY_MEMBERS()
};

struct AdaptiveAvgPool1d : Module {
  explicit AdaptiveAvgPool1d(std::int64_t output_size) : output_size(output_size) {}
  Tensor forward(const Tensor& x) const { return adaptive_avg_pool1d(x, output_size); }

  std::int64_t output_size;
  FERRY_MEMBERS()
};

struct MaxPool2d : Module {
  explicit MaxPool2d(PlaneSize kernel_size, const MaxPoolOptions& options = {})
      : kernel_size(kernel_size), options(options) {}
  Tensor forward(const Tensor& x) const { return max_pool2d(x, kernel_size, options); }

  PlaneSize kernel_size;
  MaxPoolOptions options;
  FERRY_MEMBERS()
};

struct AvgPool2d : Module {
  explicit AvgPool2d(PlaneSize kernel_size, const AvgPoolOptions& options = {})
      : kernel_size(kernel_size), options(options) {}
  Tensor forward(const Tensor& x) const { return avg_pool2d(x, kernel_size, options); }

  PlaneSize kernel_size;
  AvgPoolOptions options;
  FERRY_MEMBERS()
};

struct AdaptiveMaxPool2d : Module {
  explicit AdaptiveMaxPool2d(PlaneSize output_size) : output_size(output_size) {}
  Tensor forward(const Tensor& x) const { return adaptive_max_pool2d(x, output_size); }

  PlaneSize output_size;
  FERRY_MEMBERS()
};

struct AdaptiveAvgPool2d : Module {
  explicit AdaptiveAvgPool2d(PlaneSize output_size) : output_size(output_size) {}
  Tensor forward(const Tensor& x) const { return adaptive_avg_pool2d(x, output_size); }

  PlaneSize output_size;
  FERRY_MEMBERS()
};

struct Upsample : Module {
  explicit Upsample(const InterpolateOptions& options) : options(options) {}
  Tensor forward(const Tensor& x) const { return interpolate(x, options); }

  InterpolateOptions options;
  FERRY_MEMBERS()
};

}  // namespace nn
}  // namespace ferry
