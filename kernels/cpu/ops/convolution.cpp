// Convolution as im2col and a matmul (Chellapilla, Puri and Simard, "High Performance Convolutional Neural Networks for
// Document Processing", 2006). `convolve_by_im2col` drives it; this file has the two copies, on channels-last images.
// 1. unfold (im2col) copies each output pixel's patch of the input into a row of a matrix, with zeros for padding.
// 2. fold (col2im), its transpose, adds those rows back into the image.
// Both move contiguous runs of channels. Each thread owns the image rows that it writes, so sums are deterministic.
#include "kernels/ops/convolution.h"

#include <algorithm>

#include "kernels/cpu/onednn/calls.h"
#include "kernels/cpu/runtime/threads.h"

namespace ferry::kernels {
namespace {

/// For one line of y and one row of taps, calls `visit(offset in the matrices, offset in x's line, count)` on each run
/// of elements that lies inside the line.
template <class Visit>
void for_each_run(const Patches& p, int64_t line, int64_t tap_row, const Visit& visit) {
  const int64_t groups = p.taps.groups, gap = p.taps.dilation[1];
  const bool adjacent = groups == 1 && gap == 1;  // then a row of taps is one run
  for (int64_t column = 0; column < p.output[1]; ++column) {
    const int64_t left = column * p.taps.stride[1] - p.taps.padding[1];
    const int64_t first = left >= 0 ? 0 : ceil_div(-left, gap);
    const int64_t end = left + (p.kernel[1] - 1) * gap < p.image[1] ? p.kernel[1] : ceil_div(p.image[1] - left, gap);
    const int64_t pixel = (line - p.first_line) * p.output[1] + column, taps = adjacent ? end - first : 1;
    for (int64_t tap = first; tap < end; tap += taps) {
      for (int64_t group = 0; group < groups; ++group) {
        visit((group * p.pixels() + pixel) * p.length() + (tap_row * p.kernel[1] + tap) * p.channels,
              ((left + tap * gap) * groups + group) * p.channels, taps * p.channels);
      }
    }
  }
}

int64_t lines_in_a_task(const Patches& p) { return cpu::kGrain / (p.output[1] * p.taps.groups * p.length()); }

template <class T>
void unfold_lines(const Patches& p, const T* x, T* matrices) {
  cpu::parallel_for(p.end_line - p.first_line, lines_in_a_task(p), [&](int64_t begin, int64_t end) {
    for (int64_t line = p.first_line + begin; line < p.first_line + end; ++line) {
      for (int64_t group = 0; group < p.taps.groups; ++group) {
        const int64_t pixel = group * p.pixels() + (line - p.first_line) * p.output[1];
        std::fill_n(matrices + pixel * p.length(), p.output[1] * p.length(), T(0));
      }
      for (int64_t tap = 0; tap < p.kernel[0]; ++tap) {
        const int64_t row = line % p.output[0] * p.taps.stride[0] - p.taps.padding[0] + tap * p.taps.dilation[0];
        if (row < 0 || row >= p.image[0]) continue;
        const T* from = x + (line / p.output[0] * p.image[0] + row) * p.image[1] * p.taps.groups * p.channels;
        for_each_run(p, line, tap, [&](int64_t in_matrices, int64_t in_line, int64_t count) {
          std::copy_n(from + in_line, count, matrices + in_matrices);
        });
      }
    }
  });
}

template <class T>
void fold_lines(const Patches& p, const T* matrices, T* x) {
  cpu::parallel_for(p.end_input - p.first_input, lines_in_a_task(p), [&](int64_t begin, int64_t end) {
    for (int64_t input = p.first_input + begin; input < p.first_input + end; ++input) {
      T* to = x + input * p.image[1] * p.taps.groups * p.channels;
      for (int64_t tap = 0; tap < p.kernel[0]; ++tap) {
        const int64_t top = input % p.image[0] + p.taps.padding[0] - tap * p.taps.dilation[0];
        const int64_t row = top / p.taps.stride[0], line = input / p.image[0] * p.output[0] + row;
        if (top < 0 || top % p.taps.stride[0] != 0 || row >= p.output[0]) continue;
        if (line < p.first_line || line >= p.end_line) continue;
        for_each_run(p, line, tap, [&](int64_t in_matrices, int64_t in_line, int64_t count) {
          for (int64_t i = 0; i < count; ++i) to[in_line + i] += matrices[in_matrices + i];
        });
      }
    }
  });
}

}  // namespace

void unfold(CpuStream& /*stream*/, const Patches& patches, const Buffer& x, void* matrices) {
  if (x.dtype == f32) return unfold_lines(patches, x.as<float>(), static_cast<float*>(matrices));
  unfold_lines(patches, x.as<double>(), static_cast<double*>(matrices));
}

void fold(CpuStream& /*stream*/, const Patches& patches, const void* matrices, const Buffer& x) {
  if (x.dtype == f32) return fold_lines(patches, static_cast<const float*>(matrices), x.as<float>());
  fold_lines(patches, static_cast<const double*>(matrices), x.as<double>());
}

void convolve(CpuStream& stream, const Convolution& convolution) {
  if (convolution.is_of_volumes())
    return convolve_by_planes(stream, convolution, [&](const Convolution& planes) { convolve(stream, planes); });
  if (!onednn::convolve(stream, convolution)) convolve_by_im2col(stream, convolution);
}

}  // namespace ferry::kernels
