// Readies the sum of an embedding's gradient, which adds the rows of each id in order.
#pragma once

#include "kernels/ops/index.h"

namespace ferry::kernels::cuda {

/// Whether the ids are few enough to be ranked in one pass, and not sorted.
bool ranks_ids(const Indexing& indexing);

/// The start of filling a dense table with zeros, which the ranking of ids leaves time for.
struct Clearing {
  bool* is_named = nullptr;  // gets, for each row of the table, whether an id names it
  int64_t packs = 0;         // of 16 bytes, that are filled from the table's start
};

/// Writes the stable order of `ids` [1, rows], which are dense. `clearing` must be empty unless it ranks them.
void order_rows(CudaStream& stream, const Indexing& indexing, const Buffer& ids, int64_t* order,
                const Clearing& clearing);

}  // namespace ferry::kernels::cuda
