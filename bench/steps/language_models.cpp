#include "bench/steps/language_models.h"

#include <ferry/models/causal_lm.h>

namespace bench {
namespace {

using namespace ferry;

constexpr const char* kLlm = R"({"model_type": "llama", "vocab_size": 128256, "hidden_size": 2048,
  "intermediate_size": 5632, "num_hidden_layers": 15, "num_attention_heads": 16, "num_key_value_heads": 4})";

constexpr const char* kTinyLlm = R"({"model_type": "llama", "vocab_size": 100, "hidden_size": 32,
  "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2})";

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
Workload next_token_training(const char* json, const Shape& batch, const Device& device) {
  const models::Config config = models::Config::parse(json).with("tie_word_embeddings", "true");
  const std::shared_ptr<models::CausalLM> model = drawn_on(device, config);
  const auto tokens = [&] { return randint(0, config.size("vocab_size"), batch, {.device = device}); };
  const Tensor x = tokens(), y = tokens();
  return {.model = model,
          .optimizer = std::make_shared<optim::AdamW>(model->parameters(), optim::AdamWOptions{.lr = 1e-4}),
          .data = {{"x", x}, {"y", y}},
          .forward = [=] { return cross_entropy(flatten(model->forward(x), 0, 1), flatten(y)); },
          .autocast = bf16,
          .max_norm = 1};
}

}  // namespace

Workload llm(const Device& device, Size size) {
  return size == Size::full ? next_token_training(kLlm, {4, 2048}, device)
                            : next_token_training(kTinyLlm, {4, 16}, device);
}

}  // namespace bench
