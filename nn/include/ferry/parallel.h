// Ways to spread a model over a group. docs/parallelism.md says which to pick. Data parallel training needs none of
// them: it is `model.to(group)` and `comm::shard(batch, group)`.
#pragma once

#include <ferry/module.h>
#include <ferry/sharding.h>

#include <concepts>
#include <cstdint>
#include <optional>
#include <tuple>
#include <type_traits>
#include <utility>

namespace ferry::nn {

/// Tensor parallelism: splits a parameter along `dim`, behind its handle. Ops then work on its pieces where they lie.
/// For a Linear's weight, dim 0 splits the output features and dim 1 the input features.
void split_parameter(const Tensor& parameter, const comm::Group& group, std::int64_t dim);

/// Moves `module` to `group` with each parameter split along dim 0, and so its gradient and optimizer state too. An op
/// on a split batch gathers the parameter for the time that it runs. One from `split_parameter` is left as it is.
void fully_shard(Module& module, const comm::Group& group);

struct MicroBatch {
  Operand total;  // how many samples, or tokens, count in all of the micro-batches together
  bool last;
};

/// Adds the gradients of one micro-batch's share of the mean loss, and returns that share without its history.
/// `summed_loss` is the sum over its samples. The gradients of replicated parameters are reduced only in the last.
Tensor accumulate_gradients(const Tensor& summed_loss, const MicroBatch& micro_batch);

namespace detail {

/// Applies `change` to the tensors in `value`: in tuples, optionals, maps and sequences, to any depth.
template <class Value, class Change>
void change_tensors(Value& value, const Change& change) {
  if constexpr (std::is_const_v<Value>) {
    return;  // the key of a map
  } else if constexpr (std::is_same_v<Value, Tensor>) {
    if (value.defined()) value = change(value);
  } else if constexpr (requires {
                         value.has_value();
                         *value;
                       }) {
    if (value.has_value()) change_tensors(*value, change);
  } else if constexpr (requires { std::tuple_size<Value>::value; }) {
    std::apply([&](auto&... parts) { (change_tensors(parts, change), ...); }, value);
  } else if constexpr (requires {
                         value.clear();
                         { *value.begin() } -> std::same_as<typename Value::value_type&>;
                       }) {
    for (auto& entry : value) change_tensors(entry, change);
  }
}

/// Whether `change_tensors` can find any in a value of this type.
template <class Value>
constexpr bool holds_tensors() {
  if constexpr (requires { typename Value::value_type; }) {
    return holds_tensors<std::remove_const_t<typename Value::value_type>>();
  } else if constexpr (requires { std::tuple_size<Value>::value; }) {
    return []<std::size_t... I>(std::index_sequence<I...>) {
      return (holds_tensors<std::tuple_element_t<I, Value>>() || ...);
    }
    (std::make_index_sequence<std::tuple_size_v<Value>>());
  } else {
    return std::is_same_v<Value, Tensor>;
  }
}

}  // namespace detail

struct DataParallelOptions {
  std::int64_t dim = 0;                      // the batch dim of the inputs; one that lacks it is replicated
  std::optional<Device> output_device = {};  // outputs stay on the group unless given
};

/// Runs a module, which may be one part of a larger model, on a batch that it splits over a group. It looks for tensors
/// in standard containers; those in other types are passed as they are, and join the group when an op meets them.
/// The module's members keep their names.
template <class Inner>
class DataParallel : public Module {
 public:
  DataParallel(Inner inner, const comm::Group& group, const DataParallelOptions& options = {})
      : module(std::move(inner)), group_(group), options_(options) {
    module.to(group);
  }

  template <class... Arguments>
  auto forward(Arguments&&... arguments) {
    auto result = module.forward(scattered(std::forward<Arguments>(arguments))...);
    if (options_.output_device)
      detail::change_tensors(result, [&](const Tensor& x) { return x.to(*options_.output_device); });
    return result;
  }

  template <class... Arguments>
  auto operator()(Arguments&&... arguments) {
    return forward(std::forward<Arguments>(arguments)...);
  }

  void list_members(Members& members) override { members.add("", module); }

  Inner module;

 private:
  template <class Argument>
  decltype(auto) scattered(Argument&& argument) const {
    if constexpr (detail::holds_tensors<std::remove_cvref_t<Argument>>()) {
      std::remove_cvref_t<Argument> copy = argument;
      detail::change_tensors(copy, [&](const Tensor& x) {
        const bool batched = options_.dim < x.dim() && options_.dim >= -x.dim();
        return batched ? comm::shard(x, group_, options_.dim) : comm::replicate(x, group_);
      });
      return copy;
    } else {
      return std::forward<Argument>(argument);
    }
  }

  comm::Group group_;
  DataParallelOptions options_;
};

}  // namespace ferry::nn
