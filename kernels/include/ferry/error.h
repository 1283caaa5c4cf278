#pragma once

#include <ferry/export.h>

#include <stdexcept>

namespace FERRY_PUBLIC ferry {

/// What ferry throws. The message names the call, the values it was given and the fix; the engine stays usable.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A device ran out of memory. Catch it to retry with a smaller batch.
class OutOfMemory : public Error {
 public:
  using Error::Error;
};

}  // namespace ferry
