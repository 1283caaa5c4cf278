// Convolution as matmuls. With channels last and x unfolded into patches P, a group's three maps are
//   y = P w^T,   w = y^T P,   and P = y w, folded back into x.
// Patches are made for a band of lines at a time, which bounds their memory. Half types go through f32, except for
// a wide w on a GPU, which the tensor cores make straight from them.
#include "kernels/ops/convolution.h"

#include <algorithm>
#include <cstdint>
#include <utility>

#include "kernels/ops/map.h"
#include "kernels/ops/matmul.h"
#include "kernels/runtime/dispatch.h"
#include "kernels/support/immortal.h"

namespace ferry::kernels {
namespace {

using enum Convolution::Role;

constexpr int64_t kCpuBandElements = 2 << 20, kGpuBandBytes = 64 << 20;

Buffer plane_at(const Buffer& volumes, int64_t depth) {
  Buffer plane = volumes.slice(2, depth, 1);
  plane.shape.erase(plane.shape.begin() + 2);
  plane.strides.erase(plane.strides.begin() + 2);
  return plane;
}

bool serves_as(const Buffer& given, const Buffer& wanted) {
  for (std::size_t d = 0; d < given.shape.size(); ++d) {
    if (given.shape[d] != 1 && given.strides[d] != wanted.strides[d]) return false;
  }
  return given.dtype == wanted.dtype && reinterpret_cast<std::uintptr_t>(given.data) % StagedTensors::kAlignment == 0;
}

Buffer transposed(Buffer matrices) {
  std::swap(matrices.shape[1], matrices.shape[2]);
  std::swap(matrices.strides[1], matrices.strides[2]);
  return matrices;
}

void add_into(Stream& stream, const Buffer& term, const Buffer& total) {
  static const ScalarProgram& sum = immortal<ScalarProgram>(ScalarProgram(2, {{Function::add, {0, 1}}}, {2}));
  const Mapping mapping{&sum, total.dtype, total.shape, {{.buffer = total}, {.buffer = term}}, {total}};
  dispatch(stream, [&](auto& on) { map(on, mapping); });
}

/// The patches of y's lines from `first` up to `end`.
Patches band(const StagedTensors& tensors, const Taps& taps, int64_t first, int64_t end) {
  const auto sides = [&](std::size_t role) { return Sides{tensors[role].shape[2], tensors[role].shape[3]}; };
  const int64_t height = sides(x)[0], lines = sides(y)[0];
  const auto input_line = [&](int64_t line, int64_t down) {
    return line / lines * height +
           std::clamp<int64_t>(line % lines * taps.stride[0] - taps.padding[0] + down, 0, height);
  };
  return {.taps = taps,
          .image = sides(x),
          .kernel = sides(w),
          .output = sides(y),
          .channels = tensors[w].shape[1],
          .first_line = first,
          .end_line = end,
          .first_input = input_line(first, 0),
          .end_input = input_line(end - 1, (sides(w)[0] - 1) * taps.dilation[0] + 1)};
}

/// Whether x is its own matrix of patches, so that it need not be unfolded.
bool is_pointwise(const StagedTensors& tensors, Convolution::Role result, const Taps& taps) {
  const auto has_same_side = [&](std::size_t dim) {
    return tensors[w].shape[dim] == 1 && tensors[x].shape[dim] == tensors[y].shape[dim];
  };
  return result == w && has_same_side(2) && has_same_side(3) && taps.stride == Sides{1, 1} &&
         taps.padding == Sides{0, 0} && taps.groups == 1;
}

void convolve_band(Stream& stream, const StagedTensors& tensors, Convolution::Role result, const Patches& patches) {
  const DType dtype = tensors[x].dtype;
  const int64_t groups = patches.taps.groups, outputs = tensors[w].shape[0] / groups;
  const bool pointwise = is_pointwise(tensors, result, patches.taps);
  const Scratch memory(stream, pointwise ? 0 : groups * patches.pixels() * patches.length() * itemsize(dtype));
  const Buffer windows =
      dense_buffer(pointwise ? tensors[x].data : memory.data(), dtype, {groups, patches.pixels(), patches.length()});
  const Buffer weights = dense_buffer(tensors[w].data, tensors[w].dtype, {groups, outputs, patches.length()});
  const Buffer pixels{tensors[y].at(patches.first_line * patches.output[1] * groups * outputs),
                      dtype,
                      {groups, patches.pixels(), outputs},
                      {outputs, groups * outputs, 1}};

  dispatch(stream, [&](auto& on) {
    if (result == x) {
      matmul(on, {pixels, weights, windows});
      return fold(on, patches, windows.data, tensors[x]);
    }
    if (!pointwise) unfold(on, patches, tensors[x], windows.data);
    // A matmul's result is written densely, over what was there.
    const Buffer& target = result == y ? pixels : weights;
    const bool direct = result == y ? groups == 1 : patches.first_line == 0;
    const Scratch spare(stream, direct ? 0 : numel(target.shape) * itemsize(target.dtype));
    const Buffer written = dense_buffer(direct ? target.data : spare.data(), target.dtype, target.shape);
    matmul(on,
           result == y ? Matmul{windows, transposed(weights), written} : Matmul{transposed(pixels), windows, written});
    if (!direct) result == y ? copy(stream, written, target) : add_into(stream, written, target);
  });
}

}  // namespace

Strides dense_strides(const Shape& shape, bool channels_last) {
  if (!channels_last) return row_major(shape);
  Strides strides(shape.size(), 1);
  int64_t stride = shape[1];
  for (std::size_t d = shape.size() - 1; d > 1; --d) strides[d] = std::exchange(stride, stride * shape[d]);
  strides[0] = stride;
  return strides;
}

StagedTensors::StagedTensors(Stream& stream, const Convolution& convolution, DType dtype, bool channels_last)
    : stream_(stream), convolution_(convolution) {
  for (const auto role : {x, w, y}) {
    const Buffer& given = convolution.tensors[role];
    const DType own = role == convolution.result && given.dtype == wide(dtype) ? given.dtype : dtype;
    Buffer& staged = buffers_[role] = {given.data, own, given.shape, dense_strides(given.shape, channels_last)};
    if (serves_as(given, staged)) continue;
    staged.data = copies_[role].emplace(stream, numel(given.shape) * itemsize(own)).data();
    if (role != convolution.result) copy(stream, given, staged);
  }
}

void StagedTensors::deliver() const {
  const auto role = convolution_.result;
  if (copies_[role]) copy(stream_, buffers_[role], convolution_.tensors[role]);
}

void convolve_by_planes(Stream& stream, const Convolution& convolution,
                        const std::function<void(const Convolution&)>& convolve_planes) {
  const auto& tensors = convolution.tensors;
  const auto role = convolution.result;
  const Shape &shape = tensors[role].shape, plane = plane_at(tensors[role], 0).shape;
  const DType dtype = wide(convolution.dtype());
  const Scratch of_total(stream, numel(shape) * itemsize(dtype)), of_term(stream, numel(plane) * itemsize(dtype));
  const Buffer total{of_total.data(), dtype, shape, dense_strides(shape, true)};
  const Buffer term{of_term.data(), dtype, plane, dense_strides(plane, true)};
  fill(stream, Source::of(0), total);
  const Taps::Depth& depth = convolution.taps.depth;
  Convolution planes = convolution;
  planes.taps.depth = {};
  for (int64_t output = 0; output < tensors[y].shape[2]; ++output) {
    for (int64_t tap = 0; tap < tensors[w].shape[2]; ++tap) {
      const std::array at{output * depth.stride - depth.padding + tap * depth.dilation, tap, output};  // by role
      if (at[x] < 0 || at[x] >= tensors[x].shape[2]) continue;
      for (const auto each : {x, w, y}) planes.tensors[each] = each == role ? term : plane_at(tensors[each], at[each]);
      convolve_planes(planes);
      add_into(stream, term, plane_at(total, at[role]));
    }
  }
  copy(stream, total, tensors[role]);
}

void convolve_by_im2col(Stream& stream, const Convolution& convolution) {
  if (convolution.is_of_volumes())
    return convolve_by_planes(stream, convolution,
                              [&](const Convolution& planes) { convolve_by_im2col(stream, planes); });
  const bool on_gpu = stream.backend().is_cuda(),
             stays_half = on_gpu && convolution.result == w && convolution.widens();
  const DType dtype = stays_half ? convolution.dtype() : wide(convolution.dtype());
  const StagedTensors tensors(stream, convolution, dtype, true);
  const int64_t lines = tensors[y].shape[0] * tensors[y].shape[2];
  const int64_t line_elements = tensors[y].shape[3] * tensors[x].shape[1] * tensors[w].shape[2] * tensors[w].shape[3];
  const int64_t band_elements = on_gpu ? kGpuBandBytes / static_cast<int64_t>(itemsize(dtype)) : kCpuBandElements;
  const int64_t step =
      is_pointwise(tensors, convolution.result, convolution.taps) ? lines : ceil_div(band_elements, line_elements);
  if (convolution.result == x) fill(stream, Source::of(0), tensors[x]);
  for (int64_t first = 0; first < lines; first += step) {
    convolve_band(stream, tensors, convolution.result,
                  band(tensors, convolution.taps, first, std::min(first + step, lines)));
  }
  tensors.deliver();
}

}  // namespace ferry::kernels
