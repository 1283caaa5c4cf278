#pragma once

#include <utility>

namespace ferry {

/// Makes an object that is never destroyed, for function-local statics: tensors in the host's own statics, and its
/// threads, may still need ferry while the process exits.
template <class T, class... Arguments>
T& immortal(Arguments&&... arguments) {
  return *new T(std::forward<Arguments>(arguments)...);
}

}  // namespace ferry
