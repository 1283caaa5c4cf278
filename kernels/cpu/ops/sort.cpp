// argsort and top-k. Threads divide the rows.
// 1. Pair each value with its column. NaN counts as largest, and ties go by column, so the order is stable.
// 2. Select the `kept` first pairs with std::nth_element, and sort only those.
#include "kernels/ops/sort.h"

#include <algorithm>
#include <vector>

#include "kernels/cpu/runtime/threads.h"
#include "kernels/cpu/runtime/types.h"
#include "kernels/ops/map.h"

namespace ferry::kernels {
namespace {

constexpr auto sorts_below = [](auto a, auto b) { return a < b || (a == a && b != b); };

template <class W>
void argsort_rows(const W* values, const Sorting& sorting) {
  struct Entry {
    W value;
    int64_t column;
  };
  const auto precedes = [&](const Entry& a, const Entry& b) {
    if (sorts_below(a.value, b.value)) return !sorting.descending;
    return sorts_below(b.value, a.value) ? sorting.descending : a.column < b.column;
  };
  const int64_t columns = sorting.values.shape[1], kept = sorting.kept;
  cpu::parallel_for(sorting.values.shape[0], cpu::kGrain / 8 / columns, [&](int64_t begin, int64_t end) {
    std::vector<Entry> entries(columns);
    for (int64_t row = begin; row < end; ++row) {
      for (int64_t i = 0; i < columns; ++i) entries[i] = {values[row * columns + i], i};
      std::nth_element(entries.begin(), entries.begin() + kept, entries.end(), precedes);
      std::sort(entries.begin(), entries.begin() + kept, precedes);
      for (int64_t i = 0; i < kept; ++i) sorting.indices[row * kept + i] = entries[i].column;
    }
  });
}

}  // namespace

void argsort(CpuStream& stream, const Sorting& sorting) {
  const Buffer& stored = sorting.values;
  const DType dtype = wide(stored.dtype);
  const Scratch widened(stream, dtype == stored.dtype ? 0 : numel(stored.shape) * itemsize(dtype));
  const Buffer values = dtype == stored.dtype ? stored : dense_buffer(widened.data(), dtype, stored.shape);
  if (dtype != stored.dtype) copy(stream, stored, values);
  cpu::with_wide(dtype, [&]<class W>(W) { argsort_rows(values.as<const W>(), sorting); });
}

void sort_values(CpuStream& stream, const Buffer& values, void* sorted) {
  const DType dtype = wide(values.dtype);
  const Scratch memory(stream, numel(values.shape) * itemsize(dtype));
  const Buffer widened = dense_buffer(memory.data(), dtype, values.shape);
  const int64_t columns = values.shape[1];
  copy(stream, values, widened);
  cpu::with_wide(dtype, [&]<class W>(W) {
    cpu::parallel_for(values.shape[0], cpu::kGrain / 8 / columns, [&](int64_t begin, int64_t end) {
      for (W* row = widened.as<W>() + begin * columns; begin++ < end; row += columns)
        std::sort(row, row + columns, sorts_below);
    });
  });
  copy(stream, widened, dense_buffer(sorted, values.dtype, values.shape));
}

}  // namespace ferry::kernels
