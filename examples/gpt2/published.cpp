#include "examples/gpt2/published.h"

#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <stdexcept>

namespace example {
namespace {

using namespace ferry;
using Json = nlohmann::json;

constexpr std::pair<const char*, std::int64_t GptOptions::*> kSizes[] = {{"vocab_size", &GptOptions::vocabulary},
                                                                         {"n_positions", &GptOptions::context},
                                                                         {"n_embd", &GptOptions::width},
                                                                         {"n_head", &GptOptions::heads},
                                                                         {"n_layer", &GptOptions::layers}};

/// What config.json can vary and Gpt cannot.
Json fixed_settings() {
  return {{"model_type", "gpt2"},        {"activation_function", "gelu_new"},
          {"layer_norm_epsilon", 1e-5},  {"scale_attn_weights", true},
          {"tie_word_embeddings", true}, {"scale_attn_by_inverse_layer_idx", false}};
}

GptOptions read_config(const std::string& path) try {
  std::ifstream file(path);
  if (!file) throw std::runtime_error("cannot open " + path + "; name a folder that holds a GPT-2 model");
  const Json config = Json::parse(file), fixed = fixed_settings();
  for (const auto& setting : fixed.items()) {
    if (config.value(setting.key(), setting.value()) == setting.value()) continue;
    throw std::runtime_error(path + ": this example needs " + setting.key() + " to be " + setting.value().dump());
  }
  GptOptions options;
  for (const auto& [key, size] : kSizes) options.*size = config.at(key);
  return options;
} catch (const Json::exception& error) {
  throw std::runtime_error(path + " does not describe a GPT-2 model: " + error.what());
}

/// The published linear layers hold their weights as [in, out], and ours as [out, in].
StateDict with_linear_weights_transposed(StateDict state) {
  for (auto& [name, tensor] : state) {
    if (name.starts_with("h.") && tensor.dim() == 2) tensor = transpose(tensor, 0, 1);
  }
  return state;
}

}  // namespace

LanguageModel load_published(const std::string& folder) {
  const GptOptions options = read_config(folder + "/config.json");
  Tokenizer tokenizer = options.vocabulary == Tokenizer().size() ? Tokenizer() : Tokenizer(folder);
  if (tokenizer.size() != options.vocabulary) throw std::runtime_error(folder + "/vocab.json is another model's");

  constexpr std::string_view kPrefix = "transformer.";  // in files that were saved with the head
  StateDict state;
  for (const auto& [name, tensor] : load_safetensors(folder + "/model.safetensors")) {
    // The causal masks are not weights, and the head is the token table.
    if (name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") || name == "lm_head.weight") continue;
    state[name.substr(name.starts_with(kPrefix) ? kPrefix.size() : 0)] = tensor;
  }
  LanguageModel model{Gpt(options), std::move(tokenizer)};
  model.gpt.load_state_dict(with_linear_weights_transposed(state));
  return model;
}

void save_published(const std::string& folder, const Gpt& gpt, const std::string& origin) {
  namespace fs = std::filesystem;
  fs::create_directories(folder);
  save_safetensors(folder + "/model.safetensors", with_linear_weights_transposed(gpt.state_dict()), {{"format", "pt"}});

  Json config = fixed_settings();
  for (const auto& [key, size] : kSizes) config[key] = gpt.options.*size;
  if (!(std::ofstream(folder + "/config.json") << config.dump(2) << '\n' << std::flush)) {
    throw std::runtime_error("cannot write " + folder + "/config.json");
  }
  if (gpt.options.vocabulary == Tokenizer().size() || fs::equivalent(origin, folder)) return;
  for (const char* name : {"/vocab.json", "/merges.txt"}) {
    fs::copy_file(origin + name, folder + name, fs::copy_options::overwrite_existing);
  }
}

}  // namespace example
