// A CUDA device: two streams and a stream-ordered pool. Virtual devices share a GPU and nothing else.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "kernels/cuda/device/common/report.cuh"
#include "kernels/cuda/runtime/driver.h"
#include "kernels/cuda/runtime/spare_blocks.h"
#include "kernels/cuda/runtime/stream.h"
#include "kernels/runtime/backend.h"
#include "kernels/runtime/gpu_description.h"
#include "kernels/support/fail.h"

namespace ferry::kernels {

namespace cuda {

class Gpu final : public Backend {
 public:
  Gpu(int index, int ordinal);

  bool is_cuda() const override { return true; }
  std::string describe() const override;
  Stream& compute() override { return *compute_; }
  Stream& communication() override { return *communication_; }
  bool reaches(Backend& peer) override;
  bool has_late_report() const override { return static_cast<volatile device::Report*>(report_)->call != nullptr; }
  std::size_t reserved_bytes() override;
  void release_cache() override;

  int index() const { return index_; }
  int ordinal() const { return ordinal_; }  // of the real GPU
  CUcontext context() const { return context_; }
  const GpuDescription& description() const { return description_; }
  int architecture() const { return description_.architecture; }

  /// Under FERRY_GPU_MODEL, throws if that model could not hold `together` blocks of this kernel at once. Otherwise the
  /// driver does the checking. The device must be current.
  void check_launch(CUfunction kernel, std::int64_t threads, std::size_t dynamic_bytes, std::int64_t together) const {
    if (!description_.model.empty()) description_.check_launch(resources_of(kernel, threads, dynamic_bytes), together);
  }

  void* allocate(std::size_t bytes, const CudaStream& stream);
  void free(void* data, std::size_t bytes, const CudaStream& stream) noexcept;

  /// Whether the hardware lets this GPU address the memory of `peer`.
  bool can_access(const Gpu& peer) const;

  /// Opens or closes this device's pool to `peer`. False if the driver refuses.
  bool set_pool_access(const Gpu& peer, bool open);

  CUevent take_event();
  void return_event(CUevent event) noexcept;

  /// Where kernels report a bad index: host memory that the GPU can write.
  device::Report* report() const { return report_; }
  void throw_reported();

 private:
  static BlockResources resources_of(CUfunction kernel, std::int64_t threads, std::size_t dynamic_bytes);
  void* take_from_pool(std::size_t bytes, const CudaStream& on);

  int index_, ordinal_;
  CUdevice device_ = 0;
  CUcontext context_ = nullptr;
  GpuDescription description_{};
  CUmemoryPool pool_ = nullptr;
  SpareBlocks spare_blocks_;  // of the compute stream
  device::Report* report_ = nullptr;
  std::optional<CudaStream> compute_, communication_;
  std::mutex mutex_;  // guards the spare events and the report
  std::vector<CUevent> spare_events_;
};

/// Makes a device current for this thread, and afterwards puts back what the host program had.
class Current {
 public:
  explicit Current(const Gpu& gpu) noexcept;
  Current(const Current&) = delete;
  Current& operator=(const Current&) = delete;
  ~Current();

  /// The innermost scope's device, or null.
  static const Gpu* device();

 private:
  const Gpu* outer_;
  CUcontext restore_ = nullptr;
  bool switched_ = false;
};

}  // namespace cuda

class Event {
 public:
  explicit Event(CudaStream& on) : stream(on), handle(on.gpu().take_event()) {}
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;
  ~Event() { stream.gpu().return_event(handle); }

  CudaStream& stream;
  CUevent handle;
};

}  // namespace ferry::kernels
