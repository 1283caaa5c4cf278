#include "kernels/cuda/runtime/modules.h"

#include <array>
#include <mutex>
#include <unordered_map>

#include "kernels/cuda/runtime/gpu.h"
#include "kernels/support/immortal.h"

namespace ferry::kernels::cuda {
namespace {

/// Enough for a few large steps that are compiled again and again.
constexpr std::size_t kMostIdleModules = 256;

struct ModuleCalls {
  const Library& library = driver().library;
  FERRY_IMPORT(cuModuleUnload);
};

struct DeviceModules {
  struct Module {
    CUmodule handle;
    OwnedKernel kernel;
    std::uint64_t asked_at;
  };
  using BySource = std::unordered_map<std::string, Module>;

  static DeviceModules& of(const Gpu& gpu) {
    static auto& devices = immortal<std::array<DeviceModules, kMaxDevices>>();
    return devices[gpu.index()];
  }

  OwnedKernel find(const std::string& source) {
    const auto found = by_source.find(source);
    if (found == by_source.end()) return nullptr;
    found->second.asked_at = ++clock;
    return found->second.kernel;
  }

  std::mutex mutex;
  BySource by_source;
  std::uint64_t clock = 0;
};

}  // namespace

OwnedKernel find_module(Gpu& gpu, const std::string& source) {
  DeviceModules& modules = DeviceModules::of(gpu);
  const std::lock_guard lock(modules.mutex);
  return modules.find(source);
}

OwnedKernel load_module(Gpu& gpu, const std::string& source, const Cubin& cubin) {
  DeviceModules& modules = DeviceModules::of(gpu);
  const std::lock_guard lock(modules.mutex);
  if (OwnedKernel known = modules.find(source)) return known;
  const Current current(gpu);
  CUmodule handle = nullptr;
  Kernel kernel = nullptr;
  check(driver().cuModuleLoadData(&handle, cubin.image.data()), "loading a kernel");
  check(driver().cuModuleGetFunction(&kernel, handle, cubin.symbol.c_str()), "loading a kernel");
  modules.by_source[source] = {handle, std::make_shared<const Kernel>(kernel), 0};
  return modules.find(source);
}

void unload_idle_modules(Gpu& gpu) {
  DeviceModules& modules = DeviceModules::of(gpu);
  const std::lock_guard lock(modules.mutex);
  std::vector<DeviceModules::BySource::iterator> idle;
  for (auto entry = modules.by_source.begin(); entry != modules.by_source.end(); ++entry) {
    if (entry->second.kernel.use_count() == 1) idle.push_back(entry);
  }
  if (idle.size() <= kMostIdleModules) return;
  std::ranges::sort(idle, {}, [](const auto& entry) { return entry->second.asked_at; });
  idle.resize(idle.size() - kMostIdleModules / 2);  // so that the wait is rare

  static const ModuleCalls& calls = immortal<ModuleCalls>();
  const Current current(gpu);
  check(driver().cuStreamSynchronize(static_cast<CudaStream&>(gpu.compute()).handle()), "waiting for the GPU");
  for (const auto& entry : idle) {
    const CUmodule handle = modules.by_source.extract(entry).mapped().handle;
    check(calls.cuModuleUnload(handle), "unloading a kernel");
  }
}

}  // namespace ferry::kernels::cuda
