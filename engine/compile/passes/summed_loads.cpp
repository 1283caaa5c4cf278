#include "engine/compile/passes/summed_loads.h"

namespace ferry::compiler {

SmallVector<StridedAccess, 2> summed_loads(const Instruction& instruction) {
  const Fusion* fusion = instruction.fusion();
  if (fusion == nullptr || fusion->stores.size() != 1 || fusion->stores[0].reduce) return {};
  const Fusion::Store& store = fusion->stores[0];
  const Fusion::Value* value = &fusion->values[store.value];
  const auto calls = [&](kernels::Function function) { return value->instruction.function == function; };
  if (store.access.dtype == bf16 ? calls(kernels::Function::as_bf16)
                                 : store.access.dtype == f16 && calls(kernels::Function::as_f16)) {
    value = &fusion->values[value->arguments()[0]];
  }
  const auto is_term = [&](const Fusion::Value& term) {
    return term.kind == Fusion::Value::Kind::load && term.access.index_map == store.access.index_map;
  };
  if (is_term(*value)) return {value->access};
  if (!calls(kernels::Function::add)) return {};
  const Fusion::Value &a = fusion->values[value->arguments()[0]], &b = fusion->values[value->arguments()[1]];
  if (!is_term(a) || !is_term(b)) return {};
  return {a.access, b.access};
}

}  // namespace ferry::compiler
