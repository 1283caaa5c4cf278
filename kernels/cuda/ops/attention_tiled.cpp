// Launches the passes of device/ops/attention.cuh.
#include <algorithm>
#include <cmath>

#include "kernels/cuda/device/params/attention.cuh"
#include "kernels/cuda/ops/attention_kernels.h"
#include "kernels/cuda/runtime/gpu.h"
#include "kernels/cuda/runtime/launch.h"
#include "kernels/cuda/runtime/tensor_map.h"

namespace ferry::kernels {
namespace {

using device::AttentionBlock;
using device::AttentionHead;
using device::kTileSide;

enum class AttentionCores { wgmma, mma };

constexpr int kMostAttentionPanels = 4;

struct AttentionPass {
  const char* name;
  device::AttentionFootprint footprint;

  /// By the number of panels. Those for one and two were chosen by timing on an H100, and the others to fit it.
  std::array<AttentionBlock, kMostAttentionPanels> with_wgmma;
  AttentionBlock roomy;  // for one panel, with the registers that dropout or a bias takes
};

constexpr AttentionPass kAttend{
    "Attend", device::kAttendFootprint, {{{1, 2, 5}, {2, 2, 2}, {2, 3, 1}, {2, 2, 1}}}, {1, 2, 4}};
constexpr AttentionPass kQueryGradient{
    "QueryGradient", device::kQueryGradientFootprint, {{{2, 4, 2}, {1, 2, 2}, {2, 2, 1}, {1, 2, 1}}}, {1, 3, 3}};
constexpr AttentionPass kKeyGradient{
    "KeyGradient", device::kKeyGradientFootprint, {{{1, 3, 3}, {1, 2, 2}, {2, 2, 1}, {1, 2, 1}}}, {1, 3, 3}};
constexpr AttentionPass kBiasGradient{
    "BiasGradient", device::kBiasGradientFootprint, {{{1, 2, 3}, {1, 1, 3}, {1, 1, 2}, {1, 1, 1}}}, {1, 2, 3}};

/// Both widths are padded to this many panels of 64 columns.
int attention_panels(const Attention& problem) {
  const int64_t width = std::max(problem.operands[Attention::k].shape[3], problem.operands[Attention::v].shape[3]);
  return static_cast<int>(std::min<int64_t>(ceil_div(width, kTileSide), kMostAttentionPanels + 1));
}

int attention_matrix_bytes(const Attention& problem) {
  return attention_panels(problem) * kTileSide * kTileSide * static_cast<int>(itemsize(problem.dtype));
}

AttentionHead attention_heads(const Attention& problem, Attention::Slot slot) {
  const auto& shape = problem.operands[slot].shape;
  return {static_cast<int>(shape[0]), static_cast<int>(shape[1]),
          problem.group_strides[slot] == 0 ? 1 : static_cast<int>(problem.group)};
}

int64_t head_count(AttentionHead heads) { return int64_t{heads.batch} * heads.key_head * heads.member; }

/// One call's launches.
class TiledAttention {
  using enum Attention::Slot;

 public:
  TiledAttention(CudaStream& stream, const Attention& problem, const Attention::Addresses& addresses,
                 AttentionCores cores)
      : stream_(stream),
        problem_(problem),
        addresses_(addresses),
        cores_(cores),
        job_{.q = matrix(q),
             .k = matrix(k),
             .v = matrix(v),
             .out = matrix(out),
             .d_out = matrix(d_out),
             .dq = matrix(dq),
             .dk = matrix(dk),
             .dv = matrix(dv),
             .d_bias = matrix(d_bias),
             .log_sum = view(log_sum),
             .bias = view(bias),
             .mask = view(mask),
             .kept = view(kept),
             .heads = attention_heads(problem, q),
             .queries = static_cast<int>(problem.operands[q].shape[2]),
             .keys = static_cast<int>(problem.operands[k].shape[2]),
             .scale = static_cast<float>(problem.scale),
             .causal = problem.causal,
             .has_key_lengths = problem.has(key_lengths),
             .dropout = dropout()} {}

  void run() {
    const int64_t query_tiles = ceil_div(job_.queries, kTileSide);
    const Scratch reach(stream_,
                        is_limited() ? head_count(reach_heads()) * query_tiles * sizeof(device::TileReach) : 0);
    if (is_limited()) find_reach(reach);
    if (!problem_.has(d_out)) return run_pass(kAttend, job_.heads, query_tiles);

    const Scratch stats(stream_, head_count(job_.heads) * query_tiles * sizeof(device::QueryStats));
    job_.stats = of_query_tiles<device::QueryStats>(stats, job_.heads);
    run_pass(kQueryGradient, job_.heads, query_tiles);
    run_pass(kKeyGradient, attention_heads(problem_, k), ceil_div(job_.keys, kTileSide),
             ceil_div(attention_panels(problem_), device::kKeyGradientPanels));
    if (!problem_.has(d_bias)) return;
    run_pass(kBiasGradient, attention_heads(problem_, d_bias),
             ceil_div(job_.d_bias.rows, kTileSide) * ceil_div(job_.d_bias.columns, kTileSide));
  }

 private:
  device::AttentionView view(Attention::Slot slot) const {
    const Attention::Operand& operand = problem_.operands[slot];
    const auto by = [&](std::size_t d) { return operand.shape[d] > 1 ? operand.strides[d] : 0; };
    return {cuda::checked(stream_, addresses_[slot]), {by(0), by(1), problem_.group_strides[slot], by(2), by(3)}};
  }

  device::AttentionMatrix matrix(Attention::Slot slot) const {
    if (!problem_.has(slot)) return {};
    const auto& shape = problem_.operands[slot].shape;
    device::AttentionMatrix made{.map = {},
                                 .view = view(slot),
                                 .members = attention_heads(problem_, slot).member,
                                 .rows = static_cast<int>(shape[2]),
                                 .columns = static_cast<int>(shape[3]),
                                 .is_wide = problem_.dtypes[slot] == f32};
    if (cores_ != AttentionCores::wgmma || (slot != q && slot != k && slot != v && slot != d_out)) return made;
    if (const auto joined = problem_.with_joined_heads(slot)) {
      made.map = cuda::tensor_map(stream_.gpu(), addresses_[slot], joined->shape, joined->strides);
    }
    return made;
  }

  device::AttentionParams::Dropout dropout() const {
    const double rate = problem_.dropout;
    const auto& by = problem_.origin.score_strides;
    return {.draw = cuda::checked(stream_, static_cast<const device::u64*>(addresses_[draw])),
            .first_score = problem_.origin.first_score,
            .scores = {by[0], by[1], by[2], by[3], 1},
            .threshold = dropout_threshold(rate),
            .share = static_cast<float>(1 - rate),
            .factor = static_cast<float>(rate == 1 ? 0 : 1 / (1 - rate))};
  }

  template <class Entry>
  device::TileTable<Entry> of_query_tiles(const Scratch& memory, AttentionHead heads) const {
    const int member = static_cast<int>(ceil_div(job_.queries, kTileSide)), key_head = member * heads.member;
    return {cuda::checked(stream_, memory.data<Entry>()),
            {heads.batch > 1 ? key_head * heads.key_head : 0, heads.key_head > 1 ? key_head : 0,
             heads.member > 1 ? member : 0}};
  }

  /// Whether more hides keys than causality from the first query on.
  bool is_limited() const {
    return problem_.has(mask) || problem_.has(key_lengths) || problem_.has(document_offsets) || problem_.window > 0 ||
           (problem_.causal && (problem_.align_to_last_key || problem_.origin.first_query > 0));
  }

  /// The heads whose reach differs.
  AttentionHead reach_heads() const {
    AttentionHead heads{1, 1, 1};
    for (const Attention::Slot slot : {mask, key_lengths, document_offsets}) {
      const device::AttentionStrides by = view(slot).by;
      if (by.batch != 0) heads.batch = job_.heads.batch;
      if (by.key_head != 0) heads.key_head = job_.heads.key_head;
      if (by.member != 0) heads.member = job_.heads.member;
    }
    return heads;
  }

  void find_reach(const Scratch& memory) {
    const AttentionHead heads = reach_heads();
    job_.reach = of_query_tiles<device::TileReach>(memory, heads);
    cuda::launch(stream_, "ops/attention_reach.cuh", "attention_reach",
                 {.grid = {head_count(heads) * ceil_div(job_.queries, kTileSide)}, .block = {device::kReachThreads}},
                 device::ReachParams{.reach = job_.reach,
                                     .mask = job_.mask,
                                     .key_lengths = view(key_lengths),
                                     .document_offsets = view(document_offsets),
                                     .heads = heads,
                                     .queries = job_.queries,
                                     .keys = job_.keys,
                                     .offsets = static_cast<int>(problem_.operands[document_offsets].shape[3]),
                                     .first_query = problem_.origin.first_query,
                                     .all_queries = problem_.origin.queries,
                                     .window = problem_.window,
                                     .causal = problem_.causal,
                                     .align_to_last_key = problem_.align_to_last_key});
  }

  /// mma.sync has a second stage if two such blocks still fit an SM. Else other blocks hide the copies, if any do.
  AttentionBlock block_of(const AttentionPass& pass) const {
    const int panels = attention_panels(problem_);
    if (cores_ == AttentionCores::wgmma) {
      return panels == 1 && (problem_.dropout > 0 || problem_.has(bias)) ? pass.roomy : pass.with_wgmma[panels - 1];
    }
    const bool is_light = attention_matrix_bytes(problem_) == device::kTileBytes && &pass != &kKeyGradient;
    AttentionBlock block{.groups = 1, .stages = 2, .resident = is_light ? 3 : 2};
    const BlockResources needs{device::kWarpgroupThreads, 0,
                               block.shared_bytes(pass.footprint, attention_matrix_bytes(problem_))};
    if (stream_.gpu().description().resident_blocks(needs) < 2) block.stages = 1;
    return block;
  }

  /// Each of the `owners` has `tiles` tiles of results, each in `slices`.
  void run_pass(const AttentionPass& pass, AttentionHead owners, int64_t tiles, int64_t slices = 1) {
    const AttentionBlock block = block_of(pass);
    const int64_t per_head = ceil_div(tiles, block.groups);
    const int64_t wave = int64_t{stream_.gpu().description().sms} * block.resident;
    const int64_t last_heads = problem_.causal ? std::min(ceil_div(2 * wave, per_head), head_count(owners)) : 1;
    job_.owners = owners;
    // A pass starts at the end where the kernel before it stopped, which the L2 cache still holds.
    job_.order = {static_cast<int>(per_head), static_cast<int>(last_heads), &pass == &kKeyGradient};

    const bool reads_kept = problem_.has(kept) && &pass != &kAttend;
    const std::string variant = cuda::instance(
        "Variant", cuda::instance(cores_ == AttentionCores::wgmma ? "Wgmma" : "Mma", problem_.dtype),
        attention_panels(problem_), problem_.has(bias) ? to_string(problem_.dtypes[bias]) : "void", is_limited(),
        problem_.dropout == 0 ? "Kept::all"
        : reads_kept          ? "Kept::stored"
                              : "Kept::drawn",
        block.groups, block.stages, block.resident);
    const std::size_t shared_bytes = block.shared_bytes(pass.footprint, attention_matrix_bytes(problem_));
    cuda::launch(stream_, "ops/attention.cuh", cuda::instance("attention", cuda::instance(pass.name, variant)),
                 {.grid = {head_count(owners) * per_head, slices},
                  .block = {int64_t{block.groups} * device::kWarpgroupThreads},
                  .shared_bytes = shared_bytes},
                 job_);
  }

  CudaStream& stream_;
  const Attention& problem_;
  const Attention::Addresses& addresses_;
  AttentionCores cores_;
  device::AttentionParams job_;
};

std::string mma_attention_refusal(CudaStream& stream, const Attention& problem) {
  using enum Attention::Feature;
  const GpuDescription& gpu = stream.gpu().description();
  if (!gpu.has_mma) return "the GPU's kernels need sm_80 or later";
  if (const char* feature = problem.feature_beyond({grouped_heads, dropout, bias, bias_gradient, mask, key_lengths,
                                                    documents, window, last_key_alignment, split_queries,
                                                    two_term_log_sum, stored_dropout, wide_gradients})) {
    return concat("the GPU's kernels do not take ", feature);
  }
  if (attention_panels(problem) > kMostAttentionPanels) return "the GPU's kernels take widths up to 256";
  const AttentionPass& largest = problem.has(Attention::d_out) ? kKeyGradient : kAttend;
  if (AttentionBlock{1, 1, 1}.shared_bytes(largest.footprint, attention_matrix_bytes(problem)) >
      gpu.shared_bytes_per_block) {
    return "this GPU has too little shared memory for heads of this width and dtype";
  }
  const auto scale = static_cast<float>(problem.scale);
  if (problem.operands[Attention::log_sum].shape[3] == 1 && !(std::isnormal(scale) && scale > 0)) {
    return "the GPU's kernels need a positive scale";
  }
  const Attention::Operand& added = problem.operands[Attention::bias];
  for (const std::size_t d : {2, 3}) {
    if (added.shape[d] > 1 && std::abs(added.strides[d]) >= 1 << 24) return "the bias has a stride of 2^24 or more";
  }
  const auto& [batch, key_heads, queries, width] = problem.operands[Attention::q].shape;
  const int64_t longest = std::max(
      {queries, problem.operands[Attention::k].shape[2], problem.operands[Attention::document_offsets].shape[3]});
  constexpr int64_t kMostRows = int64_t{1} << 30;
  return longest < kMostRows / (batch * key_heads * problem.group) ? "" : "the GPU's kernels take fewer than 2^30 rows";
}

std::string wgmma_attention_refusal(CudaStream& stream, const Attention& problem) {
  using enum Attention::Slot;
  if (!stream.gpu().description().has_wgmma || problem.dtype == f32) return "it needs Hopper and a half type";
  for (const Attention::Slot slot : {q, d_out}) {
    if (!problem.with_joined_heads(slot)) return "the heads are not evenly spaced";
  }
  return mma_attention_refusal(stream, problem);
}

template <AttentionCores Cores>
void run_tiled_attention(CudaStream& stream, const Attention& problem, const Attention::Addresses& addresses) {
  TiledAttention(stream, problem, addresses, Cores).run();
}

}  // namespace

const cuda::AttentionKernel cuda::kWgmmaAttention{"wgmma", wgmma_attention_refusal,
                                                  run_tiled_attention<AttentionCores::wgmma>};
const cuda::AttentionKernel cuda::kMmaAttention{"mma.sync", mma_attention_refusal,
                                                run_tiled_attention<AttentionCores::mma>};

}  // namespace ferry::kernels
