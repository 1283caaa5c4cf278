#include "nn/training/same_bits.h"

#include <algorithm>
#include <set>

#include "comm/sharding/arithmetic.h"
#include "engine/files/io.h"
#include "engine/tensor/sharded.h"

namespace ferry {
namespace {

constexpr std::string_view kSameBitsPrefix = "ferry.same_bits.";
constexpr std::string_view kBetweenMeshes = ", ";

/// A pipeline's parts lie on its mesh and on slices of it, and a load need not meet all that the save did: it may ask
/// for fewer parts, and a scaler moves to the mesh only at its first step. So one mesh in both lists is enough.
bool share_a_mesh(const std::string& saved, std::string_view own) {
  const std::string all = concat(kBetweenMeshes, saved, kBetweenMeshes);
  for (std::size_t start = 0, end = 0; end != std::string_view::npos; start = end + kBetweenMeshes.size()) {
    end = own.find(kBetweenMeshes, start);
    if (all.find(concat(kBetweenMeshes, own.substr(start, end - start), kBetweenMeshes)) != std::string::npos)
      return true;
  }
  return false;
}

Metadata arithmetic_of_entries(const StateDict& entries) {
  Metadata arithmetic;
  std::set<const DeviceMesh*> seen;
  std::set<std::string> meshes;
  for (const auto& [key, tensor] : entries) {
    if (!seen.insert(mesh_of(tensor)).second) continue;
    Metadata own = comm::arithmetic_of(tensor.device());
    if (const auto mesh = own.extract(comm::kMeshKey)) meshes.insert(mesh.mapped());
    arithmetic.merge(own);
  }
  for (const std::string& mesh : meshes) {
    std::string& list = arithmetic[comm::kMeshKey];
    list += concat(list.empty() ? "" : kBetweenMeshes, mesh);
  }
  return arithmetic;
}

}  // namespace

Metadata same_bits_note(const StateDict& entries, const std::optional<comm::Group>& group) {
  Metadata arithmetic = group ? comm::arithmetic_of(*group) : arithmetic_of_entries(entries);
  Metadata note;
  for (auto& [name, value] : arithmetic) note[concat(kSameBitsPrefix, name)] = std::move(value);
  return note;
}

bool has_same_bits_note(const Metadata& metadata) {
  return std::ranges::any_of(metadata, [](const auto& entry) { return entry.first.starts_with(kSameBitsPrefix); });
}

void check_same_bits(const std::string& path, const Metadata& saved, const Metadata& own) {
  std::string changes;
  for (const auto& [key, now] : own) {
    const auto then = saved.find(key);
    if (then == saved.end() || then->second == now) continue;  // other hardware has other libraries
    const std::string name = key.substr(kSameBitsPrefix.size());
    if (name == comm::kMeshKey && share_a_mesh(then->second, now)) continue;
    changes += concat(changes.empty() ? "" : "; ", name, ": ", files::printable(then->second), " then, ", now, " now");
  }
  if (changes.empty()) return;
  fail("load_checkpoint", "the run in ", path, " cannot go on with the same bits (", changes,
       "); restore what changed, or pass {.same_bits = false} to go on with other roundings");
}

}  // namespace ferry
