// Resizing: checks the arguments, and turns them into a window along each axis.
#include <ferry/precision.h>
#include <ferry/resampling.h>

#include <algorithm>
#include <cmath>

#include "engine/formula/formula.h"
#include "nn/modules/spatial.h"
#include "nn/modules/windows.h"

namespace ferry {
namespace {

constexpr const char* kInterpolate = "interpolate";

/// The spatial dims that a mode is for, or 0 if it only picks or averages pixels and takes any.
int64_t dims_of_mode(Interpolation mode) {
  switch (mode) {
    case Interpolation::linear1d: return 1;
    case Interpolation::bilinear:
    case Interpolation::bicubic: return 2;
    case Interpolation::trilinear: return 3;
    default: return 0;
  }
}

void check_resizing(const Tensor& x, const InterpolateOptions& options) {
  check_floating(kInterpolate, x);
  const int64_t dims = x.dim() - 2, wanted = dims_of_mode(options.mode);
  if (dims < 1 || dims > 3) {
    fail(kInterpolate, "the input has shape ", x.shape(), "; it must be [batch, channels] and 1 to 3 more dims");
  }
  if (wanted != 0 && wanted != dims) {
    fail(kInterpolate, "the input has shape ", x.shape(), " and the mode is for ", layout_in_words(wanted), "; use ",
         std::array{"linear1d (\"linear\" in C)", "bilinear or bicubic", "trilinear"}.at(dims - 1));
  }
  const std::array given{options.size.has_value(), options.scale_factor.has_value(), !options.scale_factors.empty()};
  if (std::count(given.begin(), given.end(), true) != 1) {
    fail(kInterpolate, "give exactly one of size, scale_factor and scale_factors");
  }
  if (given[2] && std::ssize(options.scale_factors) != dims) {
    fail(kInterpolate, "there are ", options.scale_factors.size(), " scale factors for an input of shape ", x.shape(),
         "; give one for each dim after the channels");
  }
  if (options.align_corners && wanted == 0) {
    fail(kInterpolate, "align_corners has no meaning for nearest and area; use a linear mode or drop it");
  }
  if (options.antialias && wanted != 2) fail(kInterpolate, "antialias needs bilinear or bicubic; use one or drop it");
}

/// Output i of each axis lies at the input's position scale * i + shift.
std::vector<Axis> resized_axes(const Tensor& x, const InterpolateOptions& options) {
  std::vector<Axis> axes = spatial_axes(kInterpolate, x, x.dim() - 2);
  const Shape sizes = per_spatial_dim(kInterpolate, "the size", options.size, x.dim() - 2);
  for (std::size_t d = 0; d < axes.size(); ++d) {
    Axis& axis = axes[d];
    const std::optional<double> factor =
        options.scale_factors.empty() ? options.scale_factor : options.scale_factors[d];
    if (factor) {
      const double outputs = std::floor(axis.inputs * *factor);
      if (!(outputs >= 1 && outputs <= kLargestPlane)) {
        fail(kInterpolate, "a scale factor of ", *factor, " takes a size of ", axis.inputs, " to ", outputs,
             "; the result must be from 1 to 2^29");
      }
      axis.outputs = static_cast<int>(outputs);
    } else {
      axis.outputs = checked_extent(kInterpolate, "the size", sizes[d]);
    }
    if (axis.outputs == axis.inputs) continue;
    if (options.align_corners) {
      axis.scale = axis.outputs > 1 ? (axis.inputs - 1.0) / (axis.outputs - 1) : 0;
    } else {
      axis.scale = factor && !options.recompute_scale_factor ? 1 / *factor : 1.0 * axis.inputs / axis.outputs;
    }
    if (dims_of_mode(options.mode) != 0 && (!options.align_corners || options.antialias))
      axis.shift = (axis.scale - 1) / 2;
  }
  return axes;
}

Window window_of(const InterpolateOptions& options) {
  switch (options.mode) {
    case Interpolation::nearest: return Window::nearest;
    case Interpolation::nearest_exact: return Window::nearest_exact;
    case Interpolation::area: return Window::adaptive;
    case Interpolation::bicubic: return options.antialias ? Window::antialiased_cubic : Window::cubic;
    default: return options.antialias ? Window::antialiased_linear : Window::linear;
  }
}

}  // namespace

Tensor interpolate(const Tensor& x, const InterpolateOptions& options) {
  check_resizing(x, options);
  const std::vector<Axis> axes = resized_axes(x, options);
  const Tensor input = autocast_dtype() ? x.to(wide(x.dtype())) : x;
  return reduce_windows(kInterpolate, WindowReduction::sum, window_of(options), axes, input)
      .first.to(memory_format_of(x));
}

}  // namespace ferry
