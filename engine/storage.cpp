#include "engine/storage.h"

#include <algorithm>
#include <optional>

#include "engine/tensor_impl.h"

namespace ferry {

kernels::Backend& backend_of(const Device& device) {
  return device.is_cuda() ? kernels::cuda_backend(device.index()) : kernels::cpu_backend(device.index());
}

Storage::Storage(kernels::Backend& backend, std::size_t bytes)
    : backend_(backend), bytes_(bytes), data_(bytes == 0 ? nullptr : backend.compute().allocate(bytes)) {}

Storage::~Storage() {
  if (data_ == nullptr) return;
  if (visits_.empty()) {
    backend_.compute().free(data_, bytes_);
    return;
  }
  // Another stream may still be using the block. It is freed behind that work, where compute need not wait for it.
  kernels::Stream& side = backend_.communication();
  try {
    side.wait(backend_.compute().record());
    await_fences(side, Use::write);
  } catch (const Error&) {
    // The driver has shut down or is ruined, so nothing will reuse the block.
  }
  side.free(data_, bytes_);
}

void Storage::await_fences(kernels::Stream& stream, Use use) {
  const std::lock_guard lock(mutex_);
  const auto conflicts = [use](const Visit& visit) { return use == Use::write || visit.use == Use::write; };
  for (const Visit& visit : visits_) {
    if (conflicts(visit)) stream.wait(visit.fence);
  }
  if (&stream != &backend_.compute()) return;
  std::erase_if(visits_, conflicts);  // every later use comes after the compute stream's work, and so after these
  fenced_.store(!visits_.empty(), std::memory_order_release);
}

void Storage::leave_fence(kernels::Stream& stream, const kernels::Fence& fence, Use use) {
  if (fence == nullptr) return;
  const std::lock_guard lock(mutex_);
  std::erase_if(visits_, [&](const Visit& visit) { return visit.stream == &stream && visit.use == use; });
  visits_.push_back({&stream, fence, use});
  fenced_.store(true, std::memory_order_release);
}

void run_fenced(kernels::Stream& stream, std::span<const Tensor> reads, std::span<const Tensor> writes,
                const std::function<void()>& launch) {
  const auto for_each_storage = [&](const auto& visit) {
    for (const Tensor& tensor : reads) visit(*impl(tensor).storage, Use::read);
    for (const Tensor& tensor : writes) visit(*impl(tensor).storage, Use::write);
  };
  SmallVector<kernels::Backend*, 8> joined;
  for_each_storage([&](Storage& storage, Use use) {
    storage.await(stream, use);
    if (std::find(joined.begin(), joined.end(), &storage.backend()) != joined.end()) return;
    joined.push_back(&storage.backend());
    stream.wait(storage.backend().compute().record());
  });
  const auto leave_fences = [&] {
    const kernels::Fence done = stream.record();
    for_each_storage([&](Storage& storage, Use use) { storage.leave_fence(stream, done, use); });
  };
  try {
    std::optional<kernels::PeerAccess> fenced;
    const auto is_peer = [&](const kernels::Backend* backend) { return backend != &stream.backend(); };
    if (std::any_of(joined.begin(), joined.end(), is_peer)) fenced.emplace();
    launch();
  } catch (...) {
    leave_fences();  // part of the work may have been queued
    throw;
  }
  leave_fences();
}

}  // namespace ferry
