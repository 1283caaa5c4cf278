// Runs an op on sharded tensors: it takes a plan (plan.h), redistributes the inputs to match, and launches the op on
// each rank's pieces. Of the ranks on one device that would compute the same, only the first does.
#include <ferry/create.h>
#include <ferry/precision.h>

#include <algorithm>
#include <map>

#include "comm/groups/agreement.h"
#include "comm/sharding/plan.h"
#include "engine/dispatch/logical_rank.h"
#include "engine/formula/formula_op.h"
#include "engine/ops/draw.h"

namespace ferry::comm {
namespace {

/// Launches the share of the mesh's `r`th rank, of an op whose work differs along the `varying` axes.
void launch_share(const GroupMesh& mesh, std::size_t r, AxisSet varying, const OpPointer& op, Inputs inputs,
                  Outputs outputs) {
  const bool is_its_own = mesh.is_logical && varying == mesh.grid.axes();
  const Scoped whose(running_rank.rank, is_its_own ? mesh.ranks[r] : LogicalRank::kReplicas);
  const Scoped repeated(running_replica, varying != mesh.grid.axes());
  apply_into(op, inputs, outputs);
}

/// The launches of one op on this process's ranks.
class Partitioner {
 public:
  Partitioner(const GroupMesh& mesh, const OpPointer& op, Inputs inputs, Outputs outputs, std::optional<DType> autocast)
      : mesh_(mesh), grid_(mesh.grid), op_(op), autocast_(autocast), axes_(op->axes(inputs, outputs)) {
    for (std::size_t job = 0; job < axes_.jobs; ++job) {
      const Side in(inputs, axes_.inputs, job, axes_.jobs), out(outputs, axes_.outputs, job, axes_.jobs);
      plan_ = Plan::choose(*op, axes_, grid_, in, out);
      std::vector<Share>& shares = batches_[mesh.is_logical || axes_.jobs == 1 ? plan_.space.varying_axes() : 0];
      shares.resize(mesh.ranks.size());
      redistribute_inputs(in, shares);
      allocate_outputs(in, out, shares);
    }
  }

  void run() {
    try {
      for (const auto& [varying, shares] : batches_) {
        for (std::size_t i = 0; i < shares.size(); ++i) {
          const auto& [inputs, outputs] = shares[i];
          if (!outputs.empty())
            launch_share(mesh_, i, varying, op_for(mesh_.ranks[i], inputs, outputs), inputs, outputs);
        }
      }
    } catch (const Error& error) {
      if (mesh_.state().job != nullptr && plan_.space.is_split()) fail_together(op_->name(), mesh_.state(), error);
      throw;
    }
    batches_.clear();
    Tensors urgent;
    for (Result& result : results_) {
      deliver(result);
      if (!can_be_partial(result.target)) urgent.push_back(result.target);
    }
    mesh_.reduce(urgent);
  }

 private:
  struct Share {
    Tensors inputs, outputs;
  };

  /// What the ranks compute for an output, unless they write its own pieces.
  struct Result {
    Tensor target;
    Located made;
    Plan plan;
    std::vector<Split> split_again = {};
  };

  bool is_first_replica(std::size_t r) const { return mesh_.first_replica(r, plan_.space.varying_axes()) == r; }
  bool launches(std::size_t r) const { return is_first_replica(r) && plan_.has_work(grid_, mesh_.ranks[r]); }

  OpPointer op_for(int rank, Inputs inputs, Outputs outputs) const {
    struct Range {
      std::size_t label;
      int64_t start, length;
    };
    SmallVector<Range, 3> ranges;
    for (const Split& split : plan_.space.splits) {
      Range* range = std::ranges::find(ranges, split.dim, &Range::label);
      if (range == ranges.end()) range = &ranges.emplace_back(Range{split.dim, 0, split.repeats * split.period()});
      const int index = grid_.index(rank, split.axes);
      *range = {split.dim, range->start + split.start(index), split.share(range->length, index)};
    }
    OpPointer op = op_;
    for (const auto& [label, start, length] : ranges) {
      if (OpPointer own = op->for_piece({static_cast<int64_t>(label), start, length, inputs, outputs})) op = own;
    }
    return op;
  }

  void redistribute_inputs(const Side& in, std::vector<Share>& shares) {
    SmallVector<Distribution, 4> needed;
    Tensors summed;
    for (std::size_t i = 0; i < in.tensors.size(); ++i) {
      const AxisSet varying = needed.emplace_back(plan_.of_input(in.labels[i])).varying_axes();
      if (in.held[i].is_partial() && (in.held[i].partial & varying) == 0) summed.push_back(in.tensors[i]);
    }
    mesh_.reduce(summed);
    for (std::size_t i = 0; i < in.tensors.size(); ++i) {
      const Tensor& input = in.tensors[i];
      const Distribution& wanted = needed[i];
      const bool packs = !axes_.strided && wanted.is_split() && is_dense(input);
      // Along the axes on which the results are summed, only one rank takes the addend.
      const AxisSet once = axes_.addend == i ? plan_.of_output(axes_.outputs[0]).partial & ~wanted.varying_axes() : 0;
      Tensors pieces = mesh_.pieces_as(mesh_.prefetcher.fetch(input, wanted, autocast_), wanted);
      for (std::size_t r = 0; r < pieces.size(); ++r) {
        const int rank = mesh_.ranks[r];
        if (!launches(r)) continue;
        if (packs) pieces[r] = with_layout(pieces[r], wanted.piece_layout(impl(input).layout, grid_, rank));
        shares[r].inputs.push_back(plan_.is_first_worker(grid_, rank, once) ? pieces[r] : zeros_like(pieces[r]));
      }
    }
  }

  void allocate_outputs(const Side& in, const Side& out, std::vector<Share>& shares) {
    for (std::size_t o = 0; o < out.tensors.size(); ++o) {
      const Tensor& output = out.tensors[o];
      const Distribution made = plan_.of_output(out.labels[o]);
      std::optional<Located> own = has_pieces(output) ? locate(output) : std::nullopt;
      const bool direct = own && own->distribution == made && (!made.is_partial() || is_sum(output));
      if (!direct) {
        own = Located{made, mesh_.make_pieces(made.varying_axes(), [&](std::size_t r) {
                        return allocate(made.piece_layout(impl(output).layout, grid_, mesh_.ranks[r]),
                                        mesh_.piece_dtype(output.dtype(), made), mesh_.devices[r]);
                      })};
        results_.push_back({output, *own, plan_, splits_to_restore(in, output, made)});
      }
      for (std::size_t r = 0; r < shares.size(); ++r) {
        if (launches(r)) {
          shares[r].outputs.push_back(own->pieces[r]);
        } else if (made.is_partial() && is_first_replica(r)) {
          own->pieces[r].zero_();
        }
      }
    }
  }

  /// What is joined or reordered along a split dim, such as two batches, is split there again for the ops that follow.
  std::vector<Split> splits_to_restore(const Side& in, const Tensor& output, Distribution made) const {
    std::vector<Split> restored;
    for (std::size_t i = 0; i < in.tensors.size() && op_->op_class() == OpClass::movement; ++i) {
      for (const Split& split : in.held[i].splits) {
        if (split.yields || in.tensors[i].dim() != output.dim()) continue;
        if ((split.axes & made.varying_axes()) != 0 || made.splits_dim(split.dim)) continue;
        made = made.with(restored.emplace_back(Split::even(grid_, split.axes, output.shape(), split.dim)));
      }
    }
    return restored;
  }

  bool is_sum(const Tensor& output) const { return axes_.reduce == ReduceOp::sum && output.dtype() != boolean; }

  /// Only a plain sum can stay partial. Other reductions finish at once, with the kernel that one device would use: the
  /// ranks' results are gathered as the layers of a new first dim.
  Located finish_reduction(const Result& result) const {
    const Distribution& made = result.made.distribution;
    Distribution others = made.reduced();
    for (Split& split : others.splits) ++split.dim;
    Split layers{made.partial};
    for (int index = 0; index < grid_.count(layers.axes); ++index) {
      layers.lengths.push_back(result.plan.has_work(grid_, grid_.neighbour(0, layers.axes, index), layers.axes) ? 1
                                                                                                                : 0);
    }
    Tensors pieces = mesh_.make_pieces(made.varying_axes(), [&](std::size_t r) {
      return narrow(unsqueeze(result.made.pieces[r], 0), 0, 0,
                    layers.lengths[grid_.index(mesh_.ranks[r], layers.axes)]);
    });
    Shape shape = result.target.shape();
    shape.insert(shape.begin(), layers.period());
    pieces = mesh_.pieces_as(assemble(Layout::row_major(shape), mesh_.device(), others.with(layers), pieces), others);
    return {made.reduced(), mesh_.make_pieces(others.varying_axes(), [&](std::size_t r) {
              return Formula::identity()
                  .with(pieces[r])
                  .as(result.target.dtype())
                  .reduce(axes_.reduce, ReducedDims(op_->name(), pieces[r].shape(), 0, false))
                  .run();
            })};
  }

  void deliver(Result& result) const {
    const Tensor& target = result.target;
    Located& made = result.made;
    if (made.distribution.is_partial() && !is_sum(target)) made = finish_reduction(result);
    const auto assembled = [&] {
      return assemble(impl(target).layout.packed(), mesh_.device(), made.distribution, made.pieces, target.dtype());
    };
    if (has_pieces(target)) return mesh_.store(target, assembled());
    if (!result.split_again.empty()) {
      Distribution wanted = made.distribution;
      for (const Split& split : result.split_again) wanted = wanted.with(split);
      const Tensors views = mesh_.pieces_as(assembled(), wanted);
      made = {wanted, mesh_.make_pieces(wanted.varying_axes(), [&](std::size_t r) {
                return views[r].clone();  // the whole is then freed
              })};
      made.pieces = Shards::of(assembled()).pieces;
    }
    Shards::of(target).hold(made.distribution, std::move(made.pieces));
  }

  const GroupMesh& mesh_;
  const Grid& grid_;
  const OpPointer& op_;
  std::optional<DType> autocast_;
  Axes axes_;
  Plan plan_;  // ops with several jobs do not override `for_piece`

  /// The jobs that each rank runs in one launch. Logical ranks run theirs by the axes along which they vary, or else a
  /// rank's launch would depend on whether it is the first on its device.
  std::map<AxisSet, std::vector<Share>> batches_;
  std::vector<Result> results_;
};

bool all_replicated(Inputs tensors) {
  return std::all_of(tensors.begin(), tensors.end(),
                     [](const Tensor& x) { return Shards::of(x).distribution.is_replicated(); });
}

/// With nothing to choose, each device runs the op as it is. That is all that a group of one rank ever does.
void launch_everywhere(const GroupMesh& mesh, const OpPointer& op, Inputs inputs, Outputs outputs) {
  for (const Tensor& output : outputs) {
    if (has_pieces(output)) continue;
    Shards::of(output).pieces = mesh.make_pieces(
        0, [&](std::size_t r) { return allocate(impl(output).layout, output.dtype(), mesh.devices[r]); });
  }
  for (std::size_t r = 0; r < mesh.devices.size(); ++r) {
    if (mesh.first_replica(r, 0) != r) continue;
    const auto on_rank = [r](Inputs tensors) {
      Tensors pieces;
      for (const Tensor& x : tensors) pieces.push_back(Shards::of(x).view(r, impl(x).layout));
      return pieces;
    };
    launch_share(mesh, r, 0, op, on_rank(inputs), on_rank(outputs));
  }
}

/// Each process makes its own part of a draw, so replicas would silently drift apart under different seeds.
void check_same_draws(const GroupState& group, const Op& op) {
  const auto check = [&](const Draw& draw) {
    const CallRecord own{.call = std::string(op.name()),
                         .given = concat("draw ", draw.counter, " from seed ", draw.seed)};
    if (defer_agreement(group, own.given)) return;
    const std::vector<CallRecord> all = agree(op.name(), group, own);
    if (std::ranges::all_of(all, [&](const CallRecord& record) { return record.given == own.given; })) return;
    fail(op.name(), "the processes' generators differ (", each_call(group, all),
         "); give manual_seed the same seed in each, and use a Generator of its own for what only one of them draws");
  };
  if (const auto* whole = op.as<DrawAsTensor>()) check(whole->draw);
  const auto* formula = op.as<FormulaOp>();
  for (std::size_t i = 0; formula != nullptr && i < formula->slots.size(); ++i) {
    const kernels::Source* source = formula->slots[i].value.source();
    if (source != nullptr && source->kind != kernels::Source::Kind::index) check({source->seed, source->draw});
  }
}

}  // namespace

void GroupMesh::launch(const OpPointer& op, Inputs inputs, Outputs outputs) const {
  if (ranks.empty() && op->op_class() != OpClass::transfer) return;
  const std::optional<DType> autocast = autocast_dtype();
  const OnPieces local(op->name());
  const Deterministic repeatable(is_deterministic() || is_logical);
  const Scoped whose(running_rank, LogicalRank{is_logical ? this : nullptr});
  if (state().job != nullptr) check_same_draws(state(), *op);
  const CheckedLineage lineage(*this, inputs, op.get(), outputs);
  if (op->op_class() == OpClass::transfer) return static_cast<const ReshardOp&>(*op).reshard(inputs, outputs);
  if (all_replicated(inputs) && all_replicated(outputs)) return launch_everywhere(*this, op, inputs, outputs);
  const bool casts = op->name() == "cast" && inputs.size() == 1 && !has_pieces(outputs[0]) &&
                     std::ranges::any_of(Shards::of(inputs[0]).distribution.splits, &Split::yields);
  const bool overwrites = std::ranges::any_of(outputs, has_pieces);
  try {
    Partitioner(*this, op, inputs, outputs, autocast).run();
  } catch (...) {
    prefetcher.drop();  // the processes may no longer hold the same buckets
    throw;
  }
  if (overwrites) prefetcher.forget(outputs);
  if (casts) Prefetcher::note_cast(inputs[0], outputs[0]);
}

}  // namespace ferry::comm
