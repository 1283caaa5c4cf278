#include "kernels/cuda/runtime/gpu.h"

#include <array>
#include <cstdint>
#include <limits>
#include <utility>

#include "kernels/cuda/runtime/faults.h"
#include "kernels/cuda/runtime/peers.h"
#include "kernels/ops/index.h"
#include "kernels/runtime/late_errors.h"
#include "kernels/runtime/settings.h"

namespace ferry::kernels::cuda {
namespace {

thread_local const Gpu* current_gpu = nullptr;

/// It fails only once the driver has shut down, or is ruined.
struct FreeOn {
  const CudaStream& stream;
  void operator()(void* data) const {
    const Current current(stream.gpu());
    driver().cuMemFreeAsync(device_pointer(data), stream.handle());
  }
};

GpuDescription read_description(CUdevice device) {
  const auto read = [&](CUdevice_attribute which) {
    int value = 0;
    check(driver().cuDeviceGetAttribute(&value, which, device), "reading the GPU's properties");
    return value;
  };
  const int architecture =
      10 * read(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) + read(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  // The driver does not tell what the tensor cores do, so that is taken from the latest model that is no newer.
  GpuDescription gpu = kGpuModels.front();
  for (const GpuDescription& known : kGpuModels) {
    if (known.architecture <= architecture) gpu = known;
  }
  gpu.model = {};
  gpu.has_wgmma = gpu.has_wgmma && gpu.architecture == architecture;
  gpu.architecture = architecture;
  gpu.sms = read(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  gpu.threads_per_sm = read(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR);
  gpu.blocks_per_sm = read(CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR);
  gpu.registers_per_sm = read(CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR);
  gpu.shared_bytes_per_block = read(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  gpu.shared_bytes_per_sm = read(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR);
  gpu.l2_bytes = read(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE);
  // Clocks are in kHz, and the bus, whose width is in bits, moves data twice in a cycle.
  gpu.cycles_per_us = read(CU_DEVICE_ATTRIBUTE_CLOCK_RATE) / 1e3;
  gpu.memory_bytes_per_us =
      read(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE) / 1e3 * 2 * read(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH) / 8;
  return settings().gpu_model == nullptr ? gpu : gpu.limited_to(*settings().gpu_model);
}

}  // namespace

// Failures are left to the next call, which reports them: this also runs in destructors while the process exits.
Current::Current(const Gpu& gpu) noexcept : outer_(std::exchange(current_gpu, &gpu)) {
  if (outer_ != nullptr && outer_->context() == gpu.context()) return;
  if (driver().cuCtxGetCurrent(&restore_) != CUDA_SUCCESS || restore_ == gpu.context()) return;
  driver().cuCtxSetCurrent(gpu.context());
  // To the host's runtime a thread without a context is on GPU 0 already, so that one can stay.
  switched_ = restore_ != nullptr || gpu.ordinal() != 0;
}

Current::~Current() {
  if (switched_) driver().cuCtxSetCurrent(restore_);
  current_gpu = outer_;
}

const Gpu* Current::device() { return current_gpu; }

Gpu::Gpu(int index, int ordinal) : index_(index), ordinal_(ordinal) {
  check(driver().cuDeviceGet(&device_, ordinal), "opening the GPU");
  check(driver().cuDevicePrimaryCtxRetain(&context_, device_), "opening the GPU");
  std::size_t capacity = 0;
  check(driver().cuDeviceTotalMem(&capacity, device_), "opening the GPU");
  memory().set_capacity(capacity);
  description_ = read_description(device_);
  const Current current(*this);

  CUmemPoolProps properties{};
  properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = ordinal;
  check(driver().cuMemPoolCreate(&pool_, &properties), "making a memory pool");
  cuuint64_t keep = std::numeric_limits<cuuint64_t>::max();  // else every synchronisation would empty the pool
  check(driver().cuMemPoolSetAttribute(pool_, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &keep), "making a memory pool");

  void* shared = nullptr;
  check(driver().cuMemHostAlloc(&shared, sizeof(device::Report), CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_PORTABLE),
        "pinning host memory");
  report_ = new (shared) device::Report{};
  compute_.emplace(*this, false);
  communication_.emplace(*this, true);
}

BlockResources Gpu::resources_of(CUfunction kernel, std::int64_t threads, std::size_t dynamic_bytes) {
  int registers = 0, static_bytes = 0;
  check(driver().cuFuncGetAttribute(&registers, CU_FUNC_ATTRIBUTE_NUM_REGS, kernel), "measuring a kernel");
  check(driver().cuFuncGetAttribute(&static_bytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, kernel), "measuring a kernel");
  return {threads, registers, static_bytes + static_cast<std::int64_t>(dynamic_bytes)};
}

// This text starts every key of the tuning cache, so a choice made as one model is never used as another.
std::string Gpu::describe() const {
  std::array<char, 256> name{};
  check(driver().cuDeviceGetName(name.data(), name.size(), device_), "reading the GPU's name");
  return concat(name.data(), description_.model.empty() ? "" : " as ", description_.model,
                settings().virtual_gpus > 0 ? ", virtual" : "");
}

// A spare block comes and goes without any call to the driver.
void* Gpu::allocate(std::size_t bytes, const CudaStream& stream) {
  void* data = memory().allocate(bytes, [&] {
    void* spare = &stream == &*compute_ ? spare_blocks_.take(bytes) : nullptr;
    return spare != nullptr ? spare : take_from_pool(bytes, stream);
  });
  if (data == nullptr) memory().out_of_memory(concat("cuda:", index_), bytes);
  return data;
}

/// Null if the GPU is full.
void* Gpu::take_from_pool(std::size_t bytes, const CudaStream& on) {
  const Current current(*this);
  CUstream stream = on.handle();
  const bool capped = memory().is_capped();
  const std::size_t allowed = capped ? std::max(memory().limit(), reserved_bytes()) : 0;
  CUdeviceptr data = 0;
  const auto attempt = [&] { return driver().cuMemAllocFromPoolAsync(&data, bytes, pool_, stream); };
  CUresult result = attempt();
  const bool outgrew = result == CUDA_SUCCESS && capped && reserved_bytes() > allowed;
  if (outgrew) driver().cuMemFreeAsync(data, stream);
  if (outgrew || result == CUDA_ERROR_OUT_OF_MEMORY) {
    release_cache();  // with the frees that are still queued
    result = attempt();
  }
  if (result == CUDA_ERROR_OUT_OF_MEMORY) return nullptr;
  check(result, "allocating memory");
  return reinterpret_cast<void*>(data);
}

void Gpu::free(void* data, std::size_t bytes, const CudaStream& stream) noexcept {
  memory().remove(bytes);
  &stream == &*compute_ ? spare_blocks_.give(data, bytes, FreeOn{stream}) : FreeOn{stream}(data);
}

std::size_t Gpu::reserved_bytes() {
  cuuint64_t reserved = 0;
  check(driver().cuMemPoolGetAttribute(pool_, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, &reserved), "measuring the pool");
  return reserved;
}

void Gpu::release_cache() {
  const Current current(*this);
  spare_blocks_.clear(FreeOn{*compute_});
  check(driver().cuStreamSynchronize(compute_->handle()), "waiting for the GPU");
  check(driver().cuStreamSynchronize(communication_->handle()), "waiting for the GPU");
  check(driver().cuMemPoolTrimTo(pool_, 0), "releasing cached memory");
}

CUevent Gpu::take_event() {
  const std::lock_guard lock(mutex_);
  CUevent event = nullptr;
  if (spare_events_.empty()) {
    check(driver().cuEventCreate(&event, CU_EVENT_DISABLE_TIMING), "making an event");
  } else {
    event = spare_events_.back();
    spare_events_.pop_back();
  }
  return event;
}

void Gpu::return_event(CUevent event) noexcept {
  const std::lock_guard lock(mutex_);
  spare_events_.push_back(event);
}

void Gpu::throw_reported() {
  throw_posted_fault(*this);
  const std::lock_guard lock(mutex_);
  if (report_->call == nullptr) return;
  const device::Report report = std::exchange(*report_, {});
  try {
    fail_bad_index(
        report.call, report.index, report.size,
        concat(". It was found on cuda:", index_, " after the call had returned; it touched no memory").c_str());
  } catch (const Error& error) {
    note_late_error(*this, error.what());
    throw;
  }
}

bool Gpu::reaches(Backend& peer) {
  return peer.is_cuda() && connect_peers(*this, static_cast<Gpu&>(peer)) == PeerLink::direct;
}

bool Gpu::can_access(const Gpu& peer) const {
  int possible = 0;
  check(driver().cuDeviceCanAccessPeer(&possible, device_, peer.device_), "asking for peer access");
  return possible != 0;
}

bool Gpu::set_pool_access(const Gpu& peer, bool open) {
  const Current current(*this);
  CUmemAccessDesc access{};
  access.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  access.location.id = peer.ordinal_;
  access.flags = open ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : CU_MEM_ACCESS_FLAGS_PROT_NONE;
  return driver().cuMemPoolSetAccess(pool_, &access, 1) == CUDA_SUCCESS;
}

}  // namespace ferry::kernels::cuda
