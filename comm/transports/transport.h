// A transport moves the data of a group's collectives. To add one:
//
//   1. Put its file in this folder. If it can only send and receive bytes, derive from `MessageTransport` and implement
//      `name` and `transfer`, as mpi.cpp does. If it addresses all ranks' memory, implement `run`, as copies.cpp does.
//   2. Declare its `make_` function below, add a value at the end of `TransportKind` (<ferry/group.h>), and pick it in
//      `choose_transport` and `set_transport` (comm/groups/group.cpp).
//   3. If its library is optional, add a `<name>_absent.cpp` and list both in comm/CMakeLists.txt, as for NCCL.
//   4. Add a group that uses it to tests/support/groups.cpp, which runs every GROUP_TEST on it.
//
// Checking arguments, agreement between processes, and autograd all happen above the transport.
#pragma once

#include <memory>
#include <string>

#include "comm/collectives/pattern.h"
#include "comm/groups/group_state.h"
#include "engine/dispatch/collective_op.h"
#include "kernels/support/library.h"

namespace ferry::comm {

class Transport {
 public:
  virtual ~Transport() = default;

  /// "NCCL 2.28.9".
  virtual std::string name() const = 0;

  /// If not, the group's collectives run as their decompositions into `.to`.
  virtual bool is_usable() const { return true; }

  /// If not, results must be row-major.
  virtual bool writes_any_layout() const { return false; }

  /// Queues a collective on the communication streams, inside `run_fenced`. There is one input for each source, and one
  /// output for each target, that this process owns. The caller guarantees that all processes run the same pattern.
  virtual void run(const Pattern& pattern, Inputs inputs, Outputs outputs) = 0;

  /// Several collectives of one kind, from all ranks to all, whose dense tensors follow one another. A transport
  /// overrides it if they can share a launch or their fences.
  virtual void run_together(std::span<const Pattern> patterns, Inputs inputs, Outputs outputs) {
    const std::size_t owned = inputs.size() / patterns.size();
    for (std::size_t i = 0; i < patterns.size(); ++i)
      run(patterns[i], inputs.subspan(i * owned, owned), outputs.subspan(i * owned, owned));
  }

  /// Whether `run` can go into a GPU's graph (recording.h). All processes must get the same answer.
  virtual bool can_be_recorded() const { return false; }

  /// The graph holds some of its collectives. It may be told of one graph several times.
  virtual void note_graph(const std::shared_ptr<CollectiveGraph>& /*graph*/) {}

  /// The stream that records the calling thread's collective into a graph, or null.
  static inline thread_local constinit kernels::Stream* recorder = nullptr;
};

std::unique_ptr<Transport> make_copies(const GroupState& group);

/// For a group of the calling thread's dry run.
std::unique_ptr<Transport> make_modelled(const GroupState& group);

/// For logical ranks, over the transport of the group of their `devices`. `homes` has each one's rank in that group.
std::unique_ptr<Transport> make_logical(const GroupState& devices, std::vector<int> homes);

/// These throw, with the reason, if their library is missing or cannot serve the group.
std::unique_ptr<Transport> make_nccl(const GroupState& group);
std::unique_ptr<Transport> make_mpi(const GroupState& group);
kernels::Release nccl_release();
kernels::Release mpi_release();

/// Whether no two of the devices are one GPU under two names.
bool are_distinct_gpus(const std::vector<Device>& devices);

}  // namespace ferry::comm
