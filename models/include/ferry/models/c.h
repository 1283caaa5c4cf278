// Published models and their tokenizers for C. The rules of <ferry/c.h> hold, and the functions are in ferry::models.
#ifndef FERRY_MODELS_C_H
#define FERRY_MODELS_C_H

#include <ferry/c.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct ferry_model ferry_model;
typedef struct ferry_tokenizer ferry_tokenizer;

// ---- Models: a decoder, BERT, a ViT or a ResNet, as its config.json says

/// `name` is a hub name or a folder. The model starts in evaluation mode.
FERRY_PUBLIC ferry_status ferry_model_load(const char* name, const char* device, ferry_dtype dtype,
                                           ferry_model** model);

/// From ids [batch, length], or from normalised images. `attention_mask` is for BERT alone, and may be null.
FERRY_PUBLIC ferry_status ferry_model_forward(const ferry_model* model, const ferry_tensor* input,
                                              const ferry_tensor* attention_mask, ferry_tensor** logits);

/// The model's own tensors with their names, to give to an optimizer.
FERRY_PUBLIC ferry_status ferry_model_parameters(const ferry_model* model, ferry_list** parameters);
FERRY_PUBLIC ferry_status ferry_model_train(ferry_model* model, bool training);

/// Into a folder that is new or empty.
FERRY_PUBLIC ferry_status ferry_model_save(const ferry_model* model, const char* folder);
FERRY_PUBLIC void ferry_model_free(ferry_model* model);

/// A field that is zero has its default: 128 tokens, each the likeliest, with the model's own penalty.
typedef struct ferry_generate_options {
  int64_t max_new_tokens;
  double temperature;
  int64_t top_k;
  double top_p;
  double repetition_penalty;
  void (*on_token)(void* context, int64_t token);  // sees each token as it comes
  void* context;
} ferry_generate_options;

/// Continues a 1-d tensor of ids, and gives the new ones on the CPU. `options` may be null.
FERRY_PUBLIC ferry_status ferry_model_generate(ferry_model* model, const ferry_tensor* prompt,
                                               const ferry_generate_options* options, ferry_tensor** tokens);

// ---- Tokenizers. Text is UTF-8, and ids are a 1-d tensor of integers.

/// `name` is a hub name, a folder or a tokenizer.json.
FERRY_PUBLIC ferry_status ferry_tokenizer_load(const char* name, ferry_tokenizer** tokenizer);
FERRY_PUBLIC ferry_status ferry_tokenizer_encode(const ferry_tokenizer* tokenizer, const char* text,
                                                 bool add_special_tokens, ferry_tensor** ids);

/// As `snprintf`: `length` is that of the whole text, of which `text` gets as much as fits before a closing zero.
FERRY_PUBLIC ferry_status ferry_tokenizer_decode(const ferry_tokenizer* tokenizer, const ferry_tensor* ids, char* text,
                                                 size_t capacity, size_t* length);
FERRY_PUBLIC void ferry_tokenizer_free(ferry_tokenizer* tokenizer);

#ifdef __cplusplus
}
#endif

#endif  // FERRY_MODELS_C_H
