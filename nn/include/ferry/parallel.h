// Ways to spread a model over a group. docs/parallelism.md says which to pick. Data parallel training needs none of
// them: it is `model.to(group)` and `comm::shard(batch, group)`.
#pragma once

#include <ferry/module.h>
#include <ferry/nested.h>
#include <ferry/sharding.h>

#include <cstdint>
#include <optional>
#include <type_traits>
#include <utility>

namespace FERRY_PUBLIC ferry {
namespace nn {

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

struct DataParallelOptions {
  std::int64_t dim = 0;                      // the batch dim of the inputs; one that lacks it is replicated
  std::optional<Device> output_device = {};  // outputs stay on the group unless given
};

/// Runs a module, which may be one part of a larger model, on a batch that it splits over a group. It looks for tensors
/// as ferry/nested.h says; those in other types are passed as they are, and join the group when an op meets them.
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
    bool any = false, batched = false;
    const auto look = [&](const Tensor& x) {
      any = any || x.defined();
      batched = batched || has_batch_dim(x);
    };
    (detail::visit_tensors(arguments, look), ...);
    if (any && !batched) {
      throw Error("DataParallel: no input has the batch dim " + std::to_string(options_.dim) + "; set .dim to theirs");
    }
    auto result = module.forward(scattered(std::forward<Arguments>(arguments))...);
    if (!options_.output_device) return result;
    if (!detail::holds_tensors<decltype(result)>()) {
      throw Error(
          "DataParallel: output_device is given, but no tensor can be found in the result; give its struct a tie()");
    }
    detail::visit_tensors(result, [&](Tensor& x) { x = x.defined() ? x.to(*options_.output_device) : x; });
    return result;
  }

  template <class... Arguments>
  auto operator()(Arguments&&... arguments) {
    return forward(std::forward<Arguments>(arguments)...);
  }

  void list_members(Members& members) override { members.add("", module); }

  Inner module;

 private:
  bool has_batch_dim(const Tensor& x) const {
    return x.defined() && options_.dim < x.dim() && options_.dim >= -x.dim();
  }

  template <class Argument>
  decltype(auto) scattered(Argument&& argument) const {
    if constexpr (detail::holds_tensors<std::remove_cvref_t<Argument>>()) {
      std::remove_cvref_t<Argument> copy = argument;
      detail::visit_tensors(copy, [&](Tensor& x) {
        if (x.defined()) x = has_batch_dim(x) ? comm::shard(x, group_, options_.dim) : comm::replicate(x, group_);
      });
      return copy;
    } else {
      return std::forward<Argument>(argument);
    }
  }

  comm::Group group_;
  DataParallelOptions options_;
};

}  // namespace nn
}  // namespace ferry
