// The processes that run a program together, and the control messages between them.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace ferry::comm {

/// Jobs are never destroyed. One thread at a time communicates in each.
class Job {
 public:
  virtual ~Job() = default;

  virtual int process() const = 0;
  virtual int size() const = 0;

  /// Every one of `processes`, this among them, says something that is not empty, and each learns what all said.
  /// If one has exited, or is silent for the timeout, this throws in the name of `call`, as does every later use.
  virtual std::vector<std::string> exchange(std::string_view call, std::span<const int> processes,
                                            const std::string& said) = 0;

  /// Says, from any thread, that a peer is lost. This process will then not wait for the others when it exits.
  virtual void note_lost_peer() = 0;
};

/// The job of a host's communicator, by its Fortran handle, or without one of the launcher's processes.
Job& join_job(std::string_view call, std::optional<int> communicator);

}  // namespace ferry::comm
