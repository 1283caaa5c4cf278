// The passes. Each changes a program into one with the same effect, in time about linear in its length,
// and ends with `eliminate_dead_code` if it may have left any.
// To add one, write its file, declare it here, and give it a row in `kPipeline`.
#pragma once

#include <iosfwd>
#include <string_view>

#include "engine/compile/ir/program.h"

namespace ferry::compiler {

/// Lets a primitive write its result where a copy of it would go, and a scatter add to the term beside it.
void write_directly(Program& program);

/// Turns each formula into a fusion of its own.
void lower_formulas(Program& program);

/// Drops the instructions and stores whose results nothing reads.
void eliminate_dead_code(Program& program);

/// Drops a fusion that repeats one shortly before it.
void eliminate_common_subexpressions(Program& program);

/// Drops a tiny fusion or a check that repeats an earlier one, in a step that multiplies few rows.
void eliminate_tiny_repeats(Program& program);

/// Lets a weight gradient's matmul add to the sum of earlier ones.
void accumulate_in_matmuls(Program& program);

/// Joins fusions that pass values to one another, or read the same ones.
void fuse(Program& program);

/// Drops a cast that did not fuse, by letting the fusions before it store, or those after it load, the narrow dtype.
void fold_casts(Program& program);

/// Gives each value that a fusion overwrites a block of its own.
void split_live_ranges(Program& program);

/// Computes a value again where that moves no more bytes than loading it.
void rematerialize_cheap_values(Program& program);

/// Frees a value that is held over the peak of memory, if a later kernel reads all that it is made from anyway.
void rematerialize_activations(Program& program);

/// Holds a narrow term over the peak in place of a wide sum, such as every other one of a residual stream, if that
/// moves no more bytes.
void rematerialize_residuals(Program& program);

/// Leaves a gradient that an update has used as the narrow tensor and the factors that it is made of.
void defer_gradients(Program& program);

/// Lets an update that overwrites a carried cast wait for the fusion that the cast's last matmul may move into.
void delay_carried_casts(Program& program);

/// Makes one kernel of the matmuls of a few rows that share their left operand, and of the math around them.
void fuse_few_rows(Program& program);

/// Moves a matmul into the fusion that reads it first, where one kernel for both is quicker.
void fuse_matmuls(Program& program);

/// Shares the reductions of long columns among many thread blocks, and adds the kernel that finishes them.
void split_column_reductions(Program& program);

/// Makes one matmul of those that share an operand, or whose results are summed.
void merge_matmuls(Program& program);

/// Runs tiny fusions that wait for one another in one launch.
void fuse_tiny_chains(Program& program);

/// Lets a fusion write over an input that nothing reads later.
void reuse_buffers(Program& program);

/// Leaves a gap after each row of a temporary, where that gives a matmul aligned rows.
void align_rows(Program& program);

/// Starts each large fusion at the end of its input that was touched last, which is still in the cache.
void choose_directions(Program& program);

/// Runs small fusions that do not wait for one another in one launch, where the graph has no branches for them.
void fuse_horizontally(Program& program);

struct Pass {
  std::string_view name;
  void (*run)(Program&);
  bool keeps_bits = false;  // of a program whose reductions are all sealed
};

inline constexpr Pass kPipeline[] = {
    {"write_directly", write_directly},
    {"lower_formulas", lower_formulas, true},
    {"eliminate_common_subexpressions", eliminate_common_subexpressions, true},
    {"eliminate_tiny_repeats", eliminate_tiny_repeats},
    {"accumulate_in_matmuls", accumulate_in_matmuls},
    {"fuse", fuse, true},
    {"fold_casts", fold_casts},
    {"split_live_ranges", split_live_ranges},
    {"rematerialize_cheap_values", rematerialize_cheap_values},
    {"rematerialize_activations", rematerialize_activations},
    {"fuse", fuse},
    {"rematerialize_residuals", rematerialize_residuals},
    {"defer_gradients", defer_gradients},
    {"delay_carried_casts", delay_carried_casts},
    {"fuse_few_rows", fuse_few_rows},
    {"fuse_matmuls", fuse_matmuls},
    {"split_column_reductions", split_column_reductions},
    {"fuse", fuse},
    {"merge_matmuls", merge_matmuls},
    {"fuse_tiny_chains", fuse_tiny_chains, true},
    {"reuse_buffers", reuse_buffers, true},
    {"align_rows", align_rows},
    {"choose_directions", choose_directions, true},
    {"fuse_horizontally", fuse_horizontally, true},
};

/// Whether it uses a group that promises the same bits on any number of devices.
bool has_logical_ranks(const Program& program);

/// Runs the pipeline on each logical rank's instructions as if they were alone, and seals them. After that, only the
/// passes that keep bits may run.
void optimize_logical_ranks(Program& program);

/// Runs the pipeline, and prints to `log`, if there is one.
void optimize(Program& program, std::ostream* log);

/// Gives each block its offset in its device's arena. It runs last, and again once kernels' scratch memory is known.
void assign_buffers(Program& program);

/// In a graph with branches, an instruction may still be running while this many later ones start, unless they wait
/// for it. Its memory is not reused before that, since they would then have to wait.
inline constexpr int kOverlap = 10;

/// Instructions further apart than this are not joined for what they both read, so that work which the user asked to
/// have repeated in backward stays there.
inline constexpr int kNear = 64;

}  // namespace ferry::compiler
