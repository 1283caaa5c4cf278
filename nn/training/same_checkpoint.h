// Each process reads only its shares of a checkpoint, so those that open different ones would load a blend of them.
#pragma once

#include <ferry/files.h>

#include <string>

#include "comm/groups/group_state.h"

namespace ferry {

/// Throws in all of the processes unless their `entries`, which are still in their files, have the same names, dtypes
/// and shapes, and the same values in a sample. Copies of one checkpoint pass, under any paths.
void check_same_checkpoint(const std::string& path, const StateDict& entries, const comm::GroupState& processes);

}  // namespace ferry
