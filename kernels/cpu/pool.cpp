// Each axis's taps are listed once. Threads then take rows of the result, and the innermost loop runs over `inner`.
#include "kernels/pool.h"

#include <algorithm>
#include <vector>

#include "kernels/cpu/threads.h"
#include "kernels/cpu/types.h"

namespace ferry::kernels {
namespace {

using scalar::convert;
using scalar::Wide;

struct Tap {
  int at;
  double weight;
};

/// For each place that is written along an axis, the places that are read.
using Taps = std::vector<std::vector<Tap>>;

template <Window Kind, class Real>
Taps list_taps(const Axis& axis, bool transposed) {
  Taps taps(transposed ? axis.inputs : axis.outputs);
  for (int output = 0; output < axis.outputs; ++output) {
    const scalar::Span span = axis.sources<Kind, Real>(output);
    for (int input = span.first; input < span.end; input += span.step) {
      const double weight = axis.weight<Kind, Real>(output, input);
      if (weight != 0) taps[transposed ? input : output].push_back({transposed ? output : input, weight});
    }
  }
  return taps;
}

template <class Real>
Taps list_taps(Window window, const Axis& axis, bool transposed) {
  if (window == Window::sliding) return list_taps<Window::sliding, Real>(axis, transposed);
  if (window == Window::adaptive) return list_taps<Window::adaptive, Real>(axis, transposed);
  if (window == Window::nearest) return list_taps<Window::nearest, Real>(axis, transposed);
  return list_taps<Window::linear, Real>(axis, transposed);
}

/// One pixel that is read for one that is written. Places count within a plane, and offsets within the buffer.
struct Term {
  int64_t from_offset, to_offset;
  int from_place, to_place;
  double weight;
  bool first;
};

/// Calls `add(term, totals)` for each term of each pixel of the result, and stores the totals, which start as `empty`.
template <class T, class Add>
void for_each_term(const Pooling& pooling, bool transposed, Wide<T> empty, const Add& add) {
  const Planes& planes = pooling.planes;
  const Taps rows = list_taps<Wide<T>>(pooling.window, planes.rows, transposed);
  const Taps columns = list_taps<Wide<T>>(pooling.window, planes.columns, transposed);
  const int height = static_cast<int>(rows.size()), width = static_cast<int>(columns.size());
  const int64_t from_height = transposed ? planes.rows.outputs : planes.rows.inputs, inner = planes.inner;
  const int from_width = transposed ? planes.columns.outputs : planes.columns.inputs;
  cpu::parallel_for(planes.outer * height, cpu::kGrain / 4 / (width * inner), [&](int64_t begin, int64_t end) {
    std::vector<Wide<T>> totals(inner);
    for (int64_t line = begin; line < end; ++line) {
      const int y = static_cast<int>(line % height);
      const int64_t from_plane = line / height * from_height * from_width;
      for (int x = 0; x < width; ++x) {
        const int64_t to = (line * width + x) * inner;
        std::fill(totals.begin(), totals.end(), empty);
        bool first = true;
        for (const Tap& row : rows[y]) {
          for (const Tap& column : columns[x]) {
            const int place = row.at * from_width + column.at;
            add(Term{(from_plane + place) * inner, to, place, y * width + x, row.weight * column.weight, first},
                totals.data());
            first = false;
          }
        }
        std::transform(totals.begin(), totals.end(), static_cast<T*>(pooling.to) + to,
                       [](Wide<T> total) { return convert<T>(total); });
      }
    }
  });
}

}  // namespace

void resample(CpuStream& /*stream*/, const Pooling& pooling, bool transposed) {
  cpu::with_floating(pooling.dtype, [&]<class T>(T) {
    using W = Wide<T>;
    for_each_term<T>(pooling, transposed, 0, [&, inner = pooling.planes.inner](const Term& term, W* totals) {
      const T* from = static_cast<const T*>(pooling.from) + term.from_offset;
      for (int64_t i = 0; i < inner; ++i) totals[i] += static_cast<W>(term.weight) * convert<W>(from[i]);
    });
  });
}

void pool_max(CpuStream& /*stream*/, const Pooling& pooling, std::int32_t* winners) {
  cpu::with_floating(pooling.dtype, [&]<class T>(T) {
    using W = Wide<T>;
    for_each_term<T>(pooling, false, -scalar::infinity<W>(),
                     [&, inner = pooling.planes.inner](const Term& term, W* best) {
                       const T* from = static_cast<const T*>(pooling.from) + term.from_offset;
                       std::int32_t* winner = winners + term.to_offset;
                       if (term.first) std::fill_n(winner, inner, term.from_place);
                       for (int64_t i = 0; i < inner; ++i) {
                         const W value = convert<W>(from[i]);
                         const bool wins = scalar::beats(value, best[i]);
                         best[i] = wins ? value : best[i];
                         winner[i] = wins ? term.from_place : winner[i];
                       }
                     });
  });
}

void unpool_max(CpuStream& /*stream*/, const Pooling& pooling, const std::int32_t* winners) {
  cpu::with_floating(pooling.dtype, [&]<class T>(T) {
    using W = Wide<T>;
    for_each_term<T>(pooling, true, 0, [&, inner = pooling.planes.inner](const Term& term, W* totals) {
      const T* from = static_cast<const T*>(pooling.from) + term.from_offset;
      const std::int32_t* winner = winners + term.from_offset;
      for (int64_t i = 0; i < inner; ++i) {
        const W value = convert<W>(from[i]);
        totals[i] += winner[i] == term.to_place ? value : W(0);
      }
    });
  });
}

}  // namespace ferry::kernels
