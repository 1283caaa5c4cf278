// Readies the sum of an embedding's gradient, which adds the rows of each id in order.
#pragma once

#include "kernels/ops/index.h"

namespace ferry::kernels::cuda {

/// Whether the ids are few enough to be ranked in one pass, and not sorted.
bool ranks_ids(const Indexing& indexing);

/// Writes the stable order of `ids` [1, rows], which are dense. If it ranks them, and `is_named` is not null, it also
/// writes for each row of the table whether an id names it.
void order_rows(CudaStream& stream, const Indexing& indexing, const Buffer& ids, int64_t* order, bool* is_named);

}  // namespace ferry::kernels::cuda
