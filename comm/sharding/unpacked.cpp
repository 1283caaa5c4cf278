#include "comm/sharding/unpacked.h"

#include <algorithm>

#include "engine/formula/formula.h"

namespace ferry::comm {
namespace {

/// On average. For smaller tensors, a pattern each costs more than the copies.
constexpr std::size_t kLeastUnpackedBytes = 256 << 10;

/// Replaces dense pieces with the results of their collectives, as flat tensors.
void exchange_unpacked(const Exchange& all, bool gathers, int64_t total, std::vector<Tensors>& pieces) {
  all.announce(gathers ? "all_gather" : "reduce_scatter", {total});
  const int ranks = all.mesh.grid.count(all.axes);
  for (const auto& [line, owned] : all.mesh.lines(all.axes)) {
    std::vector<Pattern> patterns;
    Tensors inputs;
    for (const Tensors& entry : pieces) {
      const int64_t share = entry[owned[0]].numel() / (gathers ? 1 : ranks);
      const Division shares{0, {Shape(ranks, share)}};
      patterns.push_back(gathers ? all.pattern({ranks * share}, std::nullopt, shares)
                                 : all.pattern({ranks * share}, shares));
      for (const std::size_t r : owned) inputs.push_back(flat_memory(entry[r]));
    }
    Tensors results = apply_together(line, std::move(patterns), inputs);
    Tensor* result = results.data();
    for (Tensors& entry : pieces) {
      for (const std::size_t r : owned) entry[r] = std::move(*result++);
    }
  }
}

void lay_out(const GroupMesh& mesh, const Layout& whole, const Distribution& distribution, Tensors& flat) {
  for (std::size_t r = 0; r < flat.size(); ++r)
    flat[r] = alias(flat[r], distribution.piece_layout(whole, mesh.grid, mesh.ranks[r]));
}

}  // namespace

// MPI would make a round of messages for each pattern. So would NCCL, for a sum that is not one of its own.
bool travels_unpacked(const Exchange& all, const std::vector<BucketEntry>& entries) {
  const GroupMesh& mesh = all.mesh;
  const auto lies_in_runs = [](const BucketEntry& entry) {
    const auto& [whole, others, split] = entry;
    return whole.strides[split.dim] * whole.shape[split.dim] == kernels::numel(whole.shape) &&
           std::ranges::count(split.lengths, split.lengths[0]) == std::ssize(split.lengths);
  };
  return !mesh.is_logical && (mesh.on_gpus || mesh.state().job == nullptr) && has_transport(mesh.group) &&
         all.sent == all.received && !is_deterministic() && std::ranges::all_of(entries, lies_in_runs) &&
         elements_in(entries) * itemsize(all.sent) >= entries.size() * kLeastUnpackedBytes;
}

std::vector<Tensors> gather_unpacked(const Exchange& all, const std::vector<BucketEntry>& entries,
                                     std::vector<Tensors> shares) {
  for (std::size_t r = 0; r < all.mesh.ranks.size() && shares[0][r].dtype() != all.sent; ++r) {
    std::vector<Formula::Job> casts;
    for (Tensors& entry : shares) {
      const Tensor converted = allocate(Layout::row_major({entry[r].numel()}), all.sent, entry[r].device());
      if (converted.numel() > 0) casts.push_back({{flat_memory(entry[r])}, {converted}});
      entry[r] = converted;
    }
    Formula::identity().update_each(casts);
  }
  exchange_unpacked(all, true, elements_in(entries), shares);
  for (std::size_t e = 0; e < entries.size(); ++e) lay_out(all.mesh, entries[e].whole, entries[e].others, shares[e]);
  return shares;
}

std::vector<Tensors> scatter_unpacked(const Exchange& all, const std::vector<BucketEntry>& entries,
                                      std::vector<Tensors> terms) {
  const GroupMesh& mesh = all.mesh;
  for (std::size_t e = 0; e < entries.size(); ++e) {
    for (std::size_t r = 0; r < mesh.ranks.size(); ++r) {
      const Layout wanted = entries[e].others.piece_layout(entries[e].whole, mesh.grid, mesh.ranks[r]);
      terms[e][r] = with_layout(terms[e][r], wanted);
    }
  }
  exchange_unpacked(all, false, elements_in(entries), terms);
  for (std::size_t e = 0; e < entries.size(); ++e)
    lay_out(mesh, entries[e].whole, entries[e].others.with(entries[e].split), terms[e]);
  return terms;
}

}  // namespace ferry::comm
