// The gradient of an embedding: a scatter_add of whole rows, in a fixed order.
#pragma once

#include "kernels/ops/index.h"

namespace ferry::kernels::cuda {

/// False unless whole rows of floats go into a table whose rows are dense.
bool try_add_rows(CudaStream& stream, const Indexing& indexing);

}  // namespace ferry::kernels::cuda
