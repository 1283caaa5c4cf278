// Compiles a step's fused kernels in parallel, while the calling thread goes on to load and tune the vendors' ones.
#include <atomic>
#include <future>
#include <map>
#include <thread>

#include "kernels/cpu/runtime/threads.h"
#include "kernels/cuda/codegen/fused_matmul.h"
#include "kernels/cuda/codegen/fused_source.h"
#include "kernels/cuda/codegen/fused_tiling.h"
#include "kernels/cuda/device/params/fused.cuh"
#include "kernels/cuda/runtime/gpu.h"
#include "kernels/cuda/runtime/launch.h"
#include "kernels/runtime/settings.h"
#include "kernels/support/signals.h"

namespace ferry::kernels {
namespace {

/// A device::Addresses whose count is known only at run time.
using AddressList = SmallVector<void*, 48>;
static_assert(std::is_same_v<decltype(device::Addresses<2>::at), void* [2]> &&
              sizeof(device::Addresses<2>) == 2 * sizeof(void*));

/// Compiles sources in the order that they were added.
class Compilers {
 public:
  std::shared_future<cuda::Cubin> add(const cuda::KernelSource& source, int architecture) {
    const auto [entry, is_new] = results_.try_emplace(source.code);
    if (is_new) {
      jobs_.emplace_back([=] { return compile_cached(source, architecture, settings().cache_directory); });
      entry->second = jobs_.back().get_future();
    }
    return entry->second;
  }

  void start() {
    results_.clear();
    while (threads_.size() < std::min<std::size_t>(cpu::thread_count(), jobs_.size())) {
      threads_.push_back(quiet_thread<std::jthread>([this](const std::stop_token& stop) {
        for (std::size_t job = 0; !stop.stop_requested() && (job = next_++) < jobs_.size();) jobs_[job]();
      }));
    }
  }

 private:
  std::map<std::string, std::shared_future<cuda::Cubin>> results_;
  std::vector<std::packaged_task<cuda::Cubin()>> jobs_;
  std::atomic<std::size_t> next_{0};
  std::vector<std::jthread> threads_;  // last, so that they stop first
};

class CudaKernel final : public FusedKernel {
 public:
  CudaKernel(CudaStream& stream, const Bundle& bundle, const std::shared_ptr<Compilers>& compilers)
      : generated_(bundle, stream.gpu().description()), kernel_(cuda::find_kernel(stream, generated_.source.code)) {
    if (bundle[0].matmul) with_matmul_ = bundle[0];
    if (kernel_ != nullptr) return;
    cubin_ = compilers->add(generated_.source, stream.gpu().architecture());
    compilers_ = compilers;
  }

  void run(Stream& any_stream, std::span<void* const> blocks) const override {
    auto& stream = static_cast<CudaStream&>(any_stream);
    if (kernel_ == nullptr) {
      kernel_ = cuda::add_kernel(stream, generated_.source.code, cubin_.get());
      cubin_ = {};
      compilers_ = nullptr;
    }
    AddressList addresses;
    for (const int block : generated_.blocks) addresses.push_back(stream.checked(blocks[block]));
    device::FusedMatmulParams matmul =
        with_matmul_ ? cuda::fused_matmul_params(stream, *with_matmul_, blocks) : device::FusedMatmulParams{};
    std::array<void*, 2> parameters{addresses.data(), &matmul};  // other kernels take only the first
    launch_with(stream, kernel_, {generated_.grid}, {generated_.threads}, parameters.data(), cuda::Blocks::independent,
                generated_.shared_bytes, {with_matmul_ ? cuda::Start::in_order : cuda::Start::among_early});
  }

 private:
  cuda::FusedSource generated_;
  std::optional<Fusion> with_matmul_;
  mutable cuda::Kernel kernel_;
  mutable std::shared_future<cuda::Cubin> cubin_;
  mutable std::shared_ptr<Compilers> compilers_;
};

}  // namespace

FusedKernels build_fused(CudaStream& stream, std::span<const Bundle* const> bundles) {
  const auto compilers = std::make_shared<Compilers>();
  FusedKernels kernels;
  for (const Bundle* bundle : bundles)
    kernels.push_back(std::make_unique<const CudaKernel>(stream, *bundle, compilers));
  compilers->start();
  return kernels;
}

int64_t best_chunks(CudaStream& stream, const Fusion& fusion) {
  return cuda::Tiling(fusion, stream.gpu().description(), cuda::Bundling::alone).best_chunks;
}

}  // namespace ferry::kernels
