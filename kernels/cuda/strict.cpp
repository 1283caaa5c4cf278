#include "kernels/cuda/strict.h"

#include <map>
#include <mutex>

#include "kernels/cuda/gpu.h"
#include "kernels/immortal.h"

namespace ferry::kernels::cuda::strict {
namespace {

struct Block {
  const Gpu* owner;
  std::size_t bytes;
};

struct Ledger {
  std::mutex mutex;
  std::map<CUdeviceptr, Block> blocks;
};

Ledger& ledger() {
  static auto& blocks = immortal<Ledger>();
  return blocks;
}

const Gpu* owner_of(CUdeviceptr address) {
  const std::lock_guard lock(ledger().mutex);
  auto block = ledger().blocks.upper_bound(address);
  if (block == ledger().blocks.begin()) return nullptr;
  --block;
  return address < block->first + block->second.bytes ? block->second.owner : nullptr;
}

}  // namespace

void allocated(const Gpu& owner, const void* data, std::size_t bytes) {
  const std::lock_guard lock(ledger().mutex);
  ledger().blocks[device_pointer(data)] = {&owner, bytes};
}

void freed(const void* data) noexcept {
  const std::lock_guard lock(ledger().mutex);
  ledger().blocks.erase(device_pointer(data));
}

void check_address(const Gpu& user, const void* data) {
  const Gpu* owner = owner_of(device_pointer(data));
  if (owner == nullptr) {
    fail("strict mode", "a launch on cuda:", user.index(), " was given ", data, ", which is not live GPU memory");
  }
  if (owner != &user && !PeerAccess::declared()) {
    fail("strict mode", "a launch on cuda:", user.index(), " was given memory of cuda:", owner->index(),
         " without declaring peer access");
  }
}

void check_current(const Gpu& gpu) {
  CUcontext context = nullptr;
  check(driver().cuCtxGetCurrent(&context), "reading the current device");
  if (Current::device() != &gpu || context != gpu.context()) {
    fail("strict mode", "a stream of cuda:", gpu.index(), " was used while that device was not the current one");
  }
}

}  // namespace ferry::kernels::cuda::strict
