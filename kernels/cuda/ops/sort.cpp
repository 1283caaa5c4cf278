#include "kernels/ops/sort.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <utility>

#include "kernels/cuda/device/params/sort.cuh"
#include "kernels/cuda/runtime/launch.h"
#include "kernels/support/fail.h"

namespace ferry::kernels {

void argsort(CudaStream& stream, const Sorting& sorting) {
  using device::kRankedWays, device::kSortThreads, device::kSortTile;
  constexpr int64_t kFewEntries = 1 << 17;
  const DType dtype = sorting.values.dtype;
  const int64_t rows = sorting.values.shape[0], columns = sorting.values.shape[1], kept = sorting.kept;
  if (columns > std::numeric_limits<std::uint32_t>::max()) {
    fail("sort", "a line of ", columns, " elements is more than a GPU sorts; split it, or sort it on the CPU");
  }
  const std::size_t key_bytes = std::max<std::size_t>(itemsize(dtype), 4);
  const char* key_type = key_bytes == 8 ? "u64" : "u32";
  // Few entries leave the GPU idle, so they gain by smaller tiles on more SMs, and by fewer merges of more runs.
  const int64_t threads = rows * columns <= kFewEntries ? 32 : kSortThreads;
  const int64_t of_block = threads * device::kSortedByThread;
  const auto tile = static_cast<int64_t>(
      std::bit_ceil<std::uint64_t>(std::clamp<int64_t>(columns, device::kSortedByThread, of_block)));
  const std::size_t bytes = rows * columns * 2 * key_bytes;
  const Scratch first(stream, columns > tile ? bytes : 0), second(stream, columns > 2 * tile ? bytes : 0);
  // After the pass, runs are `sorted` long.
  const auto pass = [&](const void* from, void* to, int64_t run, int64_t sorted) {
    return device::SortParams{.from = cuda::checked(stream, from),
                              .runs = cuda::checked(stream, to),
                              .indices = cuda::checked(stream, sorted >= columns ? sorting.indices : nullptr),
                              .rows = rows,
                              .columns = columns,
                              .kept = kept,
                              .run = run,
                              .descending = sorting.descending};
  };

  void *from = first.data(), *to = second.data();
  cuda::launch(stream, "ops/sort.cuh", cuda::instance("sort_tiles", dtype, key_type, threads),
               {.grid = {ceil_div(rows * ceil_div(columns, tile), of_block / tile)}, .block = {threads}},
               pass(sorting.values.data, from, tile, tile));
  for (int64_t run = tile; run < columns; std::swap(from, to)) {
    const int64_t entries = rows * ceil_div(columns, run) * std::min(run, kept);
    const int64_t merged = run * (entries <= kFewEntries ? kRankedWays : 2);
    if (entries <= kFewEntries) {
      cuda::launch(stream, "ops/sort.cuh", cuda::instance("merge_by_ranks", key_type),
                   {.grid = {ceil_div(entries, 32)}, .block = {32, kRankedWays - 1}}, pass(from, to, run, merged));
    } else {
      const int64_t tiles = rows * ceil_div(columns, merged) * ceil_div(std::min(merged, kept), kSortTile);
      cuda::launch(stream, "ops/sort.cuh", cuda::instance("merge_pairs", key_type),
                   {.grid = {tiles}, .block = {kSortThreads}}, pass(from, to, run, merged));
    }
    run = merged;
  }
}

}  // namespace ferry::kernels
