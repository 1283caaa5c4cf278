// What a transport uses in place of its streams, fences and memory, so that it can also be recorded into a graph. There
// the graph's edges order the work, and working memory is the step's own.
#pragma once

#include "comm/transports/transport.h"

namespace ferry::comm {

inline kernels::Stream& stream_for(const Device& device) {
  return Transport::recorder != nullptr ? *Transport::recorder : backend_of(device).communication();
}

inline void run_in_order(kernels::Stream& stream, Inputs reads, Outputs writes, const std::function<void()>& launch) {
  Transport::recorder != nullptr ? launch() : run_fenced(stream, reads, writes, launch);
}

/// It lasts until the work that `run_in_order` has queued on it is done.
inline std::shared_ptr<Storage> staging_memory(const Device& device, std::size_t bytes) {
  if (Transport::recorder == nullptr || bytes == 0) return std::make_shared<Storage>(backend_of(device), bytes);
  const auto scratch = std::make_shared<const kernels::Scratch>(*Transport::recorder, bytes);
  auto storage = std::make_shared<Storage>(backend_of(device), bytes, Storage::Backing::later);
  storage->adopt(scratch->data(), scratch, false);
  return storage;
}

}  // namespace ferry::comm
