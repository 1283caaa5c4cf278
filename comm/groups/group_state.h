// What a Group handle points to. Each is made once and never destroyed.
#pragma once

#include <ferry/group.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace ferry::comm {

class Job;
class Transport;

struct Member {
  int process = 0;  // its number in the job
  Device device;

  bool operator==(const Member&) const = default;
};

// Without the attribute it would inherit the visibility of the public header that declares it.
struct __attribute__((visibility("hidden"))) detail::GroupState {
  std::vector<Member> members;  // by rank
  Job* job = nullptr;           // null if this process owns every rank
  std::vector<int> processes;   // those with a rank, ascending
  GroupOptions options;

  /// Each logical rank's number in the group that it was made for. So two subgroups are two, also on one device.
  std::vector<int> origins;

  std::vector<int> ranks;  // those that this process owns, and their devices
  std::vector<Device> devices;

  TransportKind kind = TransportKind::copies;
  std::string reason;
  std::unique_ptr<Transport> transport;

  std::uint64_t identity = 0;       // the same in every process, and unlike any other group's of the job
  std::uint64_t recorded = 0;       // how many of its collectives have gone on the tape
  std::uint64_t lineage = 0;        // of the sharded tensors that are being communicated
  mutable std::int64_t traced = 0;  // how many steps that use it have been traced

  /// The calls that have gone without an agreement since its last one.
  struct Deferred {
    int count = 0;
    std::uint64_t hash = 0;
  };
  mutable Deferred deferred;

  /// The ranks of a mesh that differ only along some axes, and which of this process's ranks of the mesh are among
  /// them.
  struct Line {
    Group group;
    std::vector<std::size_t> owned;
  };

  /// A group that stands for axes of a mesh has no job or transport of its own: its lines communicate.
  struct Axis {
    const ferry::detail::DeviceMesh* mesh;
    std::uint32_t axes;
    std::vector<Line> lines = {};  // those in which this process has a rank
  };
  std::optional<Axis> axis;

  GroupState();
  ~GroupState();

  int size() const { return static_cast<int>(members.size()); }
  bool owns(int rank) const;

  /// Whether its results must not depend on where its ranks lie. Its subgroups then promise that too.
  bool is_logical() const { return options.logical_ranks > 0; }

  static GroupState& of(const Group& group) { return *group.state_; }
  static Group handle(GroupState& state) { return Group(&state); }
  static Group intern(Job* job, std::vector<Member> members, GroupOptions options, std::vector<int> origins = {});
};

using detail::GroupState;

/// Where one of `runs` runs begins, when `count` things are laid out in them. Twice as many runs have all of the same
/// boundaries.
constexpr std::int64_t start_of_run(std::int64_t run, std::int64_t runs, std::int64_t count) {
  return (run * count + runs - 1) / runs;
}

/// The members of a group that has `logical_ranks` on these devices. With 0, the devices themselves.
std::vector<Member> lay_out_ranks(std::string_view call, std::vector<Member> devices, int logical_ranks);

/// The group itself, or for an axis of a mesh the line of this process. Throws if it has ranks in several.
Group own_line(std::string_view call, const Group& group);

}  // namespace ferry::comm
