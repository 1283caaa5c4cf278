// table[index[i]] += items[i] for whole rows, in the order of i and without sorting. A block owns a tile of columns of
// the table's rows that are equal modulo a power of two. It reads the index a stretch at a time, lists in order the
// entries that name its rows, and adds those. Only one thread ever adds to an element, so the order is fixed; the adds
// are atomic only so that they need not wait for the old value, which a frequent row would do at every step.
#pragma once

#include "common.cuh"
#include "report.cuh"

namespace ferry::device {

struct RowsLayout {
  i64 rows, columns, row_step, column_step;  // of the items
  i64 index_step, table_rows, table_step;
  i64 owners;
};

template <class T, int Threads>
__global__ void __launch_bounds__(Threads) add_rows(const T* __restrict__ items, const i64* __restrict__ index,
                                                    Wide<T>* table, RowsLayout p, Reporter reporter) {
  constexpr int kReads = 8, kStretch = kReads * Threads;
  __shared__ u32 ballots[kStretch / 32];
  __shared__ u16 places[kStretch];
  __shared__ i64 targets[kStretch];
  const i64 owner = blockIdx.x & (p.owners - 1), column = blockIdx.x / p.owners * Threads + threadIdx.x;

  for (i64 start = 0; start < p.rows; start += kStretch) {
    i64 chosen[kReads];
    bool owned[kReads];
#pragma unroll
    for (int r = 0; r < kReads; ++r)
      chosen[r] = index[minimum(start + r * Threads + threadIdx.x, p.rows - 1) * p.index_step];
#pragma unroll
    for (int r = 0; r < kReads; ++r) {
      const int place = r * Threads + threadIdx.x;
      owned[r] =
          start + place < p.rows && (chosen[r] & (p.owners - 1)) == owner && reporter.accepts(chosen[r], p.table_rows);
      const u32 ballot = __ballot_sync(~0U, owned[r]);
      if (place % 32 == 0) ballots[place / 32] = ballot;
    }
    __syncthreads();

    int listed = 0;
#pragma unroll
    for (int word = 0; word < kStretch / 32; ++word) {
      const int r = word / (Threads / 32);
      if (owned[r] && word % (Threads / 32) == threadIdx.x / 32) {
        const int rank = listed + __popc(ballots[word] & ((1U << threadIdx.x % 32) - 1));
        places[rank] = u16(r * Threads + threadIdx.x);
        targets[rank] = chosen[r];
      }
      listed += __popc(ballots[word]);
    }
    __syncthreads();

    for (int first = 0; first < listed && column < p.columns; first += kReads) {
      T values[kReads];
#pragma unroll
      for (int r = 0; r < kReads; ++r) {
        values[r] = items[(start + places[minimum(first + r, listed - 1)]) * p.row_step + column * p.column_step];
      }
#pragma unroll
      for (int r = 0; r < kReads; ++r) {
        if (first + r < listed)
          atomicAdd(table + targets[first + r] * p.table_step + column, convert<Wide<T>>(values[r]));
      }
    }
  }
}

}  // namespace ferry::device
