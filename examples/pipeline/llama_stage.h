// A Llama, cut into the stages of a pipeline.
#pragma once

#include <vector>

#include "examples/models/llama.h"

namespace example {

/// Some consecutive layers. It only points to them, so the model keeps its own names for checkpoints.
struct LlamaStage : ferry::nn::Module {
  using Tensor = ferry::Tensor;

  LlamaStage(Llama& model, std::size_t index, std::size_t count) : pairs(model.pairs) {
    const std::size_t layers = model.blocks.size();
    for (std::size_t i = index * layers / count; i < (index + 1) * layers / count; ++i)
      blocks.push_back(&model.blocks[i]);
    if (index == 0) table = &model.table;
    if (index + 1 < count) return;
    norm = &model.norm;
    head = &model.head;
  }

  /// Tensor parallelism along `axis`: by heads in attention, and by inner features after it.
  void split(const ferry::comm::Group& axis) const {
    using ferry::nn::Linear;
    for (const Llama::Block* block : blocks) {
      for (const Linear* layer : {&block->q, &block->k, &block->v, &block->gate, &block->up})
        ferry::nn::split_parameter(layer->weight, axis, 0);
      for (const Linear* layer : {&block->o, &block->down}) ferry::nn::split_parameter(layer->weight, axis, 1);
    }
  }

  Tensor forward(Tensor x) const {
    if (table != nullptr) x = (*table)(x);
    const Tensor angles = Llama::angles_for(x, pairs);
    for (Llama::Block* block : blocks) x = (*block)(x, angles);
    return head != nullptr ? (*head)((*norm)(x)) : x;
  }

  std::int64_t pairs;
  ferry::nn::Embedding* table = nullptr;
  std::vector<Llama::Block*> blocks;
  Llama::Norm* norm = nullptr;
  ferry::nn::Linear* head = nullptr;
  FERRY_MEMBERS(table, blocks, norm, head)
};

}  // namespace example
