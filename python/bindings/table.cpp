// Calls the rows of the C API's table with Python's arguments. ../generate.py writes a typed function around each.
#include <algorithm>

#include "capi/binding.h"
#include "python/bindings/bindings.h"

namespace ferry::python {
namespace {

/// One argument, and what it points to.
class RowArgument {
 public:
  /// The result is valid while this stays where it is.
  ferry_arg convert(const capi::Row& row, nb::handle given) {
    if (given.is_none()) return ferry_arg_none();
    if (const Tensor* tensor = tensor_in(given)) return ferry_arg_tensor(&hold(ferry_tensor{*tensor}));
    if (nb::isinstance<nb::str>(given)) return text(row, given);
    if (const std::optional<Scalar> number = number_in(given)) {
      return number->dtype() == f64 ? ferry_arg_real(number->real())
                                    : ferry_arg_of(number->dtype() == boolean ? FERRY_ARG_BOOL : FERRY_ARG_INT,
                                                   number->whole(), 0, nullptr);
    }
    if (nb::isinstance<nb::tuple>(given) || nb::isinstance<nb::list>(given)) return sequence(row, given);
    if (nb::isinstance<comm::Group>(given)) return ferry_arg_group(&hold(ferry_group{nb::cast<comm::Group>(given)}));
    if (Place place; nb::try_cast(given, place))
      return ferry_arg_of(capi::kDeviceArgument, 0, 0, &hold(device_of(place)));
    if (nb::isinstance<nb::dict>(given)) return named_tensors(row, nb::borrow<nb::dict>(given));
    if (nb::hasattr(given, "__fspath__")) return text(row, given.attr("__fspath__")());
    if (!nb::hasattr(given, "__dlpack__") && nb::isinstance<nb::iterable>(given))
      return sequence(row, nb::tuple(given));
    refuse(row, given);
  }

 private:
  template <class T>
  T& hold(T value) {
    return held_.emplace<T>(std::move(value));
  }

  [[noreturn]] static void refuse(const capi::Row& row, nb::handle given) {
    const char* fix = nb::hasattr(given, "__dlpack__") && tensor_in(given) == nullptr
                          ? "convert it with ferry.from_dlpack or ferry.tensor"
                          : "pass tensors or numbers of at most 64 bits, and do not mix the two in a list";
    throw nb::type_error(concat(row.name, ": a value is of type ", nb::inst_name(given).c_str(), "; ", fix).c_str());
  }

  ferry_arg text(const capi::Row& row, nb::handle given) {
    const std::string& held = hold(nb::cast<std::string>(given));
    if (held.find('\0') != std::string::npos) fail(row.name, "a string holds a zero byte; leave that out");
    return ferry_arg_text(held.c_str());
  }

  /// Of tensors, of integers, or of numbers of which one at least is real.
  ferry_arg sequence(const capi::Row& row, nb::handle entries) {
    List tensors;
    Shape ints;
    std::vector<double> reals;
    for (const nb::handle entry : entries) {
      if (const Tensor* tensor = tensor_in(entry); (tensor != nullptr || entry.is_none()) && reals.empty()) {
        tensors.push_back(tensor != nullptr ? *tensor : Tensor());
        continue;
      }
      const std::optional<Scalar> number = number_in(entry);
      if (!number || !tensors.empty()) refuse(row, entry);
      reals.push_back(number->real());
      if (number->dtype() != f64) ints.push_back(number->whole());
    }
    if (!tensors.empty()) return ferry_arg_list(&hold(ferry_list(std::move(tensors))));
    const int64_t count = std::ssize(reals);
    if (ints.size() == reals.size()) return ferry_arg_ints(hold(std::move(ints)).data(), count);
    return ferry_arg_reals(hold(std::move(reals)).data(), count);
  }

  ferry_arg named_tensors(const capi::Row& row, const nb::dict& entries) {
    ferry_list& list = hold(ferry_list());
    for (const auto [name, value] : entries) {
      const Tensor* tensor = tensor_in(value);
      if (tensor == nullptr) refuse(row, value);
      list.names.emplace_back(nb::str(name).c_str());
      list.tensors.push_back(*tensor);
    }
    return ferry_arg_list(&list);
  }

  std::variant<std::monostate, ferry_tensor, ferry_list, ferry_group, Device, Shape, std::vector<double>, std::string>
      held_;
};

nb::object result_of(const capi::Row& row, capi::Binder& done) {
  const ferry_list& results = done.results;
  switch (row.gives) {
    case capi::Gives::nothing: return nb::none();
    case capi::Gives::tensor: return to_python(results.tensors[0]);
    case capi::Gives::optimizer: return nb::cast(std::move(done.optimizer));
    case capi::Gives::list: break;
  }
  return results.names.empty() ? nb::cast(results.tensors) : nb::cast(results.by_name(row.name));
}

nb::object call_row(const capi::Row& row, const nb::args& given) {
  std::vector<RowArgument> held(given.size());
  SmallVector<ferry_arg, 8> args;
  for (const nb::handle argument : given) args.push_back(held[args.size()].convert(row, argument));
  capi::Binder binder(row, {args.data(), args.size()});
  without_gil([&] { row.run(binder); });
  return result_of(row, binder);
}

}  // namespace

void bind_table(nb::module_& module) {
  module.def(
      "row",
      [](std::string_view name) {
        const auto row = std::ranges::find(capi::table(), name, &capi::Row::name);
        if (row == capi::table().end()) fail("row", "nothing is called \"", name, "\"; `signatures` lists the names");
        return nb::cpp_function([&row = *row](const nb::args& given) { return call_row(row, given); });
      },
      nb::sig("def row(name: str, /) -> typing.Any"), "A function that takes the row's arguments by position.");
  module.def("signatures", [] {
    std::vector<std::string> all;
    for (const capi::Row& row : capi::table()) all.push_back(capi::Binder::signature_of(row));
    return all;
  });
}

}  // namespace ferry::python
