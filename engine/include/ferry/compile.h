// compile(step) runs a training or inference step as fused kernels, on a GPU in one CUDA graph:
//
//   auto fast_step = compile([&](const Tensor& x, const Tensor& y) { ...; return loss; });
//   Tensor loss = fast_step(batch, labels);
//
// The step's C++ code runs only when it is traced, so the host values that it reads are fixed then. Pass a number as an
// argument to trace again when it changes, or as a tensor to change it for free. `compile(step, {.check = true})`
// throws where a step breaks this rule.
#pragma once

#include <ferry/nested.h>

#include <cstddef>
#include <functional>
#include <iosfwd>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <type_traits>
#include <typeinfo>
#include <utility>
#include <vector>

namespace FERRY_PUBLIC ferry {

struct CompileOptions {
  std::size_t cache_size = 8;   // how many traces are kept; the one that was used longest ago goes first
  std::ostream* log = nullptr;  // receives the program as it is traced, and after each pass that changes it
  bool check = false;           // traces again at each call, and throws at the first op that differs from the replay's

  /// The most bytes that a call may use on each device, with the weights, the optimizer's state and its arguments. The
  /// step recomputes what it must to fit, or throws OutOfMemory with the budget that it needs.
  std::optional<std::size_t> memory_budget = {};
};

/// The kernels of one call, run one at a time. It prints as a table.
struct Profile {
  struct Kernel {
    std::string name;
    Device device;
    double start_us = 0, duration_us = 0;
    std::size_t bytes = 0;  // each input and output once
  };
  std::vector<Kernel> kernels;

  /// An op that ran as simpler ops, which may take more time and memory, since its kernel does not take the inputs.
  struct Decomposition {
    std::string op, reason;
    std::size_t calls = 0;
  };
  std::vector<Decomposition> decompositions = {};

  /// Writes JSON for chrome://tracing or Perfetto.
  void save_chrome_trace(const std::string& path) const;
};

std::ostream& operator<<(std::ostream& out, const Profile& profile);

namespace detail {

/// The traces of one step.
class StepCache {
 public:
  struct Arguments {
    std::vector<Tensor> tensors;
    std::string rest;  // their types, and all that is not a tensor
  };

  struct Results {
    std::vector<Tensor> tensors;
    std::shared_ptr<const void> rest;       // what the step returned, without its tensors
    std::vector<long double> numbers = {};  // those in `rest`; only a trace gives them
  };

  using Step = std::function<Results(const std::vector<Tensor>&)>;

  explicit StepCache(const CompileOptions& options);
  ~StepCache();

  /// Whether the step must run as ordinary code: in another trace, in a recomputation, or in anomaly mode.
  static bool stands_aside();

  Results call(const Arguments& arguments, const Step& step, Profile* profile);
  std::size_t traces() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace detail

/// Copies share the step and its traces. Calls from several threads run one at a time.
template <class Step>
class Compiled {
 public:
  Compiled(Step step, const CompileOptions& options)
      : step_(std::make_shared<Step>(std::move(step))), cache_(std::make_shared<detail::StepCache>(options)) {}

  /// Has the effect of one call of the step. The tensors that it returns are the caller's own, without history.
  template <class... Arguments>
  auto operator()(const Arguments&... arguments) const {
    return call(nullptr, arguments...);
  }

  /// Likewise, but times each kernel. The first call of a trace also compiles and tunes, so profile a later one.
  template <class... Arguments>
  Profile profile(const Arguments&... arguments) const {
    Profile profile;
    call(&profile, arguments...);
    return profile;
  }

  /// How often the step has been traced and compiled. The traces of `check` do not count.
  std::size_t traces() const { return cache_->traces(); }

 private:
  using Cache = detail::StepCache;

  template <class T>
  static T with_tensors(T value, const std::vector<Tensor>& tensors) {
    auto next = tensors.begin();
    detail::visit_tensors(value, [&](Tensor& tensor) { tensor = *next++; });
    return value;
  }

  template <class... Arguments, class Result = std::decay_t<std::invoke_result_t<Step&, const Arguments&...>>>
  Result call(Profile* profile, const Arguments&... arguments) const {
    if (Cache::stands_aside()) return (*step_)(arguments...);

    Cache::Arguments flat{{}, typeid(std::tuple<Arguments...>).name()};
    [[maybe_unused]] const auto add_tensor = [&](const Tensor& tensor) { flat.tensors.push_back(tensor); };
    [[maybe_unused]] const auto add_number = [&]<class T>(const T& number) {
      static_assert(
          std::is_arithmetic_v<T> || std::is_enum_v<T>,
          "A compiled step takes tensors, numbers, and what ferry/nested.h can look into. Let it capture the rest.");
      flat.rest.append(reinterpret_cast<const char*>(&number), sizeof number);
    };
    (detail::visit_leaves(arguments, add_tensor, add_number), ...);

    const auto traced = [&](const std::vector<Tensor>& stand_ins) {
      const auto own = with_tensors(std::tuple<Arguments...>(arguments...), stand_ins);
      Cache::Results results;
      if constexpr (std::is_void_v<Result>) {
        std::apply(*step_, own);
      } else {
        const auto result = std::make_shared<Result>(std::apply(*step_, own));
        const auto take = [&](Tensor& tensor) { results.tensors.push_back(std::exchange(tensor, {})); };
        detail::visit_leaves(*result, take, [&]<class T>(const T& number) {
          static_assert(std::is_arithmetic_v<T> || std::is_enum_v<T>,
                        "A compiled step returns tensors, numbers, and what ferry/nested.h can look into.");
          results.numbers.push_back(static_cast<long double>(number));
        });
        results.rest = result;
      }
      return results;
    };
    const Cache::Results results = cache_->call(flat, std::cref(traced), profile);
    if constexpr (!std::is_void_v<Result>) {
      return with_tensors(*static_cast<const Result*>(results.rest.get()), results.tensors);
    }
  }

  std::shared_ptr<Step> step_;
  std::shared_ptr<Cache> cache_;
};

template <class Step>
[[nodiscard]] Compiled<Step> compile(Step step, const CompileOptions& options = {}) {
  return {std::move(step), options};
}

}  // namespace ferry
