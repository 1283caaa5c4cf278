#include "kernels/runtime/gpu_description.h"

#include <algorithm>
#include <string>

#include "kernels/runtime/buffer.h"
#include "kernels/support/fail.h"

namespace ferry::kernels {

std::int64_t GpuDescription::resident_blocks(const BlockResources& block) const {
  constexpr std::int64_t kWarp = 32, kRegisterUnit = 8;  // what the hardware rounds threads and registers up to
  const std::int64_t threads = ceil_div(block.threads, kWarp) * kWarp;
  const std::int64_t registers = threads * ceil_div(block.registers_per_thread, kRegisterUnit) * kRegisterUnit;
  const std::int64_t shared = block.shared_bytes + shared_bytes_per_sm - shared_bytes_per_block;  // with the driver's
  const auto fitting = [](std::int64_t room, std::int64_t each) { return room / std::max<std::int64_t>(each, 1); };
  return std::min({std::int64_t{blocks_per_sm}, fitting(threads_per_sm, threads), fitting(registers_per_sm, registers),
                   fitting(shared_bytes_per_sm, shared)});
}

void GpuDescription::check_launch(const BlockResources& block, std::int64_t together) const {
  const std::int64_t most = sms * resident_blocks(block);
  if (together <= most) return;
  fail("launch", "the ", model, " holds ", most, " blocks of ", block.threads, " threads with ",
       block.registers_per_thread, " registers each and ", block.shared_bytes,
       " bytes of shared memory, and this kernel needs ", together,
       " at once; unset FERRY_GPU_MODEL to use all of the GPU");
}

GpuDescription GpuDescription::limited_to(const GpuDescription& other) const {
  GpuDescription both = *this;
  both.model = other.model;
  const auto limit = [&](auto... field) { ((both.*field = std::min(this->*field, other.*field)), ...); };
  using G = GpuDescription;
  limit(&G::has_mma, &G::has_wgmma, &G::has_fp8, &G::sms, &G::threads_per_sm, &G::blocks_per_sm, &G::registers_per_sm,
        &G::shared_bytes_per_block, &G::shared_bytes_per_sm, &G::l2_bytes, &G::memory_bytes_per_us, &G::cycles_per_us,
        &G::tensor_core_fmas);
  return both;
}

const GpuDescription& gpu_model(std::string_view name) {
  std::string names;
  for (const GpuDescription& gpu : kGpuModels) {
    if (gpu.model == name) return gpu;
    names += concat(gpu.model, ", ");
  }
  fail("FERRY_GPU_MODEL", "the value is \"", name, "\"; set it to one of ", names, "or unset it");
}

}  // namespace ferry::kernels
