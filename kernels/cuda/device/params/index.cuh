// The parameters of index.cuh and add_rows.cuh in device/ops/.
#pragma once

#include "kernels/cuda/device/common/report.cuh"
#include "kernels/cuda/device/params/loop.cuh"

namespace ferry::device {

/// Checks indices into a dim of `size`, of which the table holds only the entries from `first` on. The table's address
/// is that which entry 0 would have.
struct ShardReporter {
  Reporter whole;
  i64 first, size;

  /// Whether `index` is among the `held` entries. It is reported only if the whole dim lacks it.
  bool accepts(i64 index, i64 held) const {
    return whole.accepts(index, size) && index >= first && index - first < held;
  }
};

template <int Class>
struct IndexParams {
  OutPointer items;
  InPointer index;
  OutPointer table;
  LoopNest<Class> loop;                   // over those three
  i64 table_size, table_stride;           // along the indexed dim
  i64 length, item_stride, index_stride;  // of a thread's line
  ShardReporter reporter;
};

template <int Class>
struct MultiIndexParams {
  OutPointer items;
  InPointer table;
  struct Indexed {
    InPointer index;
    i64 size, stride;
  } dims[4];
  LoopNest<Class> loop;  // over the items, the table and each index
  Reporter reporter;
};

/// Dense rows of indices.
struct DropOverwrittenParams {
  InPointer index;
  InPointer order;  // sorts each row of `index`, stably
  OutPointer kept;
  i64 count, length;  // of all rows, and of one
  i64 size;           // of the indexed dim
  Reporter reporter;
};

struct AddRowsParams {
  InPointer items, index;
  InPointer order;  // sorts `index`
  OutPointer table;
  i64 rows, columns, row_stride, column_stride;  // of the items
  i64 table_rows, table_stride;
  ShardReporter reporter;
};

/// Dense rows.
struct SearchParams {
  InPointer sorted, values;
  OutPointer counts;
  i64 entries;        // of a row of `sorted`
  i64 count, of_row;  // of the values
};

}  // namespace ferry::device
