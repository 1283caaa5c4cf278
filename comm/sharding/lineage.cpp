// A process may compute what it likes from a replicated tensor, as long as it keeps the result to itself. So processes
// are not compared op by op: each tensor carries a hash of its past, which is compared when the tensor is communicated.
#include <bit>

#include "comm/sharding/mesh.h"
#include "engine/formula_op.h"

namespace ferry::comm {
namespace {

void mix(std::uint64_t& hash, std::uint64_t word) { hash = (hash ^ hash >> 29 ^ word) * 0x9E3779B97F4A7C15 + 1; }

void mix_form(std::uint64_t& hash, const Tensor& x) {
  mix(hash, static_cast<std::uint64_t>(x.dtype()));
  mix(hash, impl(x).layout.offset);
  for (const int64_t size : x.shape()) mix(hash, size);
}

void mix_op(std::uint64_t& hash, const Op& op) {
  for (const char letter : op.name()) mix(hash, letter);
  const auto* formula = dynamic_cast<const FormulaOp*>(&op);
  if (formula == nullptr) return;
  for (const FormulaOp::Slot& slot : formula->slots)
    mix(hash, std::bit_cast<std::uint64_t>(slot.value.number().real()));
}

}  // namespace

CheckedLineage::CheckedLineage(const GroupMesh& mesh, Inputs tensors, const Op* op, Outputs outputs)
    : outputs_(outputs) {
  GroupState& group = mesh.state();
  if (group.job == nullptr) return;
  if (op != nullptr) mix_op(hash_, *op);
  for (const Tensor& x : tensors) {
    if (mesh_of(x) == nullptr) continue;
    mix(hash_, Shards::of(x).lineage);
    mix_form(hash_, x);
  }
  for (const Tensor& x : outputs) {
    if (mesh_of(x) != nullptr) mix_form(hash_, x);
  }
  std::uint64_t with_outer = group.lineage;
  mix(with_outer, hash_);
  checked_.emplace(group.lineage, with_outer);
}

CheckedLineage::~CheckedLineage() {
  if (!checked_) return;
  for (const Tensor& x : outputs_) {
    if (mesh_of(x) == nullptr) continue;
    Shards& shards = Shards::of(x);
    if (bytes_of(x) == shards.bytes()) shards.lineage = 0;  // nothing of the old values is left
    mix(shards.lineage, hash_);
  }
}

}  // namespace ferry::comm
