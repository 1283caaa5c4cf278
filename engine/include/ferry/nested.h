// Finds the tensors in a value: in containers, optionals and tuples, to any depth. A struct joins in by a member
//
//   auto tie() { return std::tie(first, second); }
#pragma once

#include <ferry/tensor.h>

#include <tuple>
#include <type_traits>

namespace FERRY_PUBLIC ferry {
namespace detail {

template <class T>
concept TupleLike = requires {
  std::tuple_size<std::remove_const_t<T>>::value;
};

template <class T>
concept Tied = requires(std::remove_const_t<T>& value) {
  value.tie();
};

/// Calls `on_tensor` for each tensor, and `on_other` for each container's size and for all that it cannot look into.
template <class T, class OnTensor, class OnOther>
void visit_leaves(T& value, const OnTensor& on_tensor, const OnOther& on_other) {
  const auto visit_all = [&](auto&... parts) { (visit_leaves(parts, on_tensor, on_other), ...); };
  if constexpr (std::is_base_of_v<Tensor, T>) {
    on_tensor(value);
  } else if constexpr (Tied<T>) {
    std::apply(visit_all, const_cast<std::remove_const_t<T>&>(value).tie());
  } else if constexpr (TupleLike<T>) {
    std::apply(visit_all, value);
  } else if constexpr (requires { value.has_value(), *value; }) {
    on_other(value.has_value());
    if (value.has_value()) visit_all(*value);
  } else if constexpr (
      requires { value.begin(), value.size(); } && !requires { T::extent; }) {  // a span is not its own
    on_other(value.size());
    for (auto&& part : value) visit_all(part);
  } else {
    on_other(value);
  }
}

template <class T, class OnTensor>
void visit_tensors(T& value, const OnTensor& on_tensor) {
  visit_leaves(value, on_tensor, [](const auto& /*other*/) {});
}

/// Whether `visit_tensors` can find any in a value of this type.
template <class T>
constexpr bool holds_tensors() {
  if constexpr (Tied<T>) {
    return true;
  } else if constexpr (requires { typename T::value_type; }) {
    return holds_tensors<std::remove_const_t<typename T::value_type>>();
  } else if constexpr (TupleLike<T>) {
    return []<std::size_t... I>(std::index_sequence<I...>) {
      return (holds_tensors<std::tuple_element_t<I, T>>() || ...);
    }
    (std::make_index_sequence<std::tuple_size_v<T>>());
  } else {
    return std::is_base_of_v<Tensor, T>;
  }
}

}  // namespace detail
}  // namespace ferry
