// Attention. Names, defaults, initialisation and state-dict keys are PyTorch's.
#pragma once

#include <ferry/layers.h>

#include <cstdint>
#include <optional>
#include <tuple>

namespace FERRY_PUBLIC ferry {

struct AttentionOptions {
  Tensor mask = {};  // broadcasts to [..., queries, keys]: true where a query may look, or numbers added to the scores
  double dropout_p = 0;
  bool is_causal = false;            // query i sees keys 0 to i, besides what the mask says
  std::optional<double> scale = {};  // 1 / sqrt(the width of a query) unless given
};

/// softmax(scale q k^T + mask) v, for q [..., queries, width], k [..., keys, width] and v [..., keys, any width]. The
/// leading dims broadcast. A query that may look nowhere gives zeros, and no gradient.
Tensor scaled_dot_product_attention(const Tensor& q, const Tensor& k, const Tensor& v,
                                    const AttentionOptions& options = {});

namespace nn {

struct MultiheadAttentionOptions {
  double dropout = 0;
  bool bias = true;
  std::optional<std::int64_t> kdim = {}, vdim = {};  // the widths of keys and values: embed_dim unless given
  bool batch_first = false;
};

/// As in PyTorch's layer, and unlike in the function above, true marks what is hidden. Numbers are added to the scores.
struct AttentionMasks {
  Tensor key_padding_mask = {};  // [batch, keys]
  Tensor attn_mask = {};         // [queries, keys] or [batch * num_heads, queries, keys]
  bool is_causal = false;

  auto tie() { return std::tie(key_padding_mask, attn_mask, is_causal); }
};

/// Takes [length, batch, width], or [batch, length, width] with batch_first, or [length, width].
struct MultiheadAttention : Module {
  MultiheadAttention(std::int64_t embed_dim, std::int64_t num_heads, const MultiheadAttentionOptions& options = {});

  /// The result alone: the attention weights are never stored.
  Tensor forward(const Tensor& query, const Tensor& key, const Tensor& value, const AttentionMasks& masks = {}) const;
  Tensor operator()(const Tensor& query, const Tensor& key, const Tensor& value, const AttentionMasks& masks) const {
    return forward(query, key, value, masks);
  }

  std::int64_t embed_dim, num_heads;
  MultiheadAttentionOptions options;
  Tensor in_proj_weight;                               // if keys and values are embed_dim wide
  Tensor q_proj_weight, k_proj_weight, v_proj_weight;  // otherwise
  Tensor in_proj_bias;
  Linear out_proj;
  FERRY_MEMBERS(in_proj_weight, q_proj_weight, k_proj_weight, v_proj_weight, in_proj_bias, out_proj)
};

}  // namespace nn
}  // namespace ferry
