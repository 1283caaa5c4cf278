// Turns the named parts of a run into the entries that a writer saves, and loads them all or nothing.
#include <ferry/autograd.h>
#include <ferry/checkpoint.h>
#include <ferry/files.h>

#include <algorithm>
#include <exception>
#include <filesystem>
#include <iomanip>
#include <map>
#include <set>
#include <sstream>

#include "comm/groups/agreement.h"
#include "engine/dispatch/stages/trace.h"
#include "engine/files/safetensors.h"
#include "engine/files/shard_folder.h"
#include "engine/tensor/sharded.h"
#include "engine/tensor/staged_writes.h"
#include "nn/support/atomic_load.h"
#include "nn/support/checks.h"
#include "nn/training/checkpoint_writer.h"
#include "nn/training/same_bits.h"
#include "nn/training/same_checkpoint.h"

namespace ferry {
namespace {

// A release that changes what a key means raises the version, and goes on reading the earlier ones.
constexpr const char* kVersionKey = "ferry.checkpoint";
constexpr const char* kVersion = "1";
constexpr const char* kRandomPart = "random";

/// The load of a part that is a plain value, which `read` gets from a state of the keys that the part saves.
template <class Value, class Read>
detail::StagedLoad load_of_value(const char* call, const CheckpointPart& part, Value& value, Read read) {
  return {[call, own = part.save, &value, read](const StateDict& state) {
    load_atomically(call, nullptr, [&]() -> Commit {
      check_state_fits(call, own(), state);
      return [&value, loaded = read(state)] { value = loaded; };
    });
  }};
}

/// A part that is one number.
template <class Number>
void bind_number(CheckpointPart& part, Number& number, Tensor (*entry)(Number)) {
  part.save = [&number, entry] { return StateDict{{"value", entry(number)}}; };
  part.load =
      load_of_value("a number", part, number, [](const StateDict& state) { return state.at("value").item<Number>(); });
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

void check_version(const std::string& path, const Metadata& metadata) {
  const auto version = metadata.find(kVersionKey);
  if (version == metadata.end()) {
    fail("load_checkpoint", path, " is not a checkpoint; read plain weights with load_safetensors and load_state_dict");
  }
  if (version->second != kVersion) {
    fail("load_checkpoint", path, " has format version ", files::printable(version->second), " and this release reads ",
         kVersion, "; use a later release");
  }
}

bool is_folder(const std::string& path) {
  std::error_code unread;  // opening it as a file then says why
  return std::filesystem::is_directory(path, unread);
}

files::StoredState open_checkpoint(const std::string& path) try {
  files::StoredState state;
  if (is_folder(path)) {
    state = files::ShardFolder("load_checkpoint", path).open();
  } else {
    files::SafetensorsFile file = files::scan_safetensors("load_checkpoint", path);
    for (const auto& [key, array] : file.arrays) state.tensors[key] = files::stored_tensor(array.box.shape, {array});
    state.metadata = std::move(file.metadata);
  }
  check_version(path, state.metadata);
  return state;
} catch (const std::bad_alloc&) {
  files::refuse_for_memory("load_checkpoint", path);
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
  for (auto& [key, tensor] : state) {
    if (!is_elsewhere(tensor)) tensor = tensor.device().is_group() ? tensor.to(cpu()) : host_snapshot(tensor);
  }
  return state;
}

/// The group of processes that hold the entries together, if there is one.
const comm::GroupState* processes_holding(const StateDict& entries) {
  std::vector<Tensor> tensors;
  for (const auto& [key, tensor] : entries) tensors.push_back(tensor);
  return processes_behind(tensors);
}

/// Stores an out-of-memory error in `error` and goes on, so that the other processes can be told of it.
const comm::GroupState* processes_holding(const CheckpointParts& parts, std::exception_ptr& error) {
  std::vector<Tensor> sharded;
  for (const CheckpointPart& part : parts) {
    try {
      for (const auto& [key, tensor] : part.save()) {
        if (tensor.defined() && tensor.device().is_group()) sharded.push_back(tensor);
      }
    } catch (const OutOfMemory&) {
      error = std::current_exception();
    }
  }
  return processes_behind(sharded);
}

/// Null for a group of one process.
const comm::GroupState* processes_of(std::string_view call, const comm::Group& group) {
  const comm::GroupState& state = comm::GroupState::of(group);
  if (state.axis) fail(call, "the group is an axis of a mesh; pass the mesh's group()");
  if (state.ranks.empty()) fail(call, "this process owns no rank of the group; call it only in those that do");
  return state.job != nullptr ? &state : nullptr;
}

StateDict entries_of(const CheckpointParts& parts) {
  StateDict entries;
  for (const CheckpointPart& part : parts) {
    for (const auto& [key, tensor] : part.save()) {
      if (!tensor.defined()) fail("checkpoint", part.name, '.', key, " is an undefined tensor; leave it out");
      entries[part.name + '.' + key] = tensor.detach();
    }
  }
  return entries;
}

/// Drops the keys that other processes load and this one lacks.
void leave_to_others(StateDict& saved, const StateDict& own, const comm::GroupState& processes) {
  comm::CallRecord keys{.call = "load_checkpoint"};
  for (const auto& entry : own) keys.given += concat(std::quoted(entry.first));
  for (const comm::CallRecord& record : comm::agree("load_checkpoint", processes, keys)) {
    std::istringstream in(record.given);
    for (std::string key; in >> std::quoted(key);) {
      if (!own.contains(key)) saved.erase(key);
    }
  }
}

void load_part(const std::string& path, const CheckpointPart& part, const StateDict& state) {
  try {
    part.load(state);
  } catch (const OutOfMemory&) {
    throw;
  } catch (const comm::SharedFailure&) {
    throw;
  } catch (const Error& error) {
    fail("load_checkpoint", "part \"", part.name, "\" of ", path, ": ", error.what());
  }
}

std::map<std::string, StateDict> open_parts(const std::string& path, const CheckpointParts& parts,
                                            const LoadCheckpointOptions& options, const comm::GroupState* processes) {
  auto [entries, metadata] = open_checkpoint(path);
  if (processes != nullptr) check_same_checkpoint(path, entries, *processes);
  if (processes != nullptr && options.group) leave_to_others(entries, entries_of(parts), *processes);
  if (options.same_bits && has_same_bits_note(metadata)) {
    check_same_bits(path, metadata, same_bits_note(entries_of(parts), options.group));
  }
  std::map<std::string, StateDict> saved = split_into_parts(entries);
  for (const CheckpointPart& part : parts) {
    if (saved.contains(part.name) || part.save().empty()) continue;
    std::string held;
    for (const auto& entry : saved) held += (held.empty() ? "" : ", ") + entry.first;
    fail("load_checkpoint", path, " has no part \"", part.name, "\", only ", files::printable(held),
         "; use the names that it was saved with");
  }
  return saved;
}

bool is_staged(const CheckpointPart& part) { return part.load.target<detail::StagedLoad>() != nullptr; }

/// Throws in all of `processes`, which may be null, if one of them has an error.
void share_error(const comm::GroupState* processes, const std::exception_ptr& error) {
  const bool failed = processes != nullptr && comm::any_process("load_checkpoint", *processes, error != nullptr);
  if (error) std::rethrow_exception(error);
  if (failed) fail("load_checkpoint", "another process could not load a part; its error says why");
}

/// Gives the first parts their earlier states again. One that refuses does not keep the others from theirs.
void roll_back(const CheckpointParts& parts, const std::vector<StateDict>& before, std::size_t count) {
  while (count-- > 0) {
    try {
      parts[count].load(before[count]);
    } catch (const std::exception&) {
      continue;  // the caller gets the error that stopped the load
    }
  }
}

}  // namespace

CheckpointPart::CheckpointPart(std::string name, Generator& generator) : name(std::move(name)) {
  save = [&generator] {
    return StateDict{{"seed", whole_entry(static_cast<int64_t>(generator.seed))},
                     {"counter", whole_entry(static_cast<int64_t>(generator.counter))}};
  };
  load = load_of_value("Generator", *this, generator, [](const StateDict& state) {
    return Generator{static_cast<std::uint64_t>(state.at("seed").item<int64_t>()),
                     static_cast<std::uint64_t>(state.at("counter").item<int64_t>())};
  });
}

CheckpointPart::CheckpointPart(std::string name, int64_t& count) : name(std::move(name)) {
  bind_number(*this, count, whole_entry);
}

CheckpointPart::CheckpointPart(std::string name, double& number) : name(std::move(name)) {
  bind_number(*this, number, real_entry);
}

SaveRequest save_request(const std::string& path, const CheckpointParts& parts, const SaveCheckpointOptions& options) {
  refuse_host_read(kSaveCall);
  SaveRequest request{path, entries_of(with_default_generator(kSaveCall, parts)), options.metadata, nullptr};
  for (const auto& [name, tensor] : request.entries) {
    if (is_modelled(tensor)) fail(kSaveCall, name, " has no values in a DryRun; leave the save out of it");
  }
  request.processes = options.group ? processes_of(kSaveCall, *options.group) : processes_holding(request.entries);
  if (options.group && !options.sharded) {
    fail(kSaveCall, "a group is named, and one file has only one writer; pass {.sharded = true} too");
  }
  for (const auto& entry : options.metadata) {
    if (!entry.first.starts_with("ferry.")) continue;
    fail(kSaveCall, "the metadata has the key ", entry.first, "; use one that does not start with \"ferry.\"");
  }
  request.metadata[kVersionKey] = kVersion;
  request.metadata.merge(same_bits_note(request.entries, options.group));
  return request;
}

void save_checkpoint(const std::string& path, const CheckpointParts& parts) { save_checkpoint(path, parts, {}); }

void save_checkpoint(const std::string& path, const CheckpointParts& parts, const SaveCheckpointOptions& options) {
  SaveRequest request = save_request(path, parts, options);
  const auto writer = options.sharded ? sharded_writer(request) : one_file_writer(std::move(request));
  writer->commit(failure_of([&] { writer->write(); }));
}

Metadata load_checkpoint_metadata(const std::string& path) {
  Metadata metadata = is_folder(path) ? files::ShardFolder("load_checkpoint_metadata", path).read_index().metadata
                                      : load_safetensors_metadata(path);
  check_version(path, metadata);
  return metadata;
}

void load_checkpoint(const std::string& path, const CheckpointParts& parts) { load_checkpoint(path, parts, {}); }

void load_checkpoint(const std::string& path, const CheckpointParts& parts, const LoadCheckpointOptions& options) {
  refuse_in_trace("load_checkpoint", "read a file; load it before the call");
  const NoGrad no_grad;
  const LeanWrites lean(options.lean);
  const CheckpointParts all = with_default_generator("load_checkpoint", parts);
  std::exception_ptr error;
  const comm::GroupState* processes =
      options.group ? processes_of("load_checkpoint", *options.group) : processes_holding(all, error);

  // A user-defined part cannot be staged, and may read the parts before it. So the parts up to the last such part load
  // one by one, and are restored if any throws. The rest, which is usually all of them, commit together.
  const std::size_t unstaged = all.rend() - std::find_if_not(all.rbegin(), all.rend(), is_staged);
  std::map<std::string, StateDict> saved;
  std::vector<StateDict> before;
  load_atomically("load_checkpoint", processes, [&]() -> Commit {
    if (error) std::rethrow_exception(error);
    saved = open_parts(path, all, options, processes);
    for (std::size_t i = 0; i < unstaged; ++i) before.push_back(host_copy(all[i].save()));
    return [] {};
  });
  std::size_t touched = 0;
  try {
    for (std::size_t i = 0; i < unstaged; ++i) {
      try {
        load_part(path, all[i], saved[all[i].name]);
      } catch (...) {
        error = std::current_exception();
      }
      touched = error && is_staged(all[i]) ? i : i + 1;
      share_error(processes, error);
    }
    load_atomically("load_checkpoint", processes, [&] {
      return stage_together([&] {
        for (std::size_t i = unstaged; i < all.size(); ++i) load_part(path, all[i], saved[all[i].name]);
      });
    });
  } catch (...) {
    saved.clear();  // frees memory for the rollback
    roll_back(all, before, touched);
    throw;
  }
}

}  // namespace ferry
