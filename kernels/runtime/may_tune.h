#pragma once

namespace ferry::kernels {

/// Whether the calling thread may time a vendor's kernels to choose among them. That takes many times as long as the
/// op and stops the GPU, so it is off for a shape that may never come again.
inline thread_local constinit bool may_tune = true;

}  // namespace ferry::kernels
