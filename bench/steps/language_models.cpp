#include "bench/steps/language_models.h"

#include <ferry/models/causal_lm.h>

namespace bench {
namespace {

using namespace ferry;

constexpr const char* kLlm = R"({"model_type": "llama", "vocab_size": 128256, "hidden_size": 2048,
  "intermediate_size": 5632, "num_hidden_layers": 15, "num_attention_heads": 16, "num_key_value_heads": 4})";

constexpr const char* kSmallQwen = R"({"model_type": "qwen2", "vocab_size": 151936, "hidden_size": 896,
  "intermediate_size": 4864, "num_hidden_layers": 24, "num_attention_heads": 14, "num_key_value_heads": 2})";

constexpr const char* kLargeQwen = R"({"model_type": "qwen2", "vocab_size": 151936, "hidden_size": 1536,
  "intermediate_size": 8960, "num_hidden_layers": 28, "num_attention_heads": 12, "num_key_value_heads": 2})";

constexpr const char* kTinyLlm = R"({"model_type": "llama", "vocab_size": 100, "hidden_size": 32,
  "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2})";

struct Training {
  const char* config;
  Shape batch;
  DType state;  // of the weights and the moments
  bool fp8;
};

/// A model draws its weights on the CPU, which takes long for a billion. Deferred, only the later draws here are made.
std::shared_ptr<models::CausalLM> drawn_on(const Device& device, const models::Config& config) {
  std::shared_ptr<models::CausalLM> model = nn::deferred([&] {
    auto made = models::make_causal_lm(config);
    for (const Tensor& parameter : made->to(device).parameters()) {
      if (parameter.dim() > 1) nn::init::normal_(parameter, 0, 0.02);
    }
    return made;
  });
  model->to(device);
  return model;
}

/// On random tokens.
Workload next_token_training(Training training, const Device& device, Size size) {
  if (size == Size::tiny) training.config = kTinyLlm, training.batch = {4, 16};
  const models::Config config = models::Config::parse(training.config).with("tie_word_embeddings", "true");
  const std::shared_ptr<models::CausalLM> model = drawn_on(device, config);
  model->to(training.state);
  const auto tokens = [&] { return randint(0, config.size("vocab_size"), training.batch, {.device = device}); };
  const Tensor x = tokens(), y = tokens();
  const optim::AdamWOptions adamw{.lr = 1e-4, .bf16_state = training.state == bf16};
  return {.model = model,
          .optimizer = std::make_shared<optim::AdamW>(model->parameters(), adamw),
          .data = {{"x", x}, {"y", y}},
          .forward = [=] { return cross_entropy(flatten(model->forward(x), 0, 1), flatten(y)); },
          .autocast = bf16,
          .max_norm = 1,
          .fp8 = training.fp8};
}

}  // namespace

Workload llm(const Device& device, Size size, bool fp8) {
  return next_token_training({kLlm, {4, 2048}, f32, fp8}, device, size);
}

Workload QwenRecipe::make(const Device& device, Size size, bool fp8) const {
  return next_token_training({config, {rows, 1024}, bf16, fp8}, device, size);
}

const std::vector<QwenRecipe>& qwen_recipes() {
  static const std::vector<QwenRecipe> all{{"qwen-0.5b", kSmallQwen, 32, 16}, {"qwen-1.5b", kLargeQwen, 16, 32}};
  return all;
}

}  // namespace bench
