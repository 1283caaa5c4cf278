#include "kernels/ops/sort.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <utility>

#include "kernels/cuda/device/params/sort.cuh"
#include "kernels/cuda/runtime/launch.h"
#include "kernels/ops/map.h"
#include "kernels/support/fail.h"

namespace ferry::kernels {

namespace {

constexpr int64_t kFewEntries = 1 << 17;

/// The unsigned integers that stand for the values of a sort.
struct SortKeys {
  explicit SortKeys(const Buffer& values)
      : bytes(std::max<std::size_t>(itemsize(values.dtype), 4)), type(bytes == 8 ? "u64" : "u32") {
    if (const int64_t columns = values.shape[1]; columns > std::numeric_limits<std::uint32_t>::max())
      fail("sort", "a line of ", columns, " elements is more than a GPU sorts; split it, or sort it on the CPU");
  }

  std::size_t bytes;
  const char* type;
};

void merge_sort(CudaStream& stream, const Sorting& sorting) {
  const auto [key_bytes, key_type] = SortKeys(sorting.values);
  using device::kRankedWays, device::kSortThreads, device::kSortTile;
  const DType dtype = sorting.values.dtype;
  const int64_t rows = sorting.values.shape[0], columns = sorting.values.shape[1], kept = sorting.kept;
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

/// Writes `sorted` in place of the indices, if that is not null.
void radix_sort(CudaStream& stream, const Sorting& sorting, void* sorted = nullptr) {
  const auto [key_bytes, key_type] = SortKeys(sorting.values);
  const bool by_index = sorted == nullptr;
  using device::kDigitValues;
  const int64_t rows = sorting.values.shape[0], columns = sorting.values.shape[1];
  const int digits = static_cast<int>(key_bytes);
  const int64_t tiles = ceil_div(columns, int64_t{device::radix_rounds(digits)} * kDigitValues);
  const int64_t histograms = 2 * rows * tiles * kDigitValues, taken = histograms + rows * digits * kDigitValues;
  const int64_t words = taken + rows * digits;
  const Scratch keys(stream, 2 * rows * columns * key_bytes),
      origins(stream, by_index ? 2 * rows * columns * itemsize(i32) : 0), counters(stream, words * itemsize(i32));
  const Buffer cleared = dense_buffer(counters.data(), i32, {words});
  fill(stream, Source::of(0), cleared);
  device::RadixSortParams params{.values = cuda::checked(stream, sorting.values.data),
                                 .result = cuda::checked(stream, by_index ? sorting.indices : sorted),
                                 .keys = cuda::checked(stream, keys.data()),
                                 .origins = cuda::checked(stream, origins.data()),
                                 .published = cuda::checked(stream, cleared.data),
                                 .histograms = cuda::checked(stream, cleared.at(histograms)),
                                 .taken = cuda::checked(stream, cleared.at(taken)),
                                 .rows = rows,
                                 .columns = columns,
                                 .kept = sorting.kept,
                                 .tiles = static_cast<std::uint32_t>(tiles),
                                 .digit = 0,
                                 .descending = sorting.descending};
  const auto launch = [&](const std::string& entry) {
    cuda::launch(stream, "ops/radix_sort.cuh", entry, {.grid = {rows * tiles}, .block = {kDigitValues}}, params);
  };
  launch(cuda::instance("count_digits", sorting.values.dtype, key_type));
  for (; params.digit < digits; ++params.digit)
    launch(cuda::instance("sort_by_digit", sorting.values.dtype, key_type, by_index));
}

}  // namespace

void argsort(CudaStream& stream, const Sorting& sorting) {
  const int64_t rows = sorting.values.shape[0], columns = sorting.values.shape[1];
  const std::size_t key_bytes = SortKeys(sorting.values).bytes;
  // A merge sort moves the entries once for each doubling of a tile up to `kept`, and a radix sort once for each digit.
  const bool by_digits = rows * columns > kFewEntries && sorting.kept > int64_t{device::kSortTile} << key_bytes * 3 / 4;
  by_digits ? radix_sort(stream, sorting) : merge_sort(stream, sorting);
}

void sort_values(CudaStream& stream, const Buffer& values, void* sorted) {
  radix_sort(stream, {values, nullptr, values.shape[1], false}, sorted);
}

}  // namespace ferry::kernels
