// Convolution. One primitive computes any of x, w and y from the other two (see kernels/ops/convolution.h). An input's
// gradient is the same primitive solved for that input, with the incoming gradient as the result, to any order.
#include "engine/ops/convolution.h"

#include "engine/autograd/tape.h"
#include "engine/dispatch/axes.h"
#include "engine/dispatch/stages/built_in.h"
#include "kernels/ops/map.h"

namespace ferry {
namespace {

using Role = kernels::Convolution::Role;
using enum Role;

bool is_channels_last(const Tensor& tensor) { return tensor.strides()[1] == 1 && !tensor.is_contiguous(); }

Shape sides_of(const Tensor& tensor) { return {tensor.shape().begin() + 2, tensor.shape().end()}; }

/// What the forward, the data gradient and the weight gradient of one convolution share.
struct Geometry {
  const char* call;
  Taps taps;
  std::array<Shape, 3> sides;         // by role
  std::array<bool, 3> channels_last;  // by role
  bool tf32 = is_tf32_allowed();
};

struct Convolve final : Op {
  Convolve(const Geometry& geometry, Role result) : geometry(geometry), result(result) {}
  Geometry geometry;
  Role result;

  /// The inputs are the other two roles, in order.
  Role role_of(std::size_t input) const { return static_cast<Role>(input + (input >= result ? 1 : 0)); }

  std::string_view kind() const override { return "convolution"; }
  std::string_view name() const override { return geometry.call; }

  Attributes attributes() const override {
    const auto each_dim = [&](int64_t depth, const Sides& sides) {
      return geometry.sides[x].size() == 3 ? Shape{depth, sides[0], sides[1]} : Shape{sides[0], sides[1]};
    };
    Attributes all{{"result", std::array{"input", "weight", "output"}.at(result)},
                   {"size", geometry.sides[result]},
                   {"stride", each_dim(geometry.taps.depth.stride, geometry.taps.stride)},
                   {"padding", each_dim(geometry.taps.depth.padding, geometry.taps.padding)},
                   {"dilation", each_dim(geometry.taps.depth.dilation, geometry.taps.dilation)},
                   {"groups", geometry.taps.groups}};
    if (geometry.tf32) all.emplace_back("tf32", true);
    return all;
  }

  OpClass op_class() const override { return OpClass::matmul; }
  Precision precision() const override { return Precision::reduced; }

  Specs infer(Inputs in) const override {
    if (in[0].dtype() != in[1].dtype()) {
      fail(geometry.call, "the input and the weight are ", in[0].dtype(), " and ", in[1].dtype(),
           "; convert one with .to(", promote_types(in[0].dtype(), in[1].dtype()), ')');
    }
    const Shape &a = in[0].shape(), &b = in[1].shape();
    Shape shape = result == y   ? Shape{a[0], b[0]}
                  : result == w ? Shape{b[1], a[1] / geometry.taps.groups}
                                : Shape{b[0], a[1] * geometry.taps.groups};
    for (const int64_t size : geometry.sides[result]) shape.push_back(size);
    checked_numel(geometry.call, shape);
    return {{geometry.channels_last[result] ? Layout::channels_last(shape) : Layout::row_major(shape), in[0].dtype()}};
  }

  void run(kernels::Stream& stream, Inputs in, Outputs out) const override {
    if (out[0].numel() == 0) return;
    if (in[0].numel() == 0 || in[1].numel() == 0) return fill(stream, kernels::Source::of(0), buffer_of(out[0]));
    kernels::Convolution job{{}, result, geometry.taps, geometry.channels_last[y], is_deterministic(), geometry.tf32};
    job.tensors[result] = buffer_of(out[0]);
    for (const std::size_t input : {0, 1}) job.tensors[role_of(input)] = buffer_of(in[input]);
    if (always_decomposes()) return convolve_by_im2col(stream, job);
    kernels::dispatch(stream, [&](auto& on) { convolve(on, job); });
  }

  Axes axes(Inputs /*in*/, Outputs /*out*/) const override {
    constexpr int64_t kBatch = 0, kWhole = Axes::kWhole;
    const int64_t from = geometry.taps.groups == 1 ? 1 : kWhole, to = geometry.taps.groups == 1 ? 2 : kWhole;
    const auto of = [&](Role role) {
      Shape labels{role == w ? to : kBatch, role == y ? to : from};
      labels.resize(2 + geometry.sides[role].size(), kWhole);
      return labels;
    };
    return {.inputs = {of(role_of(0)), of(role_of(1))}, .outputs = {of(result)}};
  }

  double multiply_adds(Inputs in, Outputs out) const override {
    const auto of = [&](Role role) { return role == result ? out[0] : in[role == role_of(0) ? 0 : 1]; };
    const int64_t terms = of(w).numel() / std::max<int64_t>(of(w).size(0), 1);
    return static_cast<double>(of(y).numel()) * static_cast<double>(terms);
  }

  /// A 1x1 convolution is a matmul with a row for each pixel.
  std::optional<MatmulForm> as_matmul() const override {
    const Taps& taps = geometry.taps;
    const bool pointwise = geometry.sides[w] == Shape{1, 1} && geometry.sides[x] == geometry.sides[y] &&
                           taps.stride == Sides{1, 1} && taps.padding == Sides{0, 0} && taps.groups == 1;
    if (!pointwise || result == w) return std::nullopt;
    return result == y ? MatmulForm{0, 1, 3, 3, 3} : MatmulForm{1, 0, 3, 4, 3};
  }

  Saves saves(const Needs& needs) const override {
    return {.inputs = (needs[0] ? 0b10U : 0U) | (needs[1] ? 0b01U : 0U)};
  }

  Tensors backward(const Backward& pass) const override {
    Tensors grads(2);
    for (const std::size_t input : {0, 1}) {
      if (!pass.needs(input)) continue;
      const Convolve map(geometry, role_of(input));
      const Tensor other = pass.input(1 - input);
      grads[input] = map.role_of(0) == result ? apply(map, {pass.grad(), other}) : apply(map, {other, pass.grad()});
    }
    return grads;
  }
};

/// As in PyTorch, images are channels-last if either argument is.
Geometry geometry_of(const char* call, const Tensor& image, const Tensor& weight, const Taps& taps,
                     const std::array<Shape, 3>& sides) {
  const bool either = is_channels_last(image) || is_channels_last(weight);
  return {call, taps, sides, {either, is_channels_last(weight), either}};
}

}  // namespace

Taps taps_along(const Shape& stride, const Shape& padding, const Shape& dilation, int64_t groups) {
  const auto of_plane = [](const Shape& sizes) { return Sides{sizes[sizes.size() - 2], sizes.back()}; };
  return {of_plane(stride), of_plane(padding), of_plane(dilation), groups,
          stride.size() == 3 ? Taps::Depth{stride[0], padding[0], dilation[0]} : Taps::Depth()};
}

Tensor convolution(const char* call, const Tensor& x, const Tensor& weight, const Taps& taps, const Shape& output) {
  const Geometry geometry = geometry_of(call, x, weight, taps, {sides_of(x), sides_of(weight), output});
  return apply(Convolve(geometry, Role::y), {x, weight});
}

Tensor transposed_convolution(const char* call, const Tensor& y, const Tensor& weight, const Taps& taps,
                              const Shape& output) {
  const Geometry geometry = geometry_of(call, y, weight, taps, {output, sides_of(weight), sides_of(y)});
  return apply(Convolve(geometry, Role::x), {weight, y});
}

}  // namespace ferry
