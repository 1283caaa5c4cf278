// GPT-2 in the form that it is published in: a folder with config.json and model.safetensors.
#pragma once

#include <string>

#include "examples/gpt2/tokenizer.h"
#include "examples/models/gpt.h"

namespace example {

/// A model on the CPU, with its tokenizer. One with 256 tokens reads bytes, and needs no vocab.json or merges.txt.
struct LanguageModel {
  Gpt gpt;
  Tokenizer tokenizer;
};

LanguageModel load_published(const std::string& folder);

/// Writes a folder that `load_published` and transformers read. The tokenizer's files are copied from `origin`.
void save_published(const std::string& folder, const Gpt& gpt, const std::string& origin);

}  // namespace example
