// What a host program can ask of ferry as a whole.
#pragma once

#include <ferry/device.h>

#include <cstddef>
#include <optional>
#include <string_view>

namespace FERRY_PUBLIC ferry {

/// Of the library that is linked, such as "0.1.0".
std::string_view version();

/// The most threads that work on one op on the CPU, the caller's included, or compile CUDA kernels. With 1, ops start
/// no thread. Unless set, it is FERRY_THREADS, or else the number of cores that the process may use.
void set_num_threads(int count);
int get_num_threads();

/// Caps the bytes that are live on a device, or on each of this process's devices of a group: a request beyond that
/// throws OutOfMemory. Cached memory is given back rather than kept above the cap. `std::nullopt` lifts it.
void set_memory_limit(const Device& device, std::optional<std::size_t> bytes);

}  // namespace ferry
