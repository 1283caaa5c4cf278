// In the block of an all-gather or a reduce-scatter, the pieces of a line's first rank come first, then those of the
// second, and so on. An all-reduce needs no such order.
#include "comm/sharding/buckets.h"

#include <ferry/ops.h>

#include <algorithm>
#include <bit>
#include <map>
#include <numeric>
#include <tuple>

#include "comm/sharding/summands.h"
#include "comm/sharding/unpacked.h"
#include "engine/dispatch/stages/trace.h"
#include "engine/formula/formula.h"

namespace ferry::comm {
namespace {

/// Tensors in this order start at multiples of the largest power of two that divides their sizes.
Shape aligned_order(const Shape& sizes) {
  Shape order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(),
                           [&](int64_t i) { return std::countr_zero(static_cast<std::uint64_t>(sizes[i])); });
  return order;
}

/// A block with the dense pieces at their `starts`, made in one launch. With several `summands`, each run of that many
/// pieces is added up.
Tensor packed(const Tensors& pieces, const Shape& starts, int64_t size, DType dtype, const Summands& summands = {}) {
  Tensor block = allocate(Layout::row_major({size}), dtype, pieces[0].device());
  const std::size_t run = std::max<std::size_t>(summands.ranks.size(), 1);
  Tensors sources, places;
  for (std::size_t i = 0; i < pieces.size(); ++i) {
    if (pieces[i].numel() == 0) continue;
    sources.push_back(flat_memory(pieces[i]));
    if (i % run == 0) places.push_back(narrow(block, 0, starts[i / run], pieces[i].numel()));
  }
  if (run > 1) {
    summands.add_up(sources, places);
    return block;
  }
  std::vector<Formula::Job> copies;
  for (std::size_t i = 0; i < places.size(); ++i) copies.push_back({{sources[i]}, {places[i]}});
  Formula::identity().update_each(copies);
  return block;
}

/// Where the entries lie in the block of one rank's line.
class BlockLayout {
 public:
  /// Neighbours whose pieces of every entry have the same shapes, so that one strided copy serves them all.
  struct Run {
    int first, count;
    Layout piece;  // of the first, in the block
  };

  BlockLayout(const std::vector<BucketEntry>& entries, const Grid& grid, int rank)
      : own_starts(entries.size()), entries_(entries), runs_(entries.size()) {
    const AxisSet axes = entries[0].split.axes;
    Shape rows;
    for (const auto& [whole, others, split] : entries) {
      Shape row = others.piece_shape(whole.shape, grid, rank);
      row[split.dim] = 1;
      rows.push_back(kernels::numel(row));
    }
    const Shape order = aligned_order(rows);
    for (int first = 0, count = grid.count(axes), next = 0; first < count; first = next) {
      const auto like_first = [&](const BucketEntry& entry) {
        return entry.split.lengths[next] == entry.split.lengths[first];
      };
      while (next < count && std::ranges::all_of(entries, like_first)) ++next;
      int64_t length = 0;
      for (const int64_t i : order) {
        const Distribution held = entries[i].others.with(entries[i].split);
        Layout piece = held.piece_layout(entries[i].whole, grid, grid.neighbour(rank, axes, first));
        if (grid.index(rank, axes) >= first) own_starts[i] = length;
        piece.offset = size + std::exchange(length, length + kernels::numel(piece.shape));
        if (kernels::numel(piece.shape) > 0) runs_[i].push_back({first, next - first, std::move(piece)});
      }
      lengths.resize(next, length);
      size += (next - first) * length;
    }
  }

  /// Together they cover the entry's tensor.
  const std::vector<Run>& runs(std::size_t entry) const { return runs_[entry]; }

  /// A run's pieces, stacked, as they lie in the block and in the entry's tensor.
  Tensor in_block(const Run& run, const Tensor& block) const {
    return stacked(block, run.count, run.piece, lengths[run.first]);
  }

  Tensor in_whole(std::size_t entry, const Run& run, const Tensor& whole) const {
    const Split& split = entries_[entry].split;
    const int64_t stride = whole.strides()[split.dim];
    return stacked(whole, run.count, {run.piece.shape, whole.strides(), split.start(run.first) * stride},
                   split.lengths[run.first] * stride);
  }

  Shape lengths;     // of each rank's part of the block
  Shape own_starts;  // of each entry in this rank's part
  int64_t size = 0;

 private:
  static Tensor stacked(const Tensor& x, int64_t count, Layout first, int64_t step) {
    first.shape.insert(first.shape.begin(), count);
    first.strides.insert(first.strides.begin(), step);
    first.offset += impl(x).layout.offset;
    return alias(x, std::move(first));
  }

  const std::vector<BucketEntry>& entries_;
  std::vector<std::vector<Run>> runs_;  // for each entry
};

std::vector<BlockLayout> block_layouts(const GroupMesh& mesh, const std::vector<BucketEntry>& entries) {
  std::vector<BlockLayout> layouts;
  layouts.reserve(mesh.ranks.size());
  for (const int rank : mesh.ranks) layouts.emplace_back(entries, mesh.grid, rank);
  return layouts;
}

AxisSet varying_in(const std::vector<BucketEntry>& entries) {
  AxisSet varying = entries[0].split.axes;
  for (const BucketEntry& entry : entries) varying |= entry.others.varying_axes();
  return varying;
}

/// The tensors are of one dtype, and partial along the same axes.
void scatter_bucket(const GroupMesh& mesh, const std::vector<const DeviceMesh::Scatter*>& bucket, Outputs results) {
  std::vector<BucketEntry> entries;
  std::vector<Tensors> terms;
  for (const auto* scatter : bucket) {
    Located own = *locate(scatter->terms);
    entries.push_back({scatter->layout, own.distribution.without(scatter->split.axes), scatter->split});
    terms.push_back(std::move(own.pieces));
  }
  const Exchange all{mesh, entries[0].split.axes, terms[0][0].dtype(),
                     mesh.piece_dtype(results[0].dtype(), entries[0].others)};
  if (all.sent == kernels::wide(all.sent) && travels_unpacked(all, entries)) {
    terms = scatter_unpacked(all, entries, std::move(terms));
    for (std::size_t i = 0; i < entries.size(); ++i)
      Shards::of(results[i]).hold(entries[i].others.with(entries[i].split), std::move(terms[i]));
    return;
  }
  const std::vector<BlockLayout> layouts = block_layouts(mesh, entries);
  const auto pack = [&](const Summands& summands, DType dtype) {
    const std::size_t first = summands.ranks[0];
    Tensor block = allocate(Layout::row_major({layouts[first].size}), dtype, mesh.devices[first]);
    for (std::size_t i = 0; i < entries.size(); ++i) {
      for (const BlockLayout::Run& run : layouts[first].runs(i)) {
        Tensors parts;
        for (const std::size_t r : summands.ranks) parts.push_back(layouts[first].in_whole(i, run, terms[i][r]));
        const Tensor place = layouts[first].in_block(run, block);
        parts.size() == 1 ? void(place.copy_(parts[0])) : summands.add_up(parts, {&place, 1});
      }
    }
    return block;
  };
  const auto cut = [&](std::size_t r) { return Division{0, {layouts[r].lengths}}; };
  const Tensors blocks = sum_blocks(all, {varying_in(entries), elements_in(entries), pack, true, cut});
  for (std::size_t i = 0; i < entries.size(); ++i) {
    const Distribution made = entries[i].others.with(entries[i].split);
    Shards::of(results[i]).hold(made, mesh.make_pieces(made.varying_axes(), [&](std::size_t r) {
      Layout piece = made.piece_layout(entries[i].whole, mesh.grid, mesh.ranks[r]);
      piece.offset = layouts[r].own_starts[i];
      return alias(blocks[r], std::move(piece));
    }));
  }
}

/// A traced step may not swap the pieces of a tensor from before it, since its replays would not.
bool can_swap_pieces(const Tensor& x) {
  return Trace::active() == nullptr || impl(Shards::of(x).pieces[0]).storage->data() == nullptr;
}

/// The tensors are distinct, of one dtype, and partial along the same axes. Their sums become parts of one block on
/// each rank.
void reduce_bucket(const GroupMesh& mesh, const std::vector<Shards*>& bucket, DType dtype) {
  AxisSet varying = 0;
  int64_t total = 0;
  for (const Shards* shards : bucket) {
    varying |= shards->distribution.varying_axes();
    total += kernels::numel(shards->whole.shape);
  }
  std::vector<Shape> starts(mesh.ranks.size(), Shape(bucket.size() + 1));  // the last is the block's end
  for (std::size_t r = 0; r < starts.size(); ++r) {
    Shape sizes;
    for (const Shards* shards : bucket) sizes.push_back(shards->pieces[r].numel());
    int64_t& end = starts[r].back();
    for (const int64_t i : aligned_order(sizes)) starts[r][i] = std::exchange(end, end + sizes[i]);
  }
  const auto pack = [&](const Summands& summands, DType held) {
    const Shape& own_starts = starts[summands.ranks[0]];
    Tensors terms;
    for (const Shards* shards : bucket) {
      for (const std::size_t r : summands.ranks) terms.push_back(shards->pieces[r]);
    }
    if (terms.size() == 1 && terms[0].dtype() == held) return flat_memory(terms[0]);
    return packed(terms, own_starts, own_starts.back(), held, summands);
  };
  const Tensors blocks = sum_blocks({mesh, bucket[0]->distribution.partial, bucket[0]->pieces[0].dtype(), dtype},
                                    {varying, total, pack, bucket.size() > 1});
  for (std::size_t i = 0; i < bucket.size(); ++i) {
    Shards& shards = *bucket[i];
    const Distribution reduced = shards.distribution.reduced();
    shards.hold(reduced, mesh.make_pieces(reduced.varying_axes(), [&](std::size_t r) {
      const Layout& terms = impl(shards.pieces[r]).layout;
      return alias(blocks[r], {terms.shape, terms.strides, starts[r][i]});
    }));
  }
}

}  // namespace

int64_t elements_in(const std::vector<BucketEntry>& entries) {
  int64_t total = 0;
  for (const BucketEntry& entry : entries) total += kernels::numel(entry.whole.shape);
  return total;
}

BucketGather::BucketGather(const GroupMesh& mesh, Inputs tensors, AxisSet axes, DType dtype) : mesh_(mesh) {
  const CheckedLineage lineage(mesh, tensors);
  for (const Tensor& x : tensors) {
    const Distribution& held = Shards::of(x).distribution;
    entries_.push_back({impl(x).layout, held.without(axes), *held.split_on(axes)});
  }
  if (tensors.size() == 1) {  // there is nothing to pack
    const auto& [whole, others, split] = entries_[0];
    results_ = {assemble(whole, mesh.device(), others, mesh.pieces_as(tensors[0].to(dtype), others))};
    return;
  }
  const Exchange all{mesh, axes, dtype, dtype};
  if (travels_unpacked(all, entries_)) {
    std::vector<Tensors> shares;
    for (const Tensor& x : tensors) shares.push_back(Shards::of(x).pieces);
    shares = gather_unpacked(all, entries_, std::move(shares));
    for (std::size_t e = 0; e < entries_.size(); ++e)
      results_.push_back(assemble(entries_[e].whole, mesh.device(), entries_[e].others, std::move(shares[e])));
    return;
  }
  const std::vector<BlockLayout> layouts = block_layouts(mesh, entries_);
  const Tensors own = mesh.make_pieces(varying_in(entries_), [&](std::size_t r) {
    Tensors pieces;
    for (const Tensor& x : tensors) pieces.push_back(Shards::of(x).pieces[r]);
    return packed(pieces, layouts[r].own_starts, layouts[r].lengths[mesh.grid.index(mesh.ranks[r], axes)], dtype);
  });
  blocks_ = all.in_each_line("all_gather", {elements_in(entries_)}, own, [&](const Group& line, int rank, Inputs sent) {
    const BlockLayout& layout = layouts[std::ranges::find(mesh.ranks, rank) - mesh.ranks.begin()];
    return Tensors(
        apply_collective(line, all.pattern({layout.size}, std::nullopt, Division{0, {layout.lengths}}), sent, false));
  });
}

const Tensor& BucketGather::result(std::size_t i) {
  if (!results_.empty()) return results_[i];
  const std::vector<BlockLayout> layouts = block_layouts(mesh_, entries_);
  Tensors results;
  for (std::size_t e = 0; e < entries_.size(); ++e) {
    const Tensor& made =
        results.emplace_back(allocate(entries_[e].whole, blocks_[0].dtype(), mesh_.device(), entries_[e].others));
    for (std::size_t r = 0; r < blocks_.size(); ++r) {
      if (mesh_.first_replica(r, entries_[e].others.varying_axes()) != r) continue;
      for (const BlockLayout::Run& run : layouts[r].runs(e))
        layouts[r].in_whole(e, run, Shards::of(made).pieces[r]).copy_(layouts[r].in_block(run, blocks_[r]));
    }
  }
  blocks_.clear();
  results_ = std::move(results);
  return results_[i];
}

void GroupMesh::reduce(Inputs tensors) const {
  std::map<std::pair<DType, AxisSet>, std::vector<Shards*>> buckets;
  for (const Tensor& x : tensors) {
    Shards& shards = Shards::of(x);
    if (!shards.distribution.is_partial() || !can_swap_pieces(x)) continue;
    if (shards.bytes() == 0) {
      const Distribution reduced = shards.distribution.reduced();
      shards.hold(reduced, Shards::of(allocate(shards.whole, x.dtype(), device(), reduced)).pieces);
      continue;
    }
    std::vector<Shards*>& bucket = buckets[{x.dtype(), shards.distribution.partial}];
    if (std::ranges::count(bucket, &shards) == 0) bucket.push_back(&shards);
  }
  if (buckets.empty()) return;
  const OnPieces local(OnPieces::cause().empty() ? "gradients" : "");
  const CheckedLineage lineage(*this, tensors);
  for (const auto& [kind, bucket] : buckets) reduce_bucket(*this, bucket, kind.first);
}

Tensors GroupMesh::reduce_scatter(std::span<const Scatter> scatters) const {
  const OnPieces local("gradients");
  std::map<std::tuple<DType, AxisSet, AxisSet>, std::vector<const Scatter*>> buckets;
  for (const Scatter& scatter : scatters) {
    buckets[{scatter.terms.dtype(), Shards::of(scatter.terms).distribution.partial, scatter.split.axes}].push_back(
        &scatter);
  }
  Tensors results(scatters.size());
  for (const auto& [kind, bucket] : buckets) {
    Tensors terms, made;
    for (const Scatter* scatter : bucket) {
      terms.push_back(scatter->terms);
      made.push_back(results[scatter - scatters.data()] = declare(scatter->layout, scatter->terms.dtype(), device()));
    }
    const CheckedLineage lineage(*this, terms, nullptr, made);
    // An op on another view of the same terms may have added them up since they were queued.
    if (bucket.size() > 1 && Shards::of(terms[0]).distribution.is_partial()) {
      scatter_bucket(*this, bucket, made);
      continue;
    }
    for (std::size_t i = 0; i < bucket.size(); ++i) {
      const Distribution wanted = distribution_of(terms[i]).with(bucket[i]->split);
      fill(made[i], wanted, pieces_as(terms[i], wanted));
    }
  }
  return results;
}

}  // namespace ferry::comm
