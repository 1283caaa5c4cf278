// Calls a C++ function with C's arguments. The function's own type says how each is converted, and its row in the
// table adds only what C++ does not keep: the parameters' names and defaults.
#pragma once

#include <ferry/ops.h>
#include <ferry/plane_size.h>
#include <ferry/random.h>
#include <ferry/sorting.h>

#include <array>
#include <optional>
#include <type_traits>
#include <variant>

#include "capi/boundary.h"

namespace ferry::capi {

class Binder;

enum class Gives { nothing, tensor, list, optimizer };

struct Row {
  const char* name;

  /// "x, dim=, keepdim=false". After an `=` with nothing behind it, the default is the type's own. An options struct
  /// and a generator are left out: the first adds its fields, and the second is the thread's default.
  const char* parameters;

  Gives gives;
  void (*run)(Binder& binder);
};

std::span<const Row> table();

/// A kind of argument that only C++ can make: `pointer` is a Device. That of a mesh has no name to go by.
inline constexpr int kDeviceArgument = 1 << 16;

/// A number, or a 0-d tensor that is to stay one, so that it gets a gradient.
struct NumberOrTensor {
  Scalar number;
  Tensor tensor;
};

/// Matches arguments with a row's parameters, one after the other. Made without arguments, it writes the signature.
class Binder {
 public:
  Binder(const Row& row, std::span<const ferry_arg> args);
  static std::string signature_of(const Row& row);

  void read(bool& value);
  void read(int& value);
  void read(std::int64_t& value);
  void read(std::optional<std::int64_t>& value);
  void read(double& value);
  void read(std::optional<double>& value);
  void read(std::span<double> values);
  void read(Scalar& value);
  void read(NumberOrTensor& value);
  void read(Shape& value);
  void read(std::variant<std::int64_t, Shape>& value);
  void read(Dims& value) { read(value.list); }
  void read(PlaneSize& value);
  void read(std::string& value);
  void read(std::optional<DType>& value);
  void read(std::optional<Device>& value);
  void read(std::optional<comm::Group>& value);
  void read(std::optional<Operand>& value);
  void read(Tensor& value);
  void read(std::vector<Tensor>& value);
  void read(StateDict& value);

  /// An enum is given by name. `names` lists them in its order: "mean, sum".
  template <class Enum>
  void read_choice(Enum& value, std::string_view names) {
    value = static_cast<Enum>(choose(static_cast<int>(value), names));
  }

  /// The fields of an options struct, whose present values are their defaults.
  template <class... Fields>
  void read_fields(std::string_view names, Fields&... fields);

  /// Whether to call the function, now that all of its parameters have been read. Throws if arguments are left over.
  bool is_ready() const;

  ferry_list results;
  std::unique_ptr<optim::Optimizer> optimizer;

 private:
  /// The argument for the next parameter, which has one of `kinds`, or null for the default.
  const ferry_arg* next(std::string_view type, std::initializer_list<int> kinds);

  /// A 0-d tensor that is given for a number, as that number. It is valid until the next one is read.
  const ferry_arg* as_number(const Tensor& tensor);

  template <class Number>
  void read_number(Number& value, std::string_view type, std::initializer_list<int> kinds);
  int choose(int initial, std::string_view names);
  void show_default(std::string_view text);
  std::size_t length_of(const ferry_arg& arg, std::optional<int> wanted = {}) const;
  [[noreturn]] void refuse(const std::string& problem) const;

  const Row& row_;
  std::span<const ferry_arg> args_;
  std::string_view parameters_, fields_ = {};  // those yet to come
  std::string_view name_ = {}, default_ = {};  // of the current one
  std::size_t position_ = 0;
  std::uint64_t used_ = 0;  // a bit for each argument
  ferry_arg number_ = {};
  std::optional<std::string> signature_;
};

/// Enums and options structs overload this.
template <class T>
void read_any(Binder& binder, T& value) {
  binder.read(value);
}

template <class... Fields>
void Binder::read_fields(std::string_view names, Fields&... fields) {
  fields_ = names;
  (read_any(*this, fields), ...);
}

/// Holds the argument for a parameter of type `T`.
template <class T>
struct Argument {
  T value{};

  explicit Argument(Binder& binder) { read_any(binder, value); }
  T& get() { return value; }
};

/// A type that has no value of its own to start from. Its parameter has no default, so the argument is there.
template <class T>
requires std::is_same_v<T, Operand> || std::is_same_v<T, comm::Group>
struct Argument<T> : Argument<std::optional<T>> {
  using Argument<std::optional<T>>::Argument;
  T& get() { return *this->value; }
};

template <>
struct Argument<Generator> {
  explicit Argument(Binder& /*binder*/) {}
  static Generator& get() { return default_generator(); }
};

inline void keep(Binder& binder, Tensor&& result) { binder.results.tensors.push_back(std::move(result)); }
inline void keep(Binder& binder, std::vector<Tensor>&& results) { binder.results.tensors = std::move(results); }
inline void keep(Binder& binder, Sorted&& sorted) { binder.results.tensors = {sorted.values, sorted.indices}; }
inline void keep(Binder& binder, StateDict&& state) { binder.results = ferry_list(state); }
inline void keep(Binder& binder, std::unique_ptr<optim::Optimizer>&& made) { binder.optimizer = std::move(made); }

/// A function that returns a reference has changed its argument in place.
template <class Result>
inline constexpr Gives kGives = std::is_void_v<Result> || std::is_reference_v<Result>       ? Gives::nothing
                                : std::is_same_v<Result, Tensor>                            ? Gives::tensor
                                : std::is_same_v<Result, std::unique_ptr<optim::Optimizer>> ? Gives::optimizer
                                                                                            : Gives::list;

/// One copy serves all functions of a type.
template <class Result, class... Parameters>
[[gnu::noinline]] void invoke(Binder& binder, Result (*function)(Parameters...)) {
  // Braces make the arguments in order.
  struct Caller {
    Caller(Binder& binder, Result (*function)(Parameters...), Argument<std::decay_t<Parameters>>&&... arguments) {
      if (!binder.is_ready()) return;
      if constexpr (kGives<Result> == Gives::nothing) {
        function(arguments.get()...);
      } else {
        keep(binder, function(arguments.get()...));
      }
    }
  };
  [[maybe_unused]] const Caller caller{binder, function, Argument<std::decay_t<Parameters>>(binder)...};
}

template <class Result, class... Parameters>
constexpr Gives gives_of(Result (* /*function*/)(Parameters...)) {
  return kGives<Result>;
}

template <auto Function>
constexpr Row row(const char* name, const char* parameters) {
  return {name, parameters, gives_of(Function), [](Binder& binder) { invoke(binder, Function); }};
}

}  // namespace ferry::capi

// The names are looked up in the struct, and the structured binding does not compile if one is left out.
#define FERRY_FIELDS(Options, ...)                                             \
  inline void read_any(Binder& binder, Options& options) {                     \
    struct Fields : Options {                                                  \
      void read(Binder& from) { from.read_fields(#__VA_ARGS__, __VA_ARGS__); } \
    } fields{options};                                                         \
    fields.read(binder);                                                       \
    [[maybe_unused]] auto& [__VA_ARGS__] = (options = fields);                 \
  }

#define FERRY_CHOICES(Enum, ...) \
  inline void read_any(Binder& binder, Enum& value) { binder.read_choice(value, #__VA_ARGS__); }
