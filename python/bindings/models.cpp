// ferry::models: published models, generation, adapters, tokenizers and chat formats.
#include <ferry/models/bert.h>
#include <ferry/models/chat.h>
#include <ferry/models/generate.h>
#include <ferry/models/lora.h>
#include <ferry/models/resnet.h>
#include <ferry/models/vit.h>

#include "python/bindings/bindings.h"

namespace ferry::python {
namespace {

using namespace models;
using Ids = std::vector<int64_t>;
using MaybeTensor = std::optional<Tensor>;

/// Raises what a signal's handler does, such as KeyboardInterrupt. It is for long calls that can stop where it is used.
void run_signal_handlers() {
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

std::string fetch_model(const std::string& model, const std::string& revision, bool weights) {
  return fetch(model, {revision, weights, [](const FetchProgress& progress) {
                         print_fetch_progress(progress);
                         run_signal_handlers();
                       }});
}

template <class Model>
nb::class_<Model, Pretrained> encoder_class(nb::module_& module, const char* name) {
  return nb::class_<Model, Pretrained>(module, name)
      .def_static("load", from_pretrained<Model>, kNoGil)
      .def_static(
          "make", [](std::string_view config) { return Model(Config::parse(config)); }, kNoGil);
}

void bind_encoders(nb::module_& module) {
  const auto of_bert = [](Tensor (Bert::*method)(const Tensor&, const BertInputs&) const) {
    return [method](const Bert& self, const Tensor& ids, const MaybeTensor& mask, const MaybeTensor& types) {
      return (self.*method)(ids, {mask.value_or(Tensor()), types.value_or(Tensor())});
    };
  };
  encoder_class<Bert>(module, "Bert")
      .def("forward", of_bert(&Bert::forward), "ids"_a, "mask"_a.none(), "types"_a.none(), kNoGil)
      .def("hidden_states", of_bert(&Bert::hidden_states), "ids"_a, "mask"_a.none(), "types"_a.none(), kNoGil);
  encoder_class<ResNet>(module, "ResNet")
      .def("forward", &ResNet::forward, kNoGil)
      .def("hidden_states", &ResNet::hidden_states, kNoGil);
  encoder_class<Vit>(module, "Vit")
      .def("forward", &Vit::forward, kNoGil)
      .def("hidden_states", &Vit::hidden_states, kNoGil);
}

std::vector<Ids> generate_tokens(CausalLM& model, const std::vector<Ids>& prompts, int64_t max_new_tokens,
                                 std::optional<double> temperature, std::optional<int64_t> top_k,
                                 std::optional<double> top_p, std::optional<double> repetition_penalty,
                                 const std::optional<Ids>& eos_token_ids,
                                 const std::optional<decltype(GenerateOptions::on_token)>& on_token) {
  const auto after_token = [&](std::size_t prompt, int64_t token) {
    if (on_token) (*on_token)(prompt, token);
    run_signal_handlers();
  };
  return generate(model, prompts,
                  {max_new_tokens, temperature, top_k, top_p, repetition_penalty, eos_token_ids, after_token});
}

void bind_decoder(nb::module_& module) {
  nb::class_<CausalLM, Pretrained>(module, "CausalLM")
      .def_static("load", load_causal_lm, kNoGil)
      .def_static(
          "make", [](std::string_view config) { return make_causal_lm(Config::parse(config)); }, kNoGil)
      .def(
          "hidden_states",
          [](const CausalLM& self, const Tensor& ids, const MaybeTensor& document_offsets) {
            return self.hidden_states(ids, {document_offsets.value_or(Tensor())});
          },
          "ids"_a, "document_offsets"_a.none(), kNoGil)
      .def("head", &CausalLM::head, kNoGil)
      .def("generate", generate_tokens, "prompts"_a, "max_new_tokens"_a, "temperature"_a.none(), "top_k"_a.none(),
           "top_p"_a.none(), "repetition_penalty"_a.none(), "eos_token_ids"_a.none(), "on_token"_a.none(), kNoGil)
      .def(
          "add_lora",
          [](CausalLM& self, int64_t r, double alpha, double dropout, const std::vector<std::string>& targets) {
            add_lora(self, {r, alpha, dropout, targets});
          },
          kNoGil)
      .def("merge_lora", merge_lora, kNoGil)
      .def("load_adapter", load_adapter, kNoGil)
      .def(
          "save_adapter",
          [](const CausalLM& self, const std::string& folder, bool overwrite) {
            save_adapter(self, folder, {overwrite});
          },
          kNoGil);
}

void bind_text(nb::module_& module) {
  nb::class_<Tokenizer>(module, "Tokenizer")
      .def_static("load", Tokenizer::load, kNoGil)
      .def(
          "encode",
          [](const Tokenizer& self, std::string_view text, bool add_special_tokens, bool split_special_tokens) {
            return self.encode(text, {add_special_tokens, split_special_tokens});
          },
          kNoGil)
      .def(
          "decode",
          [](const Tokenizer& self, const Ids& ids, bool skip_special) { return self.decode(ids, {skip_special}); },
          kNoGil)
      .def("vocab_size", &Tokenizer::vocab_size)
      .def("token_to_id", &Tokenizer::token_to_id)
      .def("id_to_token", &Tokenizer::id_to_token)
      .def("bos_token_id", &Tokenizer::bos_token_id)
      .def("eos_token_id", &Tokenizer::eos_token_id)
      .def("pad_token_id", &Tokenizer::pad_token_id);

  nb::class_<ChatFormat>(module, "ChatFormat")
      .def_static("load", ChatFormat::load, kNoGil)
      .def(
          "render",
          [](const ChatFormat& self, const std::vector<std::pair<std::string, std::string>>& turns,
             bool add_generation_prompt, std::optional<bool> enable_thinking) {
            std::vector<Message> messages;
            for (const auto& [role, content] : turns) messages.push_back({role, content});
            return self.render(messages, {add_generation_prompt, enable_thinking}).text;
          },
          "turns"_a, "add_generation_prompt"_a, "enable_thinking"_a.none(), kNoGil);
}

}  // namespace

void bind_models(nb::module_& module) {
  module.def("fetch", fetch_model, kNoGil);
  nb::class_<ModelOptions>(module, "ModelOptions")
      .def(nb::init<std::optional<Device>, DType, std::optional<comm::Group>, std::optional<comm::Group>>(),
           "device"_a.none(), "dtype"_a, "tensor_parallel"_a.none(), "fully_sharded"_a.none());
  nb::class_<Pretrained, nn::Module>(module, "Pretrained")
      .def("config", [](const Pretrained& self) { return self.config.to_json(); })
      .def(
          "save",
          [](const Pretrained& self, const std::string& folder, bool overwrite) {
            self.save_pretrained(folder, {overwrite});
          },
          kNoGil);
  bind_encoders(module);
  bind_decoder(module);
  bind_text(module);
}

}  // namespace ferry::python
