#include "kernels/runtime/modelled_device.h"

#include <algorithm>
#include <cstring>

#include "kernels/runtime/buffer.h"
#include "kernels/support/fail.h"

namespace ferry::kernels {
namespace {

// Shares of the GPU's peaks. The first two are what the fused matmul's cost model takes from an H100.
constexpr double kShareOfBandwidth = 0.835, kShareInMatmuls = 0.67, kShareInAttention = 0.4;
constexpr double kUsBetweenKernels = 1;
constexpr double kHostBytesPerUs = 25e3;  // PCIe

double peak_multiply_adds_per_us(const GpuDescription& gpu, const KernelWork& work) {
  const DType dtype = work.dtype;
  if (dtype == f32 && work.allows_tf32 && gpu.has_mma) return gpu.sms * gpu.cycles_per_us * gpu.tensor_core_fmas / 2;
  const int of_f32 = gpu.architecture > 80 ? 128 : 64;  // of one SM in one cycle
  const int of_tensor_cores = gpu.tensor_core_fmas * (is_float8(dtype) ? 2 : 1);
  const int of_one_sm = itemsize(dtype) <= 2 ? of_tensor_cores : dtype == f64 ? of_f32 / 2 : of_f32;
  return gpu.sms * gpu.cycles_per_us * of_one_sm;
}

}  // namespace

ModelledDevice::ModelledDevice(const GpuDescription& gpu, bool replaces_gpus)
    : Backend(Modelled()), gpu_(gpu), replaces_gpus_(replaces_gpus) {
  memory().set_capacity(std::size_t{1} << 50);
}

bool ModelledDevice::replaces(bool is_cuda, int index) const {
  if (!replaces_gpus_) return !is_cuda && index == 1;
  if (is_cuda && index > 0) fail("DryRun", "cuda:", index, " was named, and a rank has only cuda:0; use comm::world()");
  return is_cuda;
}

void ModelledDevice::check_active() const {
  if (active != this) fail("DryRun", "one of its tensors is used after it, or on another thread; it has no values");
}

void ModelledDevice::run_kernel(std::string_view name, const KernelWork& work) {
  const double share = work.is_attention ? kShareInAttention : kShareInMatmuls;
  const double math = work.multiply_adds / (share * peak_multiply_adds_per_us(gpu_, work));
  const double traffic = static_cast<double>(work.bytes) / (kShareOfBandwidth * gpu_.memory_bytes_per_us);
  compute_.spend(name, kUsBetweenKernels + std::max(math, traffic));
}

std::vector<ModelledDevice::Span> ModelledDevice::take_timeline() {
  origin_ = compute_.now = communication_.now = std::max(compute_.now, communication_.now);
  return std::exchange(spans_, {});
}

std::string ModelledDevice::describe() const { return concat("a model of the ", gpu_.model, ", in a dry run"); }

void ModelledDevice::Clock::spend(std::string_view name, double microseconds) {
  device_.check_active();
  device_.spans_.push_back({std::string(name), this == &device_.communication_, now - device_.origin_, microseconds});
  now += microseconds;
}

void* ModelledDevice::Clock::allocate(std::size_t bytes) {
  constexpr std::size_t kAddressUnit = 512;
  device_.check_active();
  void* data = device_.memory().allocate(bytes, [&] {
    std::uintptr_t& next = device_.next_address_;
    // An address that is compared, and never followed.
    return reinterpret_cast<void*>(std::exchange(next, next + (bytes / kAddressUnit + 1) * kAddressUnit));
  });
  if (data == nullptr) device_.memory().out_of_memory(device_.describe(), bytes);
  return data;
}

void ModelledDevice::Clock::copy_bytes(void* to, const void* /*from*/, std::size_t bytes, Direction direction) {
  if (direction == Direction::within_devices) return device_.run_kernel("copy", {2 * bytes});
  spend(direction == Direction::to_host ? "to the host" : "from the host",
        static_cast<double>(bytes) / kHostBytesPerUs);
  if (direction == Direction::to_host && bytes > 0) std::memset(to, 0, bytes);
}

// An Event is opaque to all but the device that made it.
Fence ModelledDevice::Clock::record() {
  return std::static_pointer_cast<const Event>(std::shared_ptr<const void>(std::make_shared<double>(now)));
}

void ModelledDevice::Clock::wait(const Fence& fence) {
  if (fence != nullptr)
    now = std::max(now, *std::static_pointer_cast<const double>(std::shared_ptr<const void>(fence)));
}

}  // namespace ferry::kernels
