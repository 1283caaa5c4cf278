#include "kernels/index.h"

#include "kernels/fail.h"

namespace ferry::kernels {

void fail_bad_index(const char* call, int64_t index, int64_t size, const char* note) {
  fail(call, "index ", index, " is out of range for a dim of size ", size, "; indices must be at least 0 and below ",
       size, note);
}

}  // namespace ferry::kernels
