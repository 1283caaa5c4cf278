// Readies the sum of an embedding's gradient, which adds the rows of each id in order.
#pragma once

#include "kernels/ops/index.h"

namespace ferry::kernels::cuda {

/// Writes the stable order of `ids` [1, rows], which are dense. Fills the table with zeros, if `indexing` asks for
/// that.
void order_rows(CudaStream& stream, const Indexing& indexing, const Buffer& ids, int64_t* order);

}  // namespace ferry::kernels::cuda
