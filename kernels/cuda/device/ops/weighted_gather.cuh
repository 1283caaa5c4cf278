// Weighted sums of a table's entries (kernels/ops/weighted_gather.h), and their two gradients.
//
// A thread takes V channels of one point. It walks the point's taps, and either adds their entries up or adds its own
// values into them, atomically. Neighbouring threads are neighbours in memory: they take the same channels of the next
// points or, if each entry's channels lie `Together` as an embedding's do, the next channels of the same point.
//
// For the weights' gradient a thread takes one tap of a point, and the dot product over all channels.
#pragma once

#include "kernels/cuda/device/common/common.cuh"
#include "kernels/cuda/device/params/weighted_gather.cuh"

namespace ferry::device {

template <class T>
T* element_of(const WeightedGatherParams::Strided& tensor, i64 batch, i64 middle, i64 last) {
  return static_cast<T*>(tensor.data.get()) + batch * tensor.batch + middle * tensor.middle + last * tensor.last;
}

/// Takes the innermost coordinate off a thread's number.
template <class I>
I next_coordinate(I& number, i64 size) {
  const I rest = number / I(size), coordinate = number - rest * I(size);
  number = rest;
  return coordinate;
}

/// `I` is unsigned, and holds the number of any thread.
template <class I, int V, bool Together>
struct PointChannels {
  i64 batch, point, channel;

  explicit PointChannels(const WeightedGatherParams& p, I number) {
    if (!Together) point = next_coordinate(number, p.point_count);
    channel = next_coordinate(number, (p.channels + V - 1) / V) * V;
    if (Together) point = next_coordinate(number, p.point_count);
    batch = number;
  }

  /// Calls `visit(entry, weight)` for each tap. A tap that does not count has entry 0 and weight 0.
  template <class W, class Visit>
  __forceinline__ void for_each_tap(const WeightedGatherParams& p, Visit visit) const {
    constexpr int kAtOnce = 4;  // so that their loads overlap
    const i64* ends = p.ends;
    const i64 end = ends != nullptr ? ends[point] : p.taps, column = ends != nullptr ? 0 : point;
    for (i64 first = ends != nullptr && point > 0 ? ends[point - 1] : 0; first < end; first += kAtOnce) {
      i64 entries[kAtOnce];
      W weights[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const i64 tap = minimum(first + i, end - 1);
        entries[i] = read_only(element_of<i64>(p.index, batch, tap, column));
        weights[i] = read_only(element_of<W>(p.weights, batch, tap, column));
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i >= end || !p.reporter.accepts(entries[i], p.entries)) entries[i] = 0, weights[i] = 0;
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) visit(entries[i], weights[i]);
    }
  }

  /// This thread's channels at one place of the table or the points. Those beyond the last repeat it.
  template <class T, class W>
  __forceinline__ void read(const WeightedGatherParams& p, const WeightedGatherParams::Strided& from, i64 place,
                            W (&values)[V]) const {
    const T* first = element_of<T>(from, batch, channel, place);
    if constexpr (Together) return load<V>(first, values);
#pragma unroll
    for (int v = 0; v < V; ++v)
      values[v] = convert<W>(read_only(first + minimum<i64>(v, p.channels - 1 - channel) * from.middle));
  }
};

inline u64 thread_in_grid() { return u64(blockIdx.x) * blockDim.x + threadIdx.x; }

template <class T, class Point, class I, int V, bool Together>
__global__ void __launch_bounds__(256) gather_taps(const __grid_constant__ WeightedGatherParams p) {
  using W = Wide<T>;
  if (thread_in_grid() >= p.threads) return;
  const PointChannels<I, V, Together> own(p, I(thread_in_grid()));
  W totals[V] = {};
  own.template for_each_tap<W>(p, [&](i64 entry, W weight) {
    W values[V];
    own.template read<T>(p, p.table, entry, values);
#pragma unroll
    for (int v = 0; v < V; ++v) totals[v] += chain(weight, values[v]);
  });
  Point* first = element_of<Point>(p.points, own.batch, own.channel, own.point);
  if constexpr (Together) return store<V>(first, totals);
#pragma unroll
  for (int v = 0; v < V; ++v) {
    if (own.channel + v < p.channels) first[v * p.points.middle] = convert<Point>(totals[v]);
  }
}

template <class W, class Point, class I, int V, bool Together>
__global__ void __launch_bounds__(256) scatter_taps(const __grid_constant__ WeightedGatherParams p) {
  if (thread_in_grid() >= p.threads) return;
  const PointChannels<I, V, Together> own(p, I(thread_in_grid()));
  W values[V];
  own.template read<Point>(p, p.points, own.point, values);
  own.template for_each_tap<W>(p, [&](i64 entry, W weight) {
    W* first = element_of<W>(p.table, own.batch, own.channel, entry);
#pragma unroll
    for (int v = 0; v < V; ++v) {
      if (weight != 0 && own.channel + v < p.channels) atomicAdd(first + v * p.table.middle, weight * values[v]);
    }
  });
}

template <class T, class Point, class I>
__global__ void __launch_bounds__(256) weigh_taps(const __grid_constant__ WeightedGatherParams p) {
  using W = Wide<T>;
  if (thread_in_grid() >= p.threads) return;
  I batch = I(thread_in_grid());
  const i64 point = next_coordinate(batch, p.point_count), tap = next_coordinate(batch, p.taps);
  const i64 entry = *element_of<i64>(p.index, batch, tap, point);
  const i64 channels = p.reporter.accepts(entry, p.entries) ? p.channels : 0;
  const T* of_table = element_of<T>(p.table, batch, 0, entry);
  const Point* of_point = element_of<Point>(p.points, batch, 0, point);
  W total = 0;
#pragma unroll 8
  for (i64 c = 0; c < channels; ++c)
    total += chain(convert<W>(read_only(of_point + c * p.points.middle)),
                   convert<W>(read_only(of_table + c * p.table.middle)));
  *element_of<W>(p.weights, batch, tap, point) = total;
}

}  // namespace ferry::device
