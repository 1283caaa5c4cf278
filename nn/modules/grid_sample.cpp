// Spatial transformers: Jaderberg et al., "Spatial Transformer Networks" (2015). Each coordinate of a point names a few
// pixels along its dim, with weights. Their outer product gives the point's taps, which one weighted gather adds up.
#include <ferry/create.h>
#include <ferry/resampling.h>

#include <array>
#include <mutex>
#include <optional>

#include "engine/formula/formula.h"
#include "engine/ops/pool.h"
#include "engine/ops/weighted_gather.h"
#include "nn/modules/spatial.h"

namespace ferry {
namespace {

constexpr const char* kGridSample = "grid_sample";

int64_t taps_of_dim(Interpolation mode) {
  return mode == Interpolation::nearest ? 1 : mode == Interpolation::bicubic ? 4 : 2;
}

/// Brings a position into a dim of `size` pixels, unless the padding is zeros. What is clipped has no gradient.
Expr fold_into_image(Expr at, Expr size, const GridSampleOptions& options) {
  const Expr last = size - 1;
  const auto clip = [&](Expr p) { return where(p <= 0, 0, where(p >= last, last, p)); };
  if (options.padding_mode == GridPadding::zeros) return at;
  if (options.padding_mode == GridPadding::border) return clip(at);
  const double margin = options.align_corners ? 0 : 0.5;
  const Expr span = last + 2 * margin, phase = remainder(at + margin, 2 * span);
  return where(span == 0, 0, clip(where(phase < span, phase, 2 * span - phase) - margin));
}

/// As scalar::cubic_weight, with a derivative.
Expr cubic_filter(Expr distance) {
  constexpr double kA = scalar::kCubicSlope;
  const Expr near = ((kA + 2) * distance - (kA + 3)) * square(distance) + 1;
  return where(distance < 1, near, kA * (((distance - 5) * distance + 8) * distance - 4));
}

struct GridTap {
  Expr pixel, weight;
};

/// Tap `number` of a coordinate. One outside the image, or at NaN, has the weight 0.
GridTap tap_along(Expr coordinate, Expr number, Expr size, const GridSampleOptions& options) {
  const Expr unfolded =
      options.align_corners ? (coordinate + 1) * 0.5 * (size - 1) : (coordinate + 1) * 0.5 * size - 0.5;
  const bool is_cubic = options.mode == Interpolation::bicubic;  // as in PyTorch, that pads each tap and not the point
  const Expr at = is_cubic ? unfolded : fold_into_image(unfolded, size, options);
  const Expr tap = floor(at) + number - (is_cubic ? 1 : 0);
  const Expr gap = where(tap <= at, at - tap, tap - at);  // unlike abs, it has a slope where a point lies on a pixel
  const auto [pixel, weight] = options.mode == Interpolation::nearest ? GridTap{round(at), 1}
                               : is_cubic ? GridTap{fold_into_image(tap, size, options), cubic_filter(gap)}
                                          : GridTap{tap, 1 - gap};
  const Expr within = logical_and(pixel >= 0, pixel < size);
  return {where(within, pixel, 0), where(within, weight, 0)};
}

/// From a coordinate, a tap's number and a size for each dim, to the tap's row-major pixel and its weight.
const Formula& taps_formula(int64_t dims, const GridSampleOptions& options) {
  struct Made {
    std::once_flag once;
    std::optional<Formula> formula;
  };
  static std::array<Made, std::size_t{2} * 3 * 3 * 2> known;  // by dims, taps, padding and align_corners
  const int padding = options.padding_mode == GridPadding::zeros    ? 0
                      : options.padding_mode == GridPadding::border ? 1
                                                                    : 2;
  Made& own =
      known.at((((dims - 2) * 3 + taps_of_dim(options.mode) / 2) * 3 + padding) * 2 + (options.align_corners ? 1 : 0));
  const auto math = [&](const Exprs& in) {
    GridTap all = tap_along(in[0], in[1], in[2], options);
    for (std::size_t i = 3; i < in.size(); i += 3) {
      const GridTap next = tap_along(in[i], in[i + 1], in[i + 2], options);
      all = {all.pixel * in[i + 2] + next.pixel, all.weight * next.weight};
    }
    return Exprs{all.pixel, all.weight};
  };
  std::call_once(own.once, [&] { own.formula.emplace(kGridSample, Result::floating, 3 * dims, math); });
  return own.formula.value();
}

void check_grid(const Tensor& x, const Tensor& grid, Interpolation mode) {
  check_same_device(kGridSample, {x, grid});
  for (const Tensor& tensor : {x, grid}) check_floating(kGridSample, tensor);
  const int64_t dims = x.dim() - 2;
  if (dims < 2 || dims > 3 || grid.dim() != x.dim() || grid.size(0) != x.size(0) || grid.size(-1) != dims) {
    fail(kGridSample, "the input has shape ", x.shape(), " and the grid ", grid.shape(), "; they must be ",
         layout_in_words(2), " and [batch, rows, columns, 2], or have a depth too and points of 3");
  }
  for (int64_t dim = 2; dim < x.dim(); ++dim) {
    if (x.size(dim) == 0) fail(kGridSample, "the input has shape ", x.shape(), "; it must have pixels");
  }
  if (mode != Interpolation::bilinear && mode != Interpolation::nearest &&
      mode != (dims == 2 ? Interpolation::bicubic : Interpolation::trilinear)) {
    fail(kGridSample, "the mode does not suit an input of shape ", x.shape(),
         "; use bilinear, nearest, or for an image bicubic");
  }
}

}  // namespace

Tensor grid_sample(const Tensor& x, const Tensor& grid, const GridSampleOptions& options) {
  check_grid(x, grid, options.mode);
  const int64_t dims = x.dim() - 2;
  const DType dtype = wide(promote_types(x.dtype(), grid.dtype()));
  const Tensor table = flatten(wide(x.dtype()) == dtype ? x : x.to(dtype), 2);
  const Tensor points = flatten(options.mode == Interpolation::nearest ? grid.detach() : grid, 1, -2).to(dtype);
  Shape taps(dims + 2, taps_of_dim(options.mode)), spaced(dims + 3, 1);  // [batch, taps of each dim, points]
  taps.front() = spaced.front() = x.size(0);
  taps.back() = spaced[dims + 1] = points.size(1);
  spaced.back() = dims;
  const std::vector<Tensor> coordinates = unbind(reshape(points, spaced), -1);
  Arguments arguments;
  for (int64_t d = 0; d < dims; ++d) {  // a point's first coordinate is for the last dim
    arguments.push_back(coordinates[dims - 1 - d]);
    arguments.push_back(Argument::position(taps, d + 1));
    arguments.push_back(x.size(2 + d));
  }
  const bool too_long_for_f32 = table.size(2) > int64_t{1} << 24;
  const Tensors found = taps_formula(dims, options)
                            .bind(arguments)
                            .computed_in(too_long_for_f32 ? f64 : dtype)
                            .as({i64, dtype})
                            .laid_out(Layout::row_major(taps))
                            .run_all();
  const WeightedTaps all{kGridSample, flatten(found[0], 1, -2), flatten(found[1], 1, -2)};
  return unflatten(all.sum(table, autocast_dtype() ? wide(x.dtype()) : x.dtype()), 2,
                   Shape(grid.shape().begin() + 1, grid.shape().end() - 1));
}

Tensor affine_grid(const Tensor& theta, const Shape& size, bool align_corners) {
  const char* call = "affine_grid";
  check_floating(call, theta);
  const int64_t dims = std::ssize(size) - 2;
  if (dims < 2 || dims > 3 || theta.shape() != Shape{size[0], dims, dims + 1}) {
    fail(call, "theta has shape ", theta.shape(), " and the size is ", size, "; they must be [batch, 2, 3] and ",
         layout_in_words(2), ", or [batch, 3, 4] and ", layout_in_words(3));
  }
  checked_numel(call, size);
  Shape columns(size.size(), 1);  // each column of theta broadcasts over the grid
  columns.front() = size[0];
  columns.back() = dims;
  const Tensor matrix = theta.to(wide(theta.dtype()));
  Tensor grid = reshape(select(matrix, 2, dims), columns);
  for (int64_t d = 0; d < dims; ++d) {
    const int64_t pixels = size[2 + d];
    const double end = pixels <= 1 ? 0 : align_corners ? 1 : 1 - 1 / static_cast<double>(pixels);
    Shape line(dims + 1 - d, 1);
    line[0] = pixels;
    const Tensor centres = reshape(linspace(-end, end, pixels, {matrix.dtype(), theta.device()}), line);
    grid = grid + centres * reshape(select(matrix, 2, dims - 1 - d), columns);
  }
  return grid.to(theta.dtype());
}

}  // namespace ferry
