// Chooses among the GPU's implementations of attention: the first one that takes a problem runs it.
#include "kernels/ops/attention.h"

#include "kernels/cuda/cudnn/calls.h"
#include "kernels/cuda/ops/attention_kernels.h"
#include "kernels/support/fail.h"

namespace ferry::kernels {
namespace {

/// Decoding may have a new length each time, and building a plan would cost far more than it saves.
bool is_worth_a_plan(const Attention& problem) {
  return itemsize(problem.dtype) == 2 && problem.operands[Attention::q].shape[2] > 1 &&
         problem.operands[Attention::k].shape[2] > 1;
}

std::string cudnn_attention_refusal(CudaStream& stream, const Attention& problem) {
  if (!is_worth_a_plan(problem)) return "it needs bf16 or f16, two queries and two keys";
  return cudnn::accepts(stream, problem) ? "" : cudnn::activity().last_refusal;
}

/// cuDNN's kernels are a tenth quicker in the middle of a long row. Ours are at its ends, on the diagonal, and by
/// having no sums across blocks to clear and convert.
std::string quicker_cudnn_refusal(CudaStream& stream, const Attention& problem) {
  const int64_t keys = problem.operands[Attention::k].shape[2];
  const bool own_is_quicker =
      (problem.causal && keys <= 4096) || (problem.has(Attention::d_out) && (keys <= 1024 || problem.deterministic));
  if (own_is_quicker && cuda::kWgmmaAttention.refusal(stream, problem).empty()) return "ferry's kernel is as quick";
  return cudnn_attention_refusal(stream, problem);
}

constexpr cuda::AttentionKernel kQuickerCudnnAttention{"cuDNN", quicker_cudnn_refusal, cudnn::attend};

constexpr std::array kAttentionKernels{&kQuickerCudnnAttention, &cuda::kWgmmaAttention};

/// Null if there is none. `refusals` then has each one's reason.
const cuda::AttentionKernel* attention_kernel_for(CudaStream& stream, const Attention& problem, std::string& refusals) {
  for (const cuda::AttentionKernel* kernel : kAttentionKernels) {
    const std::string refusal = kernel->refusal(stream, problem);
    if (refusal.empty()) return kernel;
    refusals += concat(refusals.empty() ? "" : "; ", kernel->name, ": ", refusal);
  }
  return nullptr;
}

}  // namespace

std::string flash_attention_refusal(CudaStream& stream, const Attention& problem) {
  std::string refusals;
  if (attention_kernel_for(stream, problem, refusals) != nullptr) return "";
  if (is_worth_a_plan(problem)) {
    cudnn::warn_of_fallback("attention runs without a flash kernel, which takes more time and memory");
  }
  return refusals;
}

void flash_attention(CudaStream& stream, const Attention& problem, const Attention::Addresses& addresses) {
  std::string refusals;
  const cuda::AttentionKernel* kernel = attention_kernel_for(stream, problem, refusals);
  if (kernel == nullptr) fail("scaled_dot_product_attention", "no kernel takes a rank's share (", refusals, ')');
  kernel->run(stream, problem, addresses);
}

}  // namespace ferry::kernels
