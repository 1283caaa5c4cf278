// The large language models, which are ferry::models' Llama with random weights. They too run only when they are named.
#pragma once

#include "bench/steps/on_request.h"

namespace bench {

/// A Llama of 0.94B weights, with 16 heads of 128 over 4 key heads and a tied head, on 4 x 2048 tokens. It trains under
/// bf16 autocast, with or without FP8, and with clipped gradients.
Workload llm(const ferry::Device& device, Size size, bool fp8);

}  // namespace bench
