// The large language models, which are ferry::models' Llama with random weights. They too run only when they are named.
#pragma once

#include "bench/steps/on_request.h"

namespace bench {

/// A Llama of 0.94B weights, with 16 heads of 128 over 4 key heads and a tied head, on 4 x 2048 tokens. It trains under
/// bf16 autocast, with or without FP8, and with clipped gradients.
Workload llm(const ferry::Device& device, Size size, bool fp8);

/// Qwen2.5 with bf16 weights and moments. `forward` takes one micro-batch, of rows of 1024 tokens.
struct QwenRecipe {
  std::string name;
  const char* config;
  std::int64_t rows;
  int micro_batches;  // in a step, which has 524,288 tokens

  Workload make(const ferry::Device& device, Size size, bool fp8) const;
};

const std::vector<QwenRecipe>& qwen_recipes();

}  // namespace bench
