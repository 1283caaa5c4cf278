// The parameter of every fused kernel. The host includes this file too.
#pragma once

namespace ferry::device {

/// The blocks of memory that a kernel uses, and after them the bits of the sizes and numbers that its source leaves
/// open.
template <int Count, int OpenValues>
struct Addresses {
  void* at[Count + OpenValues];
};

}  // namespace ferry::device
