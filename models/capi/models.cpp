// The functions of <ferry/models/c.h>.
#include <ferry/c_handles.h>
#include <ferry/create.h>
#include <ferry/models/bert.h>
#include <ferry/models/c.h>
#include <ferry/models/generate.h>
#include <ferry/models/resnet.h>
#include <ferry/models/tokenizer.h>
#include <ferry/models/vit.h>

#include <filesystem>

#include "models/support/fail.h"

struct ferry_model {
  std::unique_ptr<ferry::models::Pretrained> value;
};

struct ferry_tokenizer {
  ferry::models::Tokenizer value;
};

namespace ferry::models {
namespace {

using ferry::detail::CHandles;

/// Checks the arguments of one function.
struct Need {
  template <class T>
  T& operator()(T* pointer, const char* name) const {
    if (pointer == nullptr) {
      fail(call, '`', name, "` is null; pass a valid pointer, and check the status of the call that was to give it");
    }
    return *pointer;
  }

  std::vector<std::int64_t> ids(const ferry_tensor* handle, const char* name) const {
    const Tensor& given = CHandles::tensor((*this)(handle, name));
    if (given.dim() != 1 || is_floating(given.dtype())) {
      fail(call, '`', name, "` is ", given.dtype(), given.shape(), "; pass a 1-d tensor of integers");
    }
    return given.to_vector<std::int64_t>();
  }

  const char* call;
};

template <class Body>
ferry_status guarded(const char* call, const Body& body) noexcept {
  try {
    body(Need{call});
    return FERRY_OK;
  } catch (...) {
    return CHandles::report_exception();
  }
}

ferry_tensor* handle_of(const std::vector<std::int64_t>& ids) { return CHandles::make(tensor(ids, {std::ssize(ids)})); }

std::unique_ptr<Pretrained> load_by_type(const std::string& name, const ModelOptions& options) {
  const std::string config = fetch(name, {.weights = false}) + "/config.json";  // an adapter's folder has none
  const std::string type = std::filesystem::exists(config) ? Config::load(config).text("model_type") : "";
  if (type == "bert") return std::make_unique<Bert>(from_pretrained<Bert>(name, options));
  if (type == "resnet") return std::make_unique<ResNet>(from_pretrained<ResNet>(name, options));
  if (type == "vit") return std::make_unique<Vit>(from_pretrained<Vit>(name, options));
  return load_causal_lm(name, options);
}

Tensor logits_of(const char* call, const Pretrained& model, const Tensor& input, const Tensor& attention_mask) {
  if (const auto* bert = dynamic_cast<const Bert*>(&model)) return bert->forward(input, {attention_mask});
  if (attention_mask.defined()) fail(call, "only BERT takes an attention mask; pass null");
  if (const auto* resnet = dynamic_cast<const ResNet*>(&model)) return resnet->forward(input);
  if (const auto* vit = dynamic_cast<const Vit*>(&model)) return vit->forward(input);
  return dynamic_cast<const CausalLM&>(model).forward(input);
}

GenerateOptions generate_options(const ferry_generate_options& given) {
  GenerateOptions options;
  if (given.max_new_tokens != 0) options.max_new_tokens = given.max_new_tokens;
  if (given.temperature != 0) options.temperature = given.temperature;
  if (given.top_k != 0) options.top_k = given.top_k;
  if (given.top_p != 0) options.top_p = given.top_p;
  if (given.repetition_penalty != 0) options.repetition_penalty = given.repetition_penalty;
  if (given.on_token != nullptr) {
    options.on_token = [given](std::size_t /*prompt*/, std::int64_t token) { given.on_token(given.context, token); };
  }
  return options;
}

}  // namespace
}  // namespace ferry::models

using namespace ferry;
using namespace ferry::models;

ferry_status ferry_model_load(const char* name, const char* device, ferry_dtype dtype, ferry_model** model) {
  return guarded(__func__, [&](Need need) {
    ferry_model*& result = need(model, "model");
    const ModelOptions options{.device = Device(&need(device, "device")), .dtype = CHandles::dtype(need.call, dtype)};
    result = new ferry_model{load_by_type(&need(name, "name"), options)};
  });
}

ferry_status ferry_model_forward(const ferry_model* model, const ferry_tensor* input,
                                 const ferry_tensor* attention_mask, ferry_tensor** logits) {
  return guarded(__func__, [&](Need need) {
    ferry_tensor*& result = need(logits, "logits");
    const Tensor& given = CHandles::tensor(need(input, "input"));
    const Tensor mask = attention_mask != nullptr ? CHandles::tensor(*attention_mask) : Tensor();
    result = CHandles::make(logits_of(need.call, *need(model, "model").value, given, mask));
  });
}

ferry_status ferry_model_parameters(const ferry_model* model, ferry_list** parameters) {
  return guarded(__func__, [&](Need need) {
    ferry_list*& result = need(parameters, "parameters");
    result = CHandles::make(need(model, "model").value->named_parameters());
  });
}

ferry_status ferry_model_train(ferry_model* model, bool training) {
  return guarded(__func__, [&](Need need) { need(model, "model").value->train(training); });
}

ferry_status ferry_model_save(const ferry_model* model, const char* folder) {
  return guarded(__func__, [&](Need need) { need(model, "model").value->save_pretrained(&need(folder, "folder")); });
}

void ferry_model_free(ferry_model* model) { delete model; }

ferry_status ferry_model_generate(ferry_model* model, const ferry_tensor* prompt, const ferry_generate_options* options,
                                  ferry_tensor** tokens) {
  return guarded(__func__, [&](Need need) {
    ferry_tensor*& result = need(tokens, "tokens");
    auto* decoder = dynamic_cast<CausalLM*>(need(model, "model").value.get());
    if (decoder == nullptr) fail(need.call, "the model is not a decoder; use ferry_model_forward");
    const GenerateOptions chosen = options != nullptr ? generate_options(*options) : GenerateOptions();
    result = handle_of(generate(*decoder, {need.ids(prompt, "prompt")}, chosen).front());
  });
}

ferry_status ferry_tokenizer_load(const char* name, ferry_tokenizer** tokenizer) {
  return guarded(__func__, [&](Need need) {
    ferry_tokenizer*& result = need(tokenizer, "tokenizer");
    const std::string given = &need(name, "name");
    const bool is_file = std::filesystem::is_regular_file(given);
    result = new ferry_tokenizer{Tokenizer::load(is_file ? given : fetch(given, {.weights = false}))};
  });
}

ferry_status ferry_tokenizer_encode(const ferry_tokenizer* tokenizer, const char* text, bool add_special_tokens,
                                    ferry_tensor** ids) {
  return guarded(__func__, [&](Need need) {
    ferry_tensor*& result = need(ids, "ids");
    result = handle_of(need(tokenizer, "tokenizer").value.encode(&need(text, "text"), {add_special_tokens}));
  });
}

ferry_status ferry_tokenizer_decode(const ferry_tokenizer* tokenizer, const ferry_tensor* ids, char* text,
                                    size_t capacity, size_t* length) {
  return guarded(__func__, [&](Need need) {
    size_t& size = need(length, "length");
    const std::string whole = need(tokenizer, "tokenizer").value.decode(need.ids(ids, "ids"));
    if (capacity > 0) text[whole.copy(&need(text, "text"), capacity - 1)] = '\0';
    size = whole.size();
  });
}

void ferry_tokenizer_free(ferry_tokenizer* tokenizer) { delete tokenizer; }
