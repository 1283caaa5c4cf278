// Launches device/ops/few_queries.cuh: the forward pass of attention, as in decoding.
#include <algorithm>
#include <bit>

#include "kernels/cuda/device/params/few_queries.cuh"
#include "kernels/cuda/ops/attention_kernels.h"
#include "kernels/cuda/runtime/gpu.h"
#include "kernels/cuda/runtime/launch.h"
#include "kernels/support/fail.h"

namespace ferry::kernels::cuda {
namespace {

/// How the blocks share the work. It depends on the sizes alone, so that one graph serves every length.
struct KeySplit {
  KeySplit(const Attention& problem, const GpuDescription& gpu) {
    const auto& [batch, key_heads, queries, key_width] = problem.operands[Attention::q].shape;
    const auto& values = problem.operands[Attention::v].shape;
    lanes = std::max<int64_t>(4, std::bit_ceil<std::uint64_t>(std::max(key_width, values[3]) / 8));
    const int64_t keys = problem.window > 0 ? std::min(values[2], 2 * problem.window) : values[2];
    const int64_t rounds = ceil_div(keys, device::kKeysAtOnce * device::kFewQueriesThreads / lanes);

    // Up to this many rounds, a cluster's blocks end sooner than more blocks and a second kernel would.
    constexpr int64_t kClusterRounds = 4 * device::kMostInCluster, kMostSplits = 64;
    const bool has_clusters = gpu.architecture >= 90;
    const int64_t most_splits =
        std::min(rounds, has_clusters && rounds <= kClusterRounds ? device::kMostInCluster : kMostSplits);
    const int64_t all_queries = batch * key_heads * queries;
    const auto tiles_of = [&](int64_t count) { return all_queries * ceil_div(problem.group, count); };

    // Heads share what a block reads, unless that leaves SMs without work.
    heads = std::min<int64_t>(problem.group > 2 ? 4 : problem.group, device::kMostLanesOfHeads / lanes);
    while (heads > 1 && 4 * tiles_of(heads) * most_splits < int64_t{3} * gpu.sms) heads /= 2;
    tiles = tiles_of(heads);
    splits = std::clamp<int64_t>((rounds <= kClusterRounds ? 1 : 2) * int64_t{gpu.sms} / tiles, 1, most_splits);
    is_cluster = splits == 1 || (has_clusters && splits <= device::kMostInCluster);
    if (is_cluster) splits = std::bit_floor<std::uint64_t>(splits);
  }

  int64_t lanes;   // that share a key
  int64_t heads;   // of a block
  int64_t tiles;   // of that many heads and one query
  int64_t splits;  // the blocks of a tile
  bool is_cluster;
};

std::string few_queries_refusal(CudaStream& /*stream*/, const Attention& problem) {
  using enum Attention::Feature;
  if (const char* feature = problem.feature_beyond(
          {grouped_heads, bias, mask, key_lengths, documents, window, last_key_alignment, two_term_log_sum})) {
    return concat("it lacks ", feature);
  }
  const auto &q = problem.operands[Attention::q].shape, &v = problem.operands[Attention::v].shape;
  if (problem.has(Attention::d_out) || q[2] > kFewQueries || problem.dtype == f64)
    return concat("it takes only the forward pass of up to ", kFewQueries, " queries, and not f64");
  if (q[3] % 8 != 0 || v[3] % 8 != 0 || std::max(q[3], v[3]) > 256) return "its widths are 8, 16, ... or 256";
  if (v[2] >= 1 << 29 || q[0] * q[1] * problem.group >= 1 << 22) return "there are too many keys or heads";
  if (problem.group_strides[Attention::key_lengths] != 0 || problem.group_strides[Attention::document_offsets] != 0)
    return "the heads of a group must see the same keys";
  return "";
}

void attend_few_queries(CudaStream& stream, const Attention& problem, const Attention::Addresses& addresses) {
  using enum Attention::Slot;
  const auto operand = [&](Attention::Slot slot) -> device::HeadsOperand {
    const Attention::Operand& x = problem.operands[slot];
    const auto stride = [&](int d) { return x.shape[d] > 1 ? x.strides[d] : 0; };
    return {checked(stream, addresses[slot]), stride(0), stride(1), problem.group_strides[slot], stride(2), stride(3)};
  };
  const auto size = [&](Attention::Slot slot, int d) { return static_cast<int>(problem.operands[slot].shape[d]); };
  const KeySplit split(problem, stream.gpu().description());
  const int64_t blocks = split.tiles * split.splits;
  const int64_t partials = split.is_cluster ? 0 : blocks * split.heads;
  const Scratch scratch(stream, partials * device::partial_floats(static_cast<int>(split.lanes)) * sizeof(float));
  const device::FewQueriesParams params{.q = operand(q),
                                        .k = operand(k),
                                        .v = operand(v),
                                        .out = operand(out),
                                        .log_sum = operand(log_sum),
                                        .bias = operand(bias),
                                        .mask = operand(mask),
                                        .key_lengths = operand(key_lengths),
                                        .document_offsets = operand(document_offsets),
                                        .partials = checked(stream, scratch.data()),
                                        .key_heads = size(q, 1),
                                        .group = static_cast<int>(problem.group),
                                        .queries = size(q, 2),
                                        .keys = size(k, 2),
                                        .key_width = size(q, 3),
                                        .value_width = size(v, 3),
                                        .documents = size(document_offsets, 3),
                                        .window = static_cast<int>(problem.window),
                                        .splits = static_cast<int>(split.splits),
                                        .scale = static_cast<float>(problem.scale),
                                        .causal = problem.causal,
                                        .align_to_last_key = problem.align_to_last_key};
  const std::string_view bias_type = problem.has(bias)   ? to_string(problem.dtypes[bias])
                                     : problem.has(mask) ? to_string(problem.dtype)
                                                         : "void";
  LaunchConfig config{.grid = {blocks},
                      .block = {device::kFewQueriesThreads},
                      .placement = {Start::early, split.is_cluster ? static_cast<int>(split.splits) : 1}};
  launch(stream, "ops/few_queries.cuh",
         instance("attend_few_queries", problem.dtype, bias_type, split.lanes, split.heads), config, params);
  if (split.is_cluster) return;
  config.grid = {split.tiles, ceil_div(split.heads * 8 * split.lanes, device::kFewQueriesThreads)};
  launch(stream, "ops/few_queries.cuh", instance("merge_few_queries", problem.dtype, split.lanes, split.heads), config,
         params);
}

}  // namespace

const AttentionKernel kFewQueriesAttention{"few queries", few_queries_refusal, attend_few_queries};

}  // namespace ferry::kernels::cuda
