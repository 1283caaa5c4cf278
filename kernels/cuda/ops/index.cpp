#include "kernels/ops/index.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "kernels/cuda/device/params/index.cuh"
#include "kernels/cuda/ops/order_rows.h"
#include "kernels/cuda/runtime/gpu.h"
#include "kernels/cuda/runtime/launch.h"
#include "kernels/ops/map.h"
#include "kernels/ops/sort.h"
#include "kernels/support/fail.h"

namespace ferry::kernels {
namespace {

constexpr int64_t kThreads = 256;

/// Where entry 0 of the indexed dim would be, if the table held it. Its layout counts in elements of `bytes`.
device::OutPointer origin_of_table(CudaStream& stream, const Indexing& indexing, std::size_t bytes) {
  auto* held = static_cast<std::byte*>(cuda::checked(stream, indexing.table.data).get());
  return device::OutPointer(held - indexing.first * indexing.table.strides[indexing.dim] * static_cast<int64_t>(bytes));
}

device::ShardReporter shard_reporter(CudaStream& stream, const Indexing& indexing) {
  return {.whole = {.report = stream.gpu().report(), .call = indexing.call},
          .first = indexing.first,
          .size = indexing.size()};
}

/// The buffers' layouts count in elements, of which the table's take `entry_bytes`.
template <int Class>
device::IndexParams<Class> index_params(CudaStream& stream, const Indexing& indexing, const Loop& loop, bool by_lines,
                                        std::size_t entry_bytes) {
  const std::size_t dim = indexing.dim;
  return {.items = cuda::checked(stream, indexing.items.data),
          .index = cuda::checked(stream, indexing.index.data),
          .table = origin_of_table(stream, indexing, entry_bytes),
          .loop = cuda::loop_nest<Class>(loop),
          .table_size = indexing.table.shape[dim],
          .table_stride = indexing.table.strides[dim],
          .length = by_lines ? indexing.items.shape[dim] : 1,
          .item_stride = indexing.items.strides[dim],
          .index_stride = indexing.index.strides[dim],
          .reporter = shard_reporter(stream, indexing)};
}

/// Over the items or, if `by_lines`, over their lines along the dim.
Loop loop_over_items(const Indexing& indexing, bool by_lines) {
  Buffer table = indexing.table;
  table.strides[indexing.dim] = 0;  // the index takes this dim's place
  const BufferList buffers{&indexing.items, &indexing.index, &table};
  const Shape& shape = indexing.items.shape;
  return by_lines ? make_line_loop(shape, indexing.dim, buffers) : make_loop(shape, buffers);
}

/// Runs a kernel of device/ops/index.cuh, whose template arguments begin with `arguments`.
void launch_indexed(CudaStream& stream, const char* name, const Indexing& indexing, bool by_lines,
                    std::string_view arguments, std::size_t entry_bytes) {
  constexpr int64_t kSmall = 1 << 19;  // such a job waits for latency, so it is spread over the most threads
  if (numel(indexing.items.shape) == 0) return;
  const Loop loop = loop_over_items(indexing, by_lines);
  const int unroll = by_lines || loop.count() <= kSmall ? 1 : 4;
  const auto entry = cuda::instance(name, arguments, cuda::index_type({&loop}), loop.rank(), unroll);
  cuda::with_size_class(loop.strides.size(), loop.rank(), [&]<int Class>() {
    cuda::launch(stream, "ops/index.cuh", entry,
                 {.grid = {ceil_div(loop.count(), kThreads * unroll)},
                  .block = {kThreads},
                  .placement = {cuda::Start::among_early}},
                 index_params<Class>(stream, indexing, loop, by_lines, entry_bytes));
  });
}

/// False unless the items are one line that is much longer than a table which fits in shared memory.
bool try_add_by_blocks(CudaStream& stream, const Indexing& indexing) {
  constexpr int64_t kMostBytes = 32 << 10, kBlockThreads = 1024, kLeastShare = 8, kMostShare = int64_t{1} << 31;
  const Buffer& items = indexing.items;
  const int64_t length = items.shape[indexing.dim], bins = indexing.table.shape[indexing.dim];
  const bool equal = items.strides[indexing.dim] == 0;
  const int64_t bytes = bins * static_cast<int64_t>(equal ? sizeof(std::uint32_t) : itemsize(indexing.table.dtype));
  const GpuDescription& gpu = stream.gpu().description();
  const int64_t blocks = std::min(length / (kLeastShare * std::max(bins, kBlockThreads)),
                                  int64_t{gpu.sms} * gpu.threads_per_sm / kBlockThreads);
  if (numel(items.shape) != length || bytes > kMostBytes || blocks == 0 || length / blocks > kMostShare) return false;
  cuda::launch(
      stream, "ops/index.cuh", cuda::instance("scatter_add_by_blocks", items.dtype, equal),
      {.grid = {blocks}, .block = {kBlockThreads}, .shared_bytes = static_cast<std::size_t>(bytes)},
      index_params<0>(stream, indexing, loop_over_items(indexing, true), true, itemsize(indexing.table.dtype)));
  return true;
}

/// The same job in elements of 16 bytes, if one index serves a whole dense row of them, as in an embedding.
std::optional<Indexing> in_packs(Indexing indexing) {
  const std::size_t last = indexing.items.shape.size() - 1;
  const auto width = static_cast<int64_t>(16 / itemsize(indexing.items.dtype));
  if (indexing.dim == last || indexing.index.strides[last] != 0 || indexing.items.shape[last] % width != 0) return {};
  for (Buffer* buffer : {&indexing.items, &indexing.table}) {
    if (buffer->strides[last] != 1 || !cuda::aligned(buffer->data, 16)) return {};
    for (std::size_t d = 0; d < last; ++d) {
      if (buffer->strides[d] % width != 0) return {};
      buffer->strides[d] /= width;
    }
    buffer->shape[last] /= width;
  }
  indexing.index.shape[last] /= width;
  return indexing;
}

/// Runs a kernel that only copies, in packs if it can. `more` are the template arguments after its element type.
void launch_copying(CudaStream& stream, const char* name, const Indexing& indexing, bool by_lines,
                    const char* more = "") {
  const std::optional<Indexing> packed = in_packs(indexing);
  const DType dtype = indexing.items.dtype;
  launch_indexed(stream, name, packed.value_or(indexing), by_lines,
                 std::string(packed ? "uint4" : to_string(dtype)) + more, packed ? 16 : itemsize(dtype));
}

/// False unless the lines are innermost in memory, a few blocks' shared memory holds one of the table's, and they give
/// most SMs a block.
bool try_scatter_by_ranges(CudaStream& stream, const Indexing& indexing) {
  constexpr int64_t kMostRanges = 8, kMostBytes = 128 << 10, kItemsOfThread = 8;
  const std::size_t dim = indexing.dim;
  const GpuDescription& gpu = stream.gpu().description();
  const int64_t length = indexing.items.shape[dim], entries = indexing.table.shape[dim];
  const int64_t ranges = ceil_div(entries * 4, std::min<int64_t>(gpu.shared_bytes_per_block, kMostBytes));
  const Loop lines = loop_over_items(indexing, true);
  if (indexing.table.strides[dim] != 1 || indexing.index.strides[dim] != 1 || length >= 1 << 30) return false;
  if (ranges > kMostRanges || 2 * lines.count() * ranges < gpu.sms) return false;
  const int64_t threads = 32 * std::min<int64_t>(ceil_div(length, 32 * kItemsOfThread), 32);
  cuda::with_size_class(3, lines.rank(), [&]<int Class>() {
    cuda::launch(stream, "ops/index.cuh", cuda::instance("scatter_by_ranges", indexing.items.dtype, lines.rank()),
                 {.grid = {lines.count(), ranges},
                  .block = {threads},
                  .shared_bytes = static_cast<std::size_t>(ceil_div(entries, ranges) * 4)},
                 index_params<Class>(stream, indexing, lines, true, itemsize(indexing.table.dtype)));
  });
  return true;
}

/// A scatter as a gather, for a table that is not much longer than the items: each entry finds the last item that names
/// it. Items are numbered from 1, and an entry that keeps its 0 keeps its value.
void scatter_by_entries(CudaStream& stream, const Indexing& indexing) {
  const std::size_t dim = indexing.dim;
  const Buffer distinct = indexing.distinct_lines();
  const int64_t length = distinct.shape[dim];
  Shape lines = distinct.shape;
  lines[dim] = indexing.table.shape[dim];
  const Scratch numbers(stream, length * sizeof(int64_t)), latest(stream, numel(lines) * sizeof(int64_t));
  Buffer winners = dense_buffer(latest.data(), i64, lines);
  fill(stream, Source::of(0), winners);
  fill(stream, {.kind = Source::Kind::index, .buffer = dense_buffer(nullptr, i64, {length}), .first = 1},
       dense_buffer(numbers.data(), i64, {length}));
  Indexing claims = indexing;
  claims.table = winners;
  claims.index = distinct;
  claims.items = {numbers.data(), i64, distinct.shape, Strides(lines.size(), 0)};
  claims.items.strides[dim] = 1;
  scatter_reduce(stream, claims, ReduceOp::max, false);

  Buffer entries = indexing.table;
  for (std::size_t d = 0; d < lines.size(); ++d) {
    if (d != dim) entries.shape[d] = indexing.items.shape[d];
    if (lines[d] == 1) winners.strides[d] = 0;
  }
  winners.shape = entries.shape;
  launch_copying(stream, "gather", {indexing.call, indexing.items, winners, entries, dim, 1, length + 1}, false,
                 ",true");
}

/// A scatter with a thread for each item, which writes only if a sort finds no later item with its index.
void scatter_last_items(CudaStream& stream, Indexing indexing) {
  const Buffer distinct = indexing.distinct_lines();
  const int64_t count = numel(distinct.shape), length = distinct.shape[indexing.dim], size = indexing.size();
  Strides in_rows = distinct.shape;
  for (int64_t d = std::ssize(in_rows), stride = length; d-- > 0;) {
    const bool along = static_cast<std::size_t>(d) == indexing.dim;
    in_rows[d] = along ? 1 : distinct.shape[d] == 1 ? 0 : std::exchange(stride, stride * distinct.shape[d]);
  }
  const std::size_t bytes = count * sizeof(int64_t);
  const Scratch ids(stream, bytes), order(stream, bytes), kept(stream, bytes);
  copy(stream, distinct, {ids.data(), i64, distinct.shape, in_rows});
  argsort(stream, {dense_buffer(ids.data(), i64, {count / length, length}), order.data<int64_t>(), length, false});
  cuda::launch(stream, "ops/index.cuh", "drop_overwritten", {.grid = {ceil_div(count, kThreads)}, .block = {kThreads}},
               device::DropOverwrittenParams{.index = cuda::checked(stream, ids.data()),
                                             .order = cuda::checked(stream, order.data()),
                                             .kept = cuda::checked(stream, kept.data()),
                                             .count = count,
                                             .length = length,
                                             .size = size,
                                             .reporter = shard_reporter(stream, indexing).whole});
  indexing.index = {kept.data(), i64, indexing.items.shape, in_rows};
  indexing.whole_size = size + 1;  // the dropped items name an entry that no table holds
  launch_copying(stream, "scatter", indexing, false);
}

/// Whether whole rows go into a dense table, as in the gradient of an embedding.
bool moves_rows(const Indexing& indexing) {
  const Buffer& items = indexing.items;
  return indexing.dim == 0 && items.shape.size() == 2 && numel(items.shape) > 0 && is_floating(items.dtype) &&
         (indexing.index.strides[1] == 0 || items.shape[1] == 1) && indexing.table.strides[1] == 1;
}

void add_rows(CudaStream& stream, const Indexing& indexing) {
  const Buffer &items = indexing.items, &table = indexing.table;
  const int64_t rows = items.shape[0], columns = items.shape[1];
  Buffer ids{indexing.index.data, i64, {1, rows}, {0, indexing.index.strides[0]}};
  const Scratch order(stream, rows * sizeof(int64_t)), dense(stream, ids.strides[1] == 1 ? 0 : rows * sizeof(int64_t));
  if (dense.data() != nullptr) {
    const Buffer strided = std::exchange(ids, dense_buffer(dense.data(), i64, ids.shape));
    copy(stream, strided, ids);
  }
  cuda::order_rows(stream, indexing, ids, order.data<int64_t>());

  const int64_t threads = items.dtype == f64 ? kThreads / 2 : kThreads;  // a block stages 32 KB at most
  const auto has_packs = [](const Buffer& buffer) {
    return buffer.strides[1] == 1 && buffer.strides[0] % 4 == 0 &&
           cuda::aligned(buffer.data, 4 * itemsize(buffer.dtype));
  };
  const int pack = columns % 4 == 0 && has_packs(items) && has_packs(table) ? 4 : 1;
  cuda::launch(stream, "ops/add_rows.cuh", cuda::instance("add_rows", items.dtype, pack, threads, indexing.clears),
               {.grid = {ceil_div(rows, threads) * ceil_div(columns, 32)}, .block = {threads}},
               device::AddRowsParams{.items = cuda::checked(stream, items.data),
                                     .index = cuda::checked(stream, ids.data),
                                     .order = cuda::checked(stream, order.data()),
                                     .table = origin_of_table(stream, indexing, itemsize(table.dtype)),
                                     .rows = rows,
                                     .columns = columns,
                                     .row_stride = items.strides[0],
                                     .column_stride = items.strides[1],
                                     .table_rows = table.shape[0],
                                     .table_stride = table.strides[0],
                                     .reporter = shard_reporter(stream, indexing)});
}

}  // namespace

void gather(CudaStream& stream, const Indexing& indexing) {
  launch_copying(stream, "gather", indexing, false, ",false");
}

void gather(CudaStream& stream, const MultiIndexing& indexing) {
  BufferList buffers{&indexing.items, &indexing.table};
  for (const Buffer& index : indexing.indices) buffers.push_back(&index);
  const Loop loop = make_loop(indexing.items.shape, buffers);
  const auto entry = cuda::instance("gather_by_several", indexing.items.dtype, indexing.indices.size(),
                                    cuda::index_type({&loop}), loop.rank());
  cuda::with_size_class(buffers.size(), loop.rank(), [&]<int Class>() {
    device::MultiIndexParams<Class> params{.items = cuda::checked(stream, indexing.items.data),
                                           .table = cuda::checked(stream, indexing.table.data),
                                           .dims = {},
                                           .loop = cuda::loop_nest<Class>(loop),
                                           .reporter = {.report = stream.gpu().report(), .call = indexing.call}};
    static_assert(std::extent_v<decltype(params.dims)> == MultiIndexing::kMostIndices);
    for (std::size_t d = 0; d < indexing.indices.size(); ++d)
      params.dims[d] = {cuda::checked(stream, indexing.indices[d].data), indexing.sizes[d], indexing.strides[d]};
    cuda::launch(stream, "ops/index.cuh", entry, {.grid = {ceil_div(loop.count(), kThreads)}, .block = {kThreads}},
                 params);
  });
}

void scatter_add(CudaStream& stream, const Indexing& indexing, bool ordered) {
  if (ordered && moves_rows(indexing)) return add_rows(stream, indexing);
  if (indexing.clears) fill(stream, Source::of(0), indexing.table);
  if (!ordered && try_add_by_blocks(stream, indexing)) return;
  launch_indexed(stream, ordered ? "scatter_add_in_order" : "scatter_add", indexing, ordered,
                 to_string(indexing.items.dtype), itemsize(indexing.table.dtype));
}

void scatter(CudaStream& stream, const Indexing& indexing) {
  constexpr int64_t kShortLine = 16;  // one thread writes it in order sooner than it could be sorted
  constexpr int64_t kMostEntriesForItem = 2;
  const Buffer& items = indexing.items;
  if (numel(items.shape) == 0) return;
  const bool all_equal = items.strides[indexing.dim] == 0;
  const int64_t length = items.shape[indexing.dim], entries = indexing.table.shape[indexing.dim];
  if (all_equal || length <= kShortLine) return launch_copying(stream, "scatter", indexing, !all_equal);
  if (entries > kMostEntriesForItem * length) return scatter_last_items(stream, indexing);
  if (!try_scatter_by_ranges(stream, indexing)) scatter_by_entries(stream, indexing);
}

void scatter_reduce(CudaStream& stream, const Indexing& indexing, ReduceOp reduce, bool ordered) {
  const DType dtype = indexing.items.dtype;
  launch_indexed(stream, "scatter_reduce", indexing, ordered, concat(to_string(dtype), ",ReduceOp::", name_of(reduce)),
                 itemsize(dtype));
}

void count_before(CudaStream& stream, const Searching& searching) {
  const Buffer& values = searching.values;
  cuda::launch(stream, "ops/index.cuh", cuda::instance("count_before", values.dtype, searching.or_equal),
               {.grid = {ceil_div(numel(values.shape), kThreads)}, .block = {kThreads}},
               device::SearchParams{.sorted = cuda::checked(stream, searching.sorted.data),
                                    .values = cuda::checked(stream, values.data),
                                    .counts = cuda::checked(stream, searching.counts),
                                    .entries = searching.sorted.shape[1],
                                    .count = numel(values.shape),
                                    .of_row = values.shape[1]});
}

}  // namespace ferry::kernels
