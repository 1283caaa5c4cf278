#include "kernels/cuda/strict.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <vector>

#include "kernels/cuda/gpu.h"
#include "kernels/immortal.h"

namespace ferry::kernels::cuda::strict {
namespace {

struct Block {
  const Gpu* owner;
  std::size_t bytes;

  bool operator==(const Block&) const = default;
};

struct Ledger {
  std::mutex mutex;
  std::map<CUdeviceptr, Block> blocks;
  std::vector<std::pair<CUdeviceptr, Block>> foreign;
};

Ledger& ledger() {
  static auto& blocks = immortal<Ledger>();
  return blocks;
}

/// `user` if it is one of several.
const Gpu* owner_of(CUdeviceptr address, const Gpu& user) {
  const std::lock_guard lock(ledger().mutex);
  const Gpu* owner = nullptr;
  const auto consider = [&](CUdeviceptr start, const Block& block) {
    if (owner != &user && address - start < block.bytes) owner = block.owner;
  };
  if (auto after = ledger().blocks.upper_bound(address); after != ledger().blocks.begin()) {
    consider(std::prev(after)->first, std::prev(after)->second);
  }
  for (const auto& [start, block] : ledger().foreign) consider(start, block);
  return owner;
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

void admitted(const Gpu& user, const void* data, std::size_t bytes) {
  const std::lock_guard lock(ledger().mutex);
  ledger().foreign.emplace_back(device_pointer(data), Block{&user, bytes});
}

void dismissed(const Gpu& user, const void* data, std::size_t bytes) noexcept {
  const std::lock_guard lock(ledger().mutex);
  auto& ranges = ledger().foreign;
  const auto found = std::find(ranges.begin(), ranges.end(), std::pair(device_pointer(data), Block{&user, bytes}));
  if (found != ranges.end()) ranges.erase(found);
}

void check_address(const Gpu& user, const void* data) {
  const Gpu* owner = owner_of(device_pointer(data), user);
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
