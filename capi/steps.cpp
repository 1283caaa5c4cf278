// Compiled steps whose function is a C callback.
#include <ferry/compile.h>

#include "capi/binding.h"

struct ferry_step {
  ferry_function function;
  void* context;
  ferry::detail::StepCache cache;
};

namespace ferry::capi {
namespace {

using StepCache = detail::StepCache;
using ResultNames = std::vector<std::string>;

CompileOptions read_compile_options(Binder& binder) {
  CompileOptions options;
  auto cache_size = static_cast<std::int64_t>(options.cache_size);
  std::optional<std::int64_t> budget;
  binder.read_fields("cache_size, check, memory_budget", cache_size, options.check, budget);
  if (cache_size < 1) fail("ferry_compile", "cache_size is ", cache_size, "; a step needs room for at least 1 trace");
  if (budget && *budget < 0) fail("ferry_compile", "memory_budget is ", *budget, "; give it in bytes, or leave it out");
  options.memory_budget = budget;
  options.cache_size = static_cast<std::size_t>(cache_size);
  return options;
}

/// The function can read its inputs' names, so other names need another trace.
std::string names_as_key(const ferry_list& inputs) {
  std::string key;
  for (const std::string& name : inputs.names) key.append(name).push_back('\0');
  return key;
}

}  // namespace
}  // namespace ferry::capi

using namespace ferry;
using namespace ferry::capi;

ferry_status ferry_compile(ferry_function function, void* context, const ferry_arg* args, size_t count,
                           ferry_step** step) {
  return guarded(__func__, [&](Checks need) {
    ferry_step*& result = need(step, "step");
    if (function == nullptr) need.refuse_null("function");
    const Row row{need.call, "", Gives::nothing, [](Binder& writer) { read_compile_options(writer); }};
    Binder binder(row, need.array(args, count, "args"));
    const CompileOptions options = read_compile_options(binder);
    binder.is_ready();  // which throws if an argument is none of them
    result = new ferry_step{function, context, StepCache(options)};
  });
}

ferry_status ferry_step_call(ferry_step* step, const ferry_list* inputs, ferry_list** outputs) {
  ferry_status verdict = FERRY_OK;
  const ferry_status status = guarded(__func__, [&](Checks need) {
    ferry_step& own = need(step, "step");
    const ferry_list none;
    const ferry_list& given = inputs != nullptr ? *inputs : none;
    const auto call_back = [&](const std::vector<Tensor>& tensors) {
      ferry_list stand_ins(tensors), results;
      stand_ins.names = given.names;
      report(FERRY_OK, "");
      verdict = own.function(own.context, &stand_ins, &results);
      if (verdict != FERRY_OK) fail(need.call, "the function returned status ", verdict, ". ", ferry_last_error());
      return StepCache::Results{std::move(results.tensors), std::make_shared<ResultNames>(std::move(results.names))};
    };
    StepCache::Results results =
        StepCache::stands_aside() ? call_back(given.tensors)
                                  : own.cache.call({given.tensors, names_as_key(given)}, std::cref(call_back), nullptr);
    if (outputs == nullptr) return;
    auto list = std::make_unique<ferry_list>(std::move(results.tensors));
    list->names = *static_cast<const ResultNames*>(results.rest.get());
    *outputs = list.release();
  });
  return verdict != FERRY_OK ? verdict : status;
}

ferry_status ferry_step_traces(const ferry_step* step, size_t* traces) {
  return guarded(__func__, [&](Checks need) { need(traces, "traces") = need(step, "step").cache.traces(); });
}

void ferry_step_free(ferry_step* step) { delete step; }
