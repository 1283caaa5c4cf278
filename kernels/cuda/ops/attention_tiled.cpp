// Launches the kernels of device/ops/attention.cuh.
#include <algorithm>
#include <cmath>

#include "kernels/cuda/device/params/attention.cuh"
#include "kernels/cuda/ops/attention_kernels.h"
#include "kernels/cuda/runtime/gpu.h"
#include "kernels/cuda/runtime/launch.h"
#include "kernels/cuda/runtime/tensor_map.h"

namespace ferry::kernels {
namespace {

using device::kTileSide;

struct AttentionPass {
  const char* name;
  device::AttentionBlock block;
  int device::AttentionParams::*rows;  // that its warpgroups own
};

constexpr AttentionPass kAttend{"Attend", device::kAttendBlock, &device::AttentionParams::queries};
constexpr AttentionPass kQueryGradient{"QueryGradient", device::kQueryGradientBlock, &device::AttentionParams::queries};
constexpr AttentionPass kKeyGradient{"KeyGradient", device::kKeyGradientBlock, &device::AttentionParams::keys};

bool has_own_kernel(const CudaStream& stream, const Attention& problem) {
  using enum Attention::Slot;
  const auto& [batch, heads, queries, features] = problem.operands[q].shape;
  const int64_t keys = problem.operands[k].shape[2];
  const std::array<int64_t, 4> of_keys{batch, heads, keys, kTileSide}, dense{heads * queries, queries, 1, 1};
  return stream.gpu().description().has_wgmma && itemsize(problem.dtype) == 2 && queries > 1 && features == kTileSide &&
         problem.feature_beyond({}) == nullptr && std::isnormal(static_cast<float>(problem.scale)) &&
         problem.scale > 0 && problem.operands[k].shape == of_keys && problem.operands[v].shape == of_keys &&
         problem.operands[log_sum].strides == dense && batch * heads * std::max(queries, keys) < int64_t{1} << 30;
}

device::AttentionParams job_of(CudaStream& stream, const Attention& problem, const Attention::Addresses& addresses) {
  using enum Attention::Slot;
  const auto map = [&](Attention::Slot slot) {
    const auto& [shape, strides] = problem.operands[slot];
    return problem.has(slot) ? cuda::tensor_map(stream.gpu(), stream.checked(addresses[slot]), shape, strides)
                             : device::TensorMap{};
  };
  const auto& [batch, heads, queries, features] = problem.operands[q].shape;
  const int64_t keys = problem.operands[k].shape[2], head_bytes = 2 * std::max(queries, keys) * features * 2;
  const int64_t cache = stream.gpu().description().l2_bytes / 4;  // its halves hold copies
  return {.q = map(q),
          .k = map(k),
          .v = map(v),
          .out = map(out),
          .d_out = map(d_out),
          .dq = map(dq),
          .dk = map(dk),
          .dv = map(dv),
          .log_sum = cuda::checked(stream, static_cast<float*>(addresses[log_sum])),
          .queries = static_cast<int>(queries),
          .keys = static_cast<int>(keys),
          .heads = static_cast<int>(heads),
          .all_heads = static_cast<int>(batch * heads),
          .cached_heads = static_cast<int>(std::clamp<int64_t>(cache / head_bytes, 1, batch * heads)),
          .scale = static_cast<float>(problem.scale),
          .causal = problem.causal};
}

void run_pass(CudaStream& stream, const AttentionPass& pass, DType dtype, const device::AttentionParams& job) {
  const int64_t per_head = ceil_div(job.*pass.rows, pass.block.groups * kTileSide);
  cuda::launch(stream, "ops/attention.cuh", cuda::instance("attention", cuda::instance(pass.name, dtype)),
               {.grid = {job.all_heads * per_head},
                .block = {pass.block.groups * device::kWarpgroupThreads},
                .shared_bytes = static_cast<std::size_t>(pass.block.shared_bytes)},
               job);
}

std::string wgmma_refusal(CudaStream& stream, const Attention& problem) {
  return has_own_kernel(stream, problem) ? "" : "it takes plain or causal heads of 64 halves, on Hopper";
}

void run_with_wgmma(CudaStream& stream, const Attention& problem, const Attention::Addresses& addresses) {
  device::AttentionParams job = job_of(stream, problem, addresses);
  if (!problem.has(Attention::d_out)) return run_pass(stream, kAttend, problem.dtype, job);
  const Scratch stats(stream, job.all_heads * ceil_div(job.queries, kTileSide) * sizeof(device::QueryStats));
  job.stats = cuda::checked(stream, stats.data<device::QueryStats>());
  run_pass(stream, kQueryGradient, problem.dtype, job);
  run_pass(stream, kKeyGradient, problem.dtype, job);
}

}  // namespace

const cuda::AttentionKernel cuda::kWgmmaAttention{"wgmma", wgmma_refusal, run_with_wgmma};

}  // namespace ferry::kernels
