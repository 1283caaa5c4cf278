#include "nn/support/atomic_load.h"

#include "comm/groups/agreement.h"
#include "comm/sharding/between_meshes.h"
#include "engine/dispatch/stages/trace.h"
#include "engine/tensor/staged_writes.h"

namespace ferry {
namespace {

thread_local std::vector<Commit>* held_commits = nullptr;

void tell_others(std::string_view call, const comm::GroupState& processes, const std::exception& error) {
  try {
    comm::fail_together(call, processes, Error(error.what()));
  } catch (const Error&) {
    return;  // it repeats `error`, without its type
  }
}

}  // namespace

const comm::GroupState* processes_behind(const Tensor& tensor) {
  if (!tensor.defined() || !tensor.device().is_group()) return nullptr;
  const comm::GroupState& group = comm::GroupMesh::of(tensor).state();
  return group.job != nullptr ? &group : nullptr;
}

const comm::GroupState* processes_behind(const std::vector<Tensor>& tensors) {
  const std::optional<comm::Group> all = comm::group_spanning(tensors);
  const comm::GroupState* group = all ? &comm::GroupState::of(*all) : nullptr;
  for (std::size_t i = 0; i < tensors.size() && group == nullptr; ++i) group = processes_behind(tensors[i]);
  return group != nullptr && group->job != nullptr && !group->ranks.empty() ? group : nullptr;
}

int place_among(const comm::GroupState* processes) {
  return processes == nullptr ? 0 : static_cast<int>(comm::process_index(*processes, processes->ranks.front()));
}

std::exception_ptr failure_of(const std::function<void()>& step) {
  try {
    step();
  } catch (...) {
    return std::current_exception();
  }
  return nullptr;
}

void share_failure(std::string_view call, const comm::GroupState* processes, const std::exception_ptr& failure) {
  try {
    if (failure) std::rethrow_exception(failure);
  } catch (const comm::SharedFailure&) {
    throw;
  } catch (const std::exception& error) {
    if (processes != nullptr) tell_others(call, *processes, error);
    throw;
  }
  if (processes != nullptr) comm::agree(call, *processes, {.call = std::string(call)});
}

void load_atomically(std::string_view call, const comm::GroupState* processes, const std::function<Commit()>& stage) {
  if (held_commits != nullptr) return held_commits->push_back(stage());
  if (processes == nullptr || Trace::active() != nullptr) return stage()();
  Commit commit;
  run_together(call, processes, [&] { commit = stage(); });
  LeanWrites::are_active() ? run_together(call, processes, commit) : commit();
}

Commit stage_together(const std::function<void()>& loads) {
  std::vector<Commit> commits;
  const Scoped held(held_commits, &commits);
  loads();
  return [commits = std::move(commits)] {
    for (const Commit& commit : commits) commit();
  };
}

}  // namespace ferry
