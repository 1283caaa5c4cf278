#include "engine/compile/passes/passes.h"
#include "engine/ops/epilogue.h"

namespace ferry::compiler {

void match_epilogues(Program& program) {
  const Uses uses(program);
  for (int position = 0; position < std::ssize(program.steps); ++position) {
    Step& step = program.steps[position];
    const Touches& touches = uses.of_step[position];
    if (step.formula == nullptr || touches.reads.size() != 1 || touches.writes.size() != 1) continue;
    const int from = touches.reads[0], to = touches.writes[0];
    if (uses.writers[from].size() != 1 || uses.users[to].front() != position || program.blocks[to].captured ||
        program.blocks[to].given)
      continue;

    Step& producer = program.steps[uses.writers[from][0]];
    OpPointer joined = producer.op == nullptr ? nullptr : with_epilogue(*producer.op, *step.formula);
    if (joined == nullptr) continue;
    View activated = producer.outputs[0];
    const bool reads_all = step.fusion()->values[0].region == activated.region();
    activated.block = to;
    if (!reads_all || step.fusion()->stores[0].region != activated.region()) continue;
    producer.name += '+' + step.name;
    producer.op = std::move(joined);
    producer.outputs.push_back(activated);
    step.fusions.clear();
  }
}

}  // namespace ferry::compiler
