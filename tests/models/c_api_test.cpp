// <ferry/models/c.h>, held against the C++ calls.
#include <ferry/models/bert.h>
#include <ferry/models/c.h>
#include <ferry/models/generate.h>

#include "capi/boundary.h"
#include "tests/models/tiny_models.h"

namespace ferry::testing {
namespace {

Verdict c_refuses(ferry_status status, const std::vector<std::string>& words) {
  if (status != FERRY_ERROR) return {concat("the status is ", status)};
  return refuses([] { throw Error(ferry_last_error()); }, words);
}

Tensor taken_from_c(ferry_tensor* handle) { return std::unique_ptr<ferry_tensor>(handle)->value; }

}  // namespace

TEST_CASE("C loads a decoder and its tokenizer, and generates what C++ does", "[capi][models]") {
  const TemporaryFolder folder, copy;
  const auto wanted = tiny_decoder();
  wanted->save_pretrained(folder.path);
  put_ascii_tokenizer(folder.path);
  ferry_model* model = nullptr;
  ferry_tokenizer* tokenizer = nullptr;
  CHECK(c_refuses(ferry_model_load(folder.path.c_str(), nullptr, FERRY_F32, &model), {"`device` is null"}));
  REQUIRE(ferry_model_load(folder.path.c_str(), "cpu", FERRY_F32, &model) == FERRY_OK);
  REQUIRE(ferry_tokenizer_load(folder.path.c_str(), &tokenizer) == FERRY_OK);

  ferry_tensor* result = nullptr;
  REQUIRE(ferry_tokenizer_encode(tokenizer, "hello", true, &result) == FERRY_OK);
  const ferry_tensor prompt{taken_from_c(result)}, batch{unsqueeze(prompt.value, 0)};
  std::array<char, 4> text{};
  std::size_t length = 0;
  REQUIRE(ferry_tokenizer_decode(tokenizer, &prompt, text.data(), text.size(), &length) == FERRY_OK);
  CHECK((std::string(text.data()) == "hel" && length == 5));

  REQUIRE(ferry_model_forward(model, &batch, nullptr, &result) == FERRY_OK);
  CHECK(matches(taken_from_c(result), wanted->forward(batch.value)));
  CHECK(c_refuses(ferry_model_forward(model, &batch, &batch, &result), {"only BERT"}));

  using Ids = std::vector<std::int64_t>;
  Ids seen;
  ferry_generate_options options{};
  options.max_new_tokens = 3;
  options.on_token = [](void* ids, std::int64_t token) { static_cast<Ids*>(ids)->push_back(token); };
  options.context = &seen;
  REQUIRE(ferry_model_generate(model, &prompt, &options, &result) == FERRY_OK);
  CHECK(taken_from_c(result).to_vector<std::int64_t>() == seen);
  CHECK(seen == models::generate(*wanted, {prompt.value.to_vector<std::int64_t>()}, {.max_new_tokens = 3})[0]);
  CHECK(c_refuses(ferry_model_generate(model, &batch, nullptr, &result), {"`prompt`", "1-d"}));

  ferry_list* parameters = nullptr;
  REQUIRE(ferry_model_parameters(model, &parameters) == FERRY_OK);
  CHECK(parameters->names[0] == wanted->named_parameters()[0].first);
  parameters->tensors[0].detach().zero_();
  ferry_list_free(parameters);
  REQUIRE(ferry_model_save(model, copy.path.c_str()) == FERRY_OK);
  CHECK(holds(max(abs(models::load_causal_lm(copy.path)->parameters()[0])), {0}));
  ferry_tokenizer_free(tokenizer);
  ferry_model_free(model);
}

TEST_CASE("C runs an encoder, with its mask and its mode", "[capi][models]") {
  const TemporaryFolder folder;
  models::Bert wanted(models::Config::parse(R"({"model_type": "bert", "vocab_size": 9, "hidden_size": 8,
      "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 4,
      "type_vocab_size": 2})"));
  wanted.eval();
  wanted.save_pretrained(folder.path);
  ferry_model* model = nullptr;
  REQUIRE(ferry_model_load(folder.path.c_str(), "cpu", FERRY_F32, &model) == FERRY_OK);

  const ferry_tensor ids{tensor({1, 2, 0}, {1, 3}, {i64})};
  ferry_tensor* result = nullptr;
  for (const bool training : {false, true}) {
    REQUIRE(ferry_model_train(model, training) == FERRY_OK);
    REQUIRE(ferry_model_forward(model, &ids, &ids, &result) == FERRY_OK);
    CHECK(allclose(taken_from_c(result), wanted(ids.value, {.attention_mask = ids.value})) != training);
  }
  CHECK(c_refuses(ferry_model_generate(model, &ids, nullptr, &result), {"not a decoder"}));
  ferry_model_free(model);
}

}  // namespace ferry::testing
