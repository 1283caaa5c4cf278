#include <ferry/autograd.h>
#include <ferry/checkpoint.h>
#include <ferry/files.h>

#include <map>
#include <set>

#include "comm/agreement.h"
#include "comm/sharding/mesh.h"
#include "engine/files/io.h"
#include "nn/training_support.h"

namespace ferry {
namespace {

// A release that changes what a key means raises the version, and goes on reading the earlier ones.
constexpr const char* kVersionKey = "ferry.checkpoint";
constexpr const char* kVersion = "1";
constexpr const char* kRandomPart = "random";

/// A part that is one number.
template <class Number>
void bind_number(CheckpointPart& part, Number& number, Tensor (*entry)(Number)) {
  part.save = [&number, entry] { return StateDict{{"value", entry(number)}}; };
  part.load = [&number, own = part.save](const StateDict& state) {
    check_state_fits("a number", own(), state);
    number = state.at("value").item<Number>();
  };
}

CheckpointParts with_default_generator(std::string_view call, CheckpointParts parts) {
  std::set<std::string> names{kRandomPart};
  for (const CheckpointPart& part : parts) {
    if (part.name.empty() || part.name.find('.') != std::string::npos || !names.insert(part.name).second) {
      fail(call, "a part is named \"", part.name, "\"; give each a name of its own, without a dot and other than \"",
           kRandomPart, '"');
    }
  }
  parts.emplace_back(kRandomPart, default_generator());
  return parts;
}

void check_version(const std::string& path) {
  const Metadata metadata = load_safetensors_metadata(path);
  const auto version = metadata.find(kVersionKey);
  if (version == metadata.end()) {
    fail("load_checkpoint", path, " is not a checkpoint; read plain weights with load_safetensors and load_state_dict");
  }
  if (version->second != kVersion) {
    fail("load_checkpoint", path, " has format version ", files::printable(version->second), " and this release reads ",
         kVersion, "; use a later release");
  }
}

std::map<std::string, StateDict> split_into_parts(const StateDict& entries) {
  std::map<std::string, StateDict> parts;
  for (const auto& [key, tensor] : entries) {
    const std::size_t dot = key.find('.');
    parts[key.substr(0, dot)][key.substr(dot + 1)] = tensor;
  }
  return parts;
}

/// A copy that takes no room on a GPU.
StateDict host_copy(StateDict state) {
  for (auto& [key, tensor] : state) tensor = tensor.device() == cpu() ? tensor.clone() : tensor.to(cpu());
  return state;
}

/// The group of processes that hold the entries together, if there is one.
const comm::GroupState* processes_behind(const StateDict& entries) {
  for (const auto& [key, tensor] : entries) {
    if (!tensor.defined() || !tensor.device().is_group()) continue;
    const comm::GroupState& group = comm::GroupMesh::of(tensor).state();
    if (group.job != nullptr) return &group;
  }
  return nullptr;
}

/// All processes gather, the first one writes, and all learn how that went.
void save_together(const comm::GroupState& group, const std::string& path, StateDict entries,
                   const Metadata& metadata) {
  const bool writes = comm::speaker_for(group, group.ranks.front()) == 0;
  for (auto& [key, tensor] : entries) {
    const Tensor whole = tensor.detach().to(cpu());
    if (writes) tensor = whole;
  }
  comm::Statement outcome{.call = "save_checkpoint"};
  try {
    if (writes) save_safetensors(path, entries, metadata);
  } catch (const Error& error) {
    outcome.problem = error.what();
  }
  comm::agree("save_checkpoint", group, outcome);
}

void load_part(const std::string& path, const CheckpointPart& part, const StateDict& state) {
  try {
    part.load(state);
  } catch (const OutOfMemory&) {
    throw;
  } catch (const Error& error) {
    fail("load_checkpoint", "part \"", part.name, "\" of ", path, ": ", error.what());
  }
}

}  // namespace

CheckpointPart::CheckpointPart(std::string name, Generator& generator) : name(std::move(name)) {
  save = [&generator] {
    return StateDict{{"seed", whole_entry(static_cast<int64_t>(generator.seed))},
                     {"counter", whole_entry(static_cast<int64_t>(generator.counter))}};
  };
  load = [&generator, own = save](const StateDict& state) {
    check_state_fits("Generator", own(), state);
    generator = {static_cast<std::uint64_t>(state.at("seed").item<int64_t>()),
                 static_cast<std::uint64_t>(state.at("counter").item<int64_t>())};
  };
}

CheckpointPart::CheckpointPart(std::string name, int64_t& count) : name(std::move(name)) {
  bind_number(*this, count, whole_entry);
}

CheckpointPart::CheckpointPart(std::string name, double& number) : name(std::move(name)) {
  bind_number(*this, number, real_entry);
}

void save_checkpoint(const std::string& path, const CheckpointParts& parts) {
  StateDict entries;
  for (const CheckpointPart& part : with_default_generator("save_checkpoint", parts)) {
    for (const auto& [key, tensor] : part.save()) entries[part.name + '.' + key] = tensor;
  }
  const Metadata metadata{{kVersionKey, kVersion}};
  if (const comm::GroupState* group = processes_behind(entries)) return save_together(*group, path, entries, metadata);
  save_safetensors(path, entries, metadata);
}

void load_checkpoint(const std::string& path, const CheckpointParts& parts) {
  const NoGrad no_grad;
  const CheckpointParts all = with_default_generator("load_checkpoint", parts);
  check_version(path);
  std::map<std::string, StateDict> saved = split_into_parts(load_safetensors(path));

  std::vector<StateDict> before;
  for (const CheckpointPart& part : all) {
    before.push_back(host_copy(part.save()));
    if (before.back().empty() || saved.contains(part.name)) continue;
    std::string held;
    for (const auto& entry : saved) held += (held.empty() ? "" : ", ") + entry.first;
    fail("load_checkpoint", path, " has no part \"", part.name, "\", only ", files::printable(held),
         "; use the names that it was saved with");
  }

  // Only a part can tell whether a state suits it, so each loads in turn, and all are put back if one refuses.
  std::size_t begun = 0;
  try {
    for (const CheckpointPart& part : all) {
      ++begun;
      load_part(path, part, saved[part.name]);
    }
  } catch (...) {
    while (begun-- > 0) all[begun].load(before[begun]);
    throw;
  }
}

}  // namespace ferry
