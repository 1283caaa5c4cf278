// Chooses among the GPU's implementations of attention: the first one that takes a problem runs it.
#include "kernels/ops/attention.h"

#include <algorithm>

#include "kernels/cuda/cudnn/calls.h"
#include "kernels/cuda/ops/attention_kernels.h"
#include "kernels/cuda/runtime/gpu.h"
#include "kernels/support/fail.h"

namespace ferry::kernels {
namespace {

/// Whether cuDNN's kernels are at least a tenth quicker, and so worth the plan that each new length needs. The limits
/// for Hopper were timed on an H100. Its backward sums with atomics, or else is slower.
bool is_cudnn_quicker(CudaStream& stream, const Attention& problem) {
  const auto& [batch, heads, queries, width] = problem.operands[Attention::q].shape;
  const int64_t keys = problem.operands[Attention::k].shape[2];
  const bool is_backward = problem.has(Attention::d_out);
  if (itemsize(problem.dtype) != 2 || std::min(queries, keys) < 512 || (is_backward && problem.deterministic))
    return false;
  if (!stream.gpu().description().has_wgmma) return true;
  if (width > 128) return true;
  return width > 64 && is_backward && !problem.causal && keys > 1024;
}

/// It takes nothing that ferry's own kernels do not, so any rank's share of a problem finds a kernel.
std::string cudnn_attention_refusal(CudaStream& stream, const Attention& problem) {
  if (const char* feature = problem.feature_beyond({Attention::Feature::grouped_heads}))
    return concat("it lacks ", feature);
  if (!is_cudnn_quicker(stream, problem) || !cuda::kMmaAttention.refusal(stream, problem).empty())
    return "it is not asked";
  return cudnn::accepts(stream, problem) ? "" : cudnn::activity().last_refusal;
}

constexpr cuda::AttentionKernel kCudnnAttention{"cuDNN", cudnn_attention_refusal, cudnn::attend};

/// The last one is the most general.
constexpr std::array kAttentionKernels{&cuda::kFewQueriesAttention, &kCudnnAttention, &cuda::kWgmmaAttention,
                                       &cuda::kMmaAttention};

/// Null if there is none. `refusal` is then the last one's reason.
const cuda::AttentionKernel* attention_kernel_for(CudaStream& stream, const Attention& problem, std::string& refusal) {
  for (const cuda::AttentionKernel* kernel : kAttentionKernels) {
    refusal = kernel->refusal(stream, problem);
    if (refusal.empty()) return kernel;
  }
  return nullptr;
}

}  // namespace

std::string flash_attention_refusal(CudaStream& stream, const Attention& problem) {
  std::string refusal = kAttentionKernels.back()->refusal(stream, problem);
  if (refusal.empty() || attention_kernel_for(stream, problem, refusal) != nullptr) return "";
  cudnn::activity().refuse(refusal);  // which holds for cuDNN too
  if (itemsize(problem.dtype) == 2 && problem.operands[Attention::q].shape[2] > 1) {
    cudnn::warn_of_fallback("attention runs without a flash kernel, which takes more time and memory");
  }
  return refusal;
}

void flash_attention(CudaStream& stream, const Attention& problem, const Attention::Addresses& addresses) {
  std::string refusal;
  const cuda::AttentionKernel* kernel = attention_kernel_for(stream, problem, refusal);
  if (kernel == nullptr) fail("scaled_dot_product_attention", "no kernel takes a rank's share: ", refusal);
  kernel->run(stream, problem, addresses);
}

}  // namespace ferry::kernels
