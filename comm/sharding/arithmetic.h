// What, besides the program, decides the bits of results on logical ranks.
#pragma once

#include <ferry/files.h>

namespace ferry::comm {

inline constexpr const char* kMeshKey = "logical ranks";

/// The logical ranks, and where this process has one of them, the hardware and the versions of the libraries that
/// compute, by name. Empty unless `device` is a group of logical ranks.
Metadata arithmetic_of(const Device& device);

}  // namespace ferry::comm
