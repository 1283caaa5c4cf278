// A matmul with few rows does little arithmetic for each element of b, so it is bound by reading b. BLAS would first
// copy b into panels; this reads it once, where it lies. It follows the two forms of the matrix-vector product in
// Golub and Van Loan, "Matrix Computations", section 1.1.
// 1. `a` is copied to f32. Each task takes a panel of the output's columns, whose f32 totals start from the bias.
// 2. It takes four stored lines of b at a time. Half types are widened into a buffer that stays in the L1 cache.
// 3. Lines that are columns of b, as a linear layer's are, make dot products with each row of `a`. Lines that are rows
//    of b are scaled and added to the totals.
// 4. The totals are rounded once. One task does all the additions of an output, in an order that the shape fixes.
#include <array>
#include <cstring>

#include "kernels/cpu/ops/matmul_paths.h"
#include "kernels/cpu/runtime/simd.h"
#include "kernels/cpu/runtime/threads.h"
#include "kernels/cpu/runtime/types.h"
#include "kernels/ops/map.h"

namespace ferry::kernels::cpu {
namespace {

constexpr int64_t kMostRows = 16;
constexpr int64_t kFewestWeights = 4096;  // a smaller b stays in the cache, where copying it is cheap
constexpr int64_t kLines = 4, kLongestLine = 1024, kLanes = 8;

// Rows of b are read a panel's width at a time, and memory is quick only for long runs.
constexpr int64_t kPanelOfColumns = 32, kPanelOfRows = 256;

using Lanes [[gnu::vector_size(kLanes * sizeof(float))]] = float;
using Lines = std::array<const float*, kLines>;
using WidenedLines = std::array<std::array<float, kLongestLine>, kLines>;

constexpr bool widens_to_f32(DType dtype) { return wide(dtype) == f32 && !is_float8(dtype); }
constexpr bool is_half_type(DType dtype) { return dtype == f16 || dtype == bf16; }

/// One task's share of the problem.
struct Panel {
  const float* a;  // dense [rows, depth]
  const Buffer& b;
  int64_t offset, line_stride;  // of the panel in b, and between b's stored lines
  int64_t rows, depth, columns;
  float* totals;  // dense [rows, columns]

  const void* in_b(int64_t line, int64_t place) const { return b.at(offset + line * line_stride + place); }
};

/// `length` elements from `place` on, of `count` lines from `first` on, as f32. The last is repeated to make up four.
[[gnu::noinline]] Lines read_lines(const Panel& p, int64_t first, int64_t count, int64_t place, int64_t length,
                                   WidenedLines& widened) {
  Lines lines;
  for (int64_t i = 0; i < kLines; ++i) {
    const void* stored = p.in_b(first + std::min(i, count - 1), place);
    float* line = widened[i].data();
    lines[i] = p.b.dtype == f32 ? static_cast<const float*>(stored) : line;
    with_element_among<is_half_type>(p.b.dtype, [&]<class T>(T) {
      vectorised([=] {
        for (int64_t j = 0; j < length; ++j) line[j] = scalar::widen(static_cast<const T*>(stored)[j]);
      });
    });
  }
  return lines;
}

/// Adds the dot products of `Rows` rows of `a` with the first `count` lines. Three rows fill AVX2's 16 registers.
template <int64_t Rows>
[[gnu::always_inline]] inline void add_dots(const float* a, int64_t depth, const Lines& lines, int64_t count,
                                            int64_t length, float* totals, int64_t columns) {
  Lanes sums[Rows][kLines] = {};
  const int64_t whole = length - length % kLanes;
  for (int64_t term = 0; term < whole; term += kLanes) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < kLines; ++i) {
      Lanes weights;
      std::memcpy(&weights, lines[i] + term, sizeof weights);
#pragma GCC unroll 4
      for (int64_t row = 0; row < Rows; ++row) {
        Lanes values;
        std::memcpy(&values, a + row * depth + term, sizeof values);
        sums[row][i] += values * weights;
      }
    }
  }
#pragma GCC unroll 4
  for (int64_t row = 0; row < Rows; ++row) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < kLines; ++i) {
      const Lanes& s = sums[row][i];
      if (i < count) totals[row * columns + i] += ((s[0] + s[4]) + (s[2] + s[6])) + ((s[1] + s[5]) + (s[3] + s[7]));
    }
  }
  for (int64_t term = whole; term < length; ++term) {
    for (int64_t row = 0; row < Rows; ++row) {
      for (int64_t i = 0; i < count; ++i) totals[row * columns + i] += a[row * depth + term] * lines[i][term];
    }
  }
}

[[gnu::always_inline]] inline void multiply_by_columns(const Panel& p, WidenedLines& widened) {
  for (int64_t column = 0; column < p.columns; column += kLines) {
    for (int64_t term = 0; term < p.depth; term += kLongestLine) {
      const int64_t count = std::min(kLines, p.columns - column), length = std::min(kLongestLine, p.depth - term);
      const Lines lines = read_lines(p, column, count, term, length, widened);
      for (int64_t row = 0; row < p.rows;) {
        const float* a = p.a + row * p.depth + term;
        float* totals = p.totals + row * p.columns + column;
        const int64_t rows = std::min<int64_t>(p.rows - row, 3);
        if (rows == 3) add_dots<3>(a, p.depth, lines, count, length, totals, p.columns);
        if (rows == 2) add_dots<2>(a, p.depth, lines, count, length, totals, p.columns);
        if (rows == 1) add_dots<1>(a, p.depth, lines, count, length, totals, p.columns);
        row += rows;
      }
    }
  }
}

[[gnu::always_inline]] inline void multiply_by_rows(const Panel& p, WidenedLines& widened) {
  const int64_t columns = p.columns, in_cache_line = 64 / static_cast<int64_t>(itemsize(p.b.dtype));
  for (int64_t term = 0; term < p.depth; term += kLines) {
    // The lines lie too far apart for the processor to foresee the next ones.
    for (int64_t ahead = term + kLines; ahead < std::min(term + 2 * kLines, p.depth); ++ahead) {
      for (int64_t j = 0; j < columns; j += in_cache_line) __builtin_prefetch(p.in_b(ahead, j));
    }
    const int64_t count = std::min(kLines, p.depth - term);
    const Lines b = read_lines(p, term, count, 0, columns, widened);
    for (int64_t row = 0; row < p.rows; ++row) {
      const float* a = p.a + row * p.depth + term;
      float* totals = p.totals + row * columns;
      if (count == kLines) {
        const float a0 = a[0], a1 = a[1], a2 = a[2], a3 = a[3];
        for (int64_t j = 0; j < columns; ++j) totals[j] += a0 * b[0][j] + a1 * b[1][j] + a2 * b[2][j] + a3 * b[3][j];
        continue;
      }
      for (int64_t i = 0; i < count; ++i) {
        for (int64_t j = 0; j < columns; ++j) totals[j] += a[i] * b[i][j];
      }
    }
  }
}

/// Writes the product of `a`, as dense f32, with `columns` columns of b from `first`, for one item of the batch.
void multiply_panel(const Matmul& operands, const float* a, int64_t item, int64_t first, int64_t columns) {
  const Buffer &b = operands.b, &out = operands.out;
  const int64_t rows = out.shape[1], depth = b.shape[1];
  std::array<float, kMostRows * kPanelOfRows> totals;
  with_element_among<widens_to_f32>(b.dtype, [&]<class T>(T) {
    const T* bias = static_cast<const T*>(operands.bias);
    for (int64_t j = 0; j < columns; ++j) totals[j] = bias == nullptr ? 0 : scalar::convert<float>(bias[first + j]);
  });
  for (int64_t row = 1; row < rows; ++row) std::copy_n(totals.data(), columns, &totals[row * columns]);

  const bool by_columns = b.strides[1] == 1;
  const Panel panel{.a = a + item * rows * depth,
                    .b = b,
                    .offset = item * b.strides[0] + first * b.strides[2],
                    .line_stride = b.strides[by_columns ? 2 : 1],
                    .rows = rows,
                    .depth = depth,
                    .columns = columns,
                    .totals = totals.data()};
  vectorised([=] {
    alignas(Lanes) WidenedLines widened;
    by_columns ? multiply_by_columns(panel, widened) : multiply_by_rows(panel, widened);
  });

  with_element_among<widens_to_f32>(out.dtype, [&]<class T>(T) {
    for (int64_t row = 0; row < rows; ++row) {
      T* line = out.as<T>() + (item * rows + row) * out.shape[2] + first;
      for (int64_t j = 0; j < columns; ++j) line[j] = scalar::convert<T>(totals[row * columns + j]);
    }
  });
}

}  // namespace

bool try_few_row_matmul(CpuStream& stream, const Matmul& operands) {
  const Buffer &a = operands.a, &b = operands.b;
  const int64_t batch = a.shape[0], rows = a.shape[1], depth = a.shape[2], columns = b.shape[2];
  const bool by_columns = b.strides[1] == 1;
  const bool has_long_lines = by_columns ? depth >= 4 * kLanes : b.strides[2] == 1 && columns >= 4 * kLanes;
  if (!widens_to_f32(a.dtype) || rows > kMostRows || depth * columns < kFewestWeights || !has_long_lines) return false;

  const Scratch wide_a(stream, numel(a.shape) * sizeof(float));
  const Buffer dense_a = dense_buffer(wide_a.data(), f32, a.shape);
  copy(stream, a, dense_a);
  const int64_t width = by_columns ? kPanelOfColumns : kPanelOfRows, panels = ceil_div(columns, width);
  parallel_for(batch * panels, ceil_div(kGrain, rows * depth * width), [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t first = task % panels * width;
      multiply_panel(operands, dense_a.as<float>(), task / panels, first, std::min(width, columns - first));
    }
  });
  return true;
}

}  // namespace ferry::kernels::cpu
