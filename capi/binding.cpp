// Converts arguments, and holds the functions that take them.
#include "capi/binding.h"

#include <ferry/autograd.h>
#include <ferry/gradcheck.h>

#include <algorithm>
#include <charconv>
#include <utility>

namespace ferry::capi {
namespace {

constexpr std::size_t kMostArguments = 64;
constexpr std::array kKinds{"none",  "a bool", "an int",   "a real", "ints",
                            "reals", "text",   "a tensor", "a list", "a group"};
constexpr std::array kResults{"", " -> tensor", " -> list", " -> optimizer"};

/// Takes the first of "a, b, c".
std::string_view pop(std::string_view& list) {
  const std::string_view first = list.substr(0, list.find(','));
  list.remove_prefix(std::min(list.size(), first.size() + 2));
  return first;
}

template <class T>
const T& pointee(const ferry_arg& arg) {
  return *static_cast<const T*>(arg.pointer);
}

/// Such an op takes a size as PyTorch does: as a number, or as a list of one.
bool is_1d(const Row& row) { return std::string_view(row.name).ends_with("1d"); }

Scalar number_in(const ferry_arg& arg) {
  if (arg.kind == FERRY_ARG_REAL) return arg.real;
  return arg.kind == FERRY_ARG_BOOL ? Scalar(arg.integer != 0) : Scalar(arg.integer);
}

}  // namespace

Binder::Binder(const Row& row, std::span<const ferry_arg> args) : row_(row), args_(args), parameters_(row.parameters) {
  if (args.size() > kMostArguments) refuse(concat("there are ", args.size(), " arguments"));
  for (std::size_t i = 1; i < args.size(); ++i) {
    if (args[i].name == nullptr && args[i - 1].name != nullptr)
      refuse(concat("argument ", i, " has no name, and follows one that has"));
  }
}

std::string Binder::signature_of(const Row& row) {
  Binder writer(row, {});
  writer.signature_.emplace();
  row.run(writer);
  return concat(row.name, '(', *writer.signature_, ')', kResults[static_cast<int>(row.gives)]);
}

void Binder::refuse(const std::string& problem) const { fail(row_.name, problem, "; call ", signature_of(row_)); }

const ferry_arg* Binder::next(std::string_view type, std::initializer_list<int> kinds) {
  const bool is_field = !fields_.empty();
  const std::string_view parameter = pop(is_field ? fields_ : parameters_);
  name_ = parameter.substr(0, parameter.find('='));
  default_ = parameter.substr(std::min(parameter.size(), name_.size() + 1));
  const bool is_optional = is_field || name_ != parameter;
  const std::size_t position = position_++;
  if (signature_) {
    *signature_ += concat(position == 0 ? "" : ", ", name_, is_optional ? "?: " : ": ", type);
    return nullptr;
  }

  std::size_t at = position;
  if (at >= args_.size() || args_[at].name != nullptr) {
    const auto is_it = [&](const ferry_arg& arg) { return arg.name != nullptr && arg.name == name_; };
    at = std::find_if(args_.begin(), args_.end(), is_it) - args_.begin();
  }
  if (at < args_.size()) used_ |= std::uint64_t{1} << at;
  if (at == args_.size() || args_[at].kind == FERRY_ARG_NONE) {
    if (!is_optional && (at == args_.size() || type != "tensor")) refuse(concat('`', name_, "` is missing"));
    return nullptr;
  }
  if (type == "list" && args_[at].kind == FERRY_ARG_INTS && args_[at].integer == 0) return nullptr;  // Python's []
  const auto takes = [&](int kind) { return std::find(kinds.begin(), kinds.end(), kind) != kinds.end(); };
  const bool stands_in = args_[at].kind == FERRY_ARG_TENSOR && args_[at].pointer != nullptr &&
                         !takes(FERRY_ARG_TENSOR) && (type == "number" || type == "real" || type == "int");
  const ferry_arg& arg = stands_in ? *as_number(pointee<ferry_tensor>(args_[at]).value) : args_[at];
  if (!takes(arg.kind)) {
    const bool is_known = arg.kind > 0 && arg.kind < std::ssize(kKinds);
    if (arg.kind == kDeviceArgument) refuse(concat('`', name_, "` was given a device"));
    refuse(concat('`', name_, "` was given ", is_known ? kKinds[arg.kind] : concat("the unknown kind ", arg.kind)));
  }
  if (arg.pointer == nullptr && (arg.kind >= FERRY_ARG_TEXT || (arg.kind >= FERRY_ARG_INTS && arg.integer != 0))) {
    Checks(row_.name).refuse_null(std::string(name_).c_str());
  }
  return &arg;
}

const ferry_arg* Binder::as_number(const Tensor& tensor) {
  if (tensor.dim() > 0 || (tensor.requires_grad() && is_grad_enabled())) {
    refuse(concat('`', name_, "` was given a tensor, which must then be 0-d and need no gradient"));
  }
  number_ = is_floating(tensor.dtype()) ? ferry_arg_real(tensor.item()) : ferry_arg_int(tensor.item<std::int64_t>());
  return &number_;
}

/// Turns the signature's last "name?: type" into "name: type = text".
void Binder::show_default(std::string_view text) {
  const std::size_t mark = signature_->rfind(": ") - 1;
  if ((*signature_)[mark] == '?') signature_->erase(mark, 1).append(" = ").append(text);
}

bool Binder::is_ready() const {
  for (std::size_t i = 0; i < args_.size(); ++i) {
    if ((used_ >> i & 1U) != 0) continue;
    refuse(args_[i].name == nullptr ? concat("there are ", args_.size(), " arguments")
                                    : concat('`', args_[i].name, "` is not a parameter, or is given twice"));
  }
  return !signature_;
}

std::size_t Binder::length_of(const ferry_arg& arg, std::optional<int> wanted) const {
  if (arg.integer < 0 || arg.integer != wanted.value_or(arg.integer)) {
    refuse(concat('`', name_, "` has ", arg.integer, " values", wanted ? concat(" and not ", *wanted) : ""));
  }
  return arg.integer;
}

template <class Number>
void Binder::read_number(Number& value, std::string_view type, std::initializer_list<int> kinds) {
  const ferry_arg* arg = next(type, kinds);
  if (arg != nullptr && arg->kind == FERRY_ARG_INTS) {
    length_of(*arg, 1);
    value = static_cast<Number>(pointee<std::int64_t>(*arg));
  } else if (arg != nullptr) {
    value = arg->kind == FERRY_ARG_REAL ? static_cast<Number>(arg->real) : static_cast<Number>(arg->integer);
  } else if constexpr (std::is_same_v<Number, bool>) {
    if (!default_.empty()) value = default_ == "true";
  } else {
    std::from_chars(default_.begin(), default_.end(), value);
  }
  if (signature_) show_default(concat(std::boolalpha, value));
}

void Binder::read(bool& value) { read_number(value, "bool", {FERRY_ARG_BOOL}); }
void Binder::read(double& value) { read_number(value, "real", {FERRY_ARG_INT, FERRY_ARG_REAL}); }

void Binder::read(std::int64_t& value) {
  if (!is_1d(row_)) return read_number(value, "int", {FERRY_ARG_INT});
  read_number(value, "int", {FERRY_ARG_INT, FERRY_ARG_INTS});
}

void Binder::read(int& value) {
  std::int64_t wide = value;
  read(wide);
  if (!std::in_range<int>(wide)) refuse(concat('`', name_, "` is ", wide, ", which does not fit 32 bits"));
  value = static_cast<int>(wide);
}

void Binder::read(std::optional<std::int64_t>& value) {
  if (const ferry_arg* arg = next("int", {FERRY_ARG_INT})) value = arg->integer;
}

void Binder::read(std::optional<double>& value) {
  if (const ferry_arg* arg = next("real", {FERRY_ARG_INT, FERRY_ARG_REAL})) value = number_in(*arg).real();
}

void Binder::read(std::span<double> values) {
  if (const ferry_arg* arg = next("reals", {FERRY_ARG_INTS, FERRY_ARG_REALS})) {
    const std::size_t length = length_of(*arg, static_cast<int>(values.size()));
    const auto copy = [&](const auto* first) { std::copy_n(first, length, values.begin()); };
    arg->kind == FERRY_ARG_INTS ? copy(&pointee<std::int64_t>(*arg)) : copy(&pointee<double>(*arg));
  }
}

void Binder::read(Scalar& value) {
  const ferry_arg* arg = next("number", {FERRY_ARG_BOOL, FERRY_ARG_INT, FERRY_ARG_REAL});
  std::int64_t whole = 0;
  std::from_chars(default_.begin(), default_.end(), whole);
  value = arg != nullptr ? number_in(*arg) : Scalar(whole);
  if (signature_) show_default(concat(whole));
}

void Binder::read(NumberOrTensor& value) {
  const ferry_arg* arg = next("number", {FERRY_ARG_BOOL, FERRY_ARG_INT, FERRY_ARG_REAL, FERRY_ARG_TENSOR});
  if (arg == nullptr) return;
  if (arg->kind == FERRY_ARG_TENSOR) {
    value.tensor = pointee<ferry_tensor>(*arg).value;
  } else {
    value.number = number_in(*arg);
  }
}

void Binder::read(Shape& value) {
  if (const ferry_arg* arg = next("ints", {FERRY_ARG_INT, FERRY_ARG_INTS})) {
    const auto* first = static_cast<const std::int64_t*>(arg->pointer);
    value = arg->kind == FERRY_ARG_INT ? Shape{arg->integer} : Shape(first, first + length_of(*arg));
  }
}

void Binder::read(std::variant<std::int64_t, Shape>& value) {
  const ferry_arg* arg = next("int|ints", {FERRY_ARG_INT, FERRY_ARG_INTS, FERRY_ARG_TENSOR});
  if (arg == nullptr) return;
  if (arg->kind == FERRY_ARG_INT) {
    value = arg->integer;
  } else if (arg->kind == FERRY_ARG_INTS) {
    const auto* first = static_cast<const std::int64_t*>(arg->pointer);
    value = Shape(first, first + length_of(*arg));
  } else {
    const Tensor& given = pointee<ferry_tensor>(*arg).value;
    if (given.dim() > 1) refuse(concat('`', name_, "` was given a tensor of shape ", given.shape()));
    const std::vector<std::int64_t> all = checked_index(row_.name, given).to_vector<std::int64_t>();
    value = Shape(all.data(), all.data() + all.size());
    if (given.dim() == 0) value = all[0];
  }
}

void Binder::read(PlaneSize& value) {
  if (const ferry_arg* arg = next("ints", {FERRY_ARG_INT, FERRY_ARG_INTS})) {
    const auto* first = static_cast<const std::int64_t*>(arg->pointer);
    if (arg->kind == FERRY_ARG_INT) {
      value = arg->integer;
    } else {
      // One value serves every dim. The 1-d pools share their options with the 2-d ones, so they take it twice too.
      const bool is_one = arg->integer == 1 || (is_1d(row_) && !(arg->integer == 2 && first[0] == first[1]));
      const std::size_t length = length_of(*arg, is_one ? 1 : 2);
      value = PlaneSize(first[0], first[length - 1]);
    }
  }
  if (signature_ && value.has_value()) show_default(concat(value.height));
}

void Binder::read(std::string& value) {
  if (const ferry_arg* arg = next("text", {FERRY_ARG_TEXT})) value = &pointee<char>(*arg);
}

void Binder::read(std::optional<DType>& value) {
  if (const ferry_arg* arg = next("dtype", {FERRY_ARG_INT})) value = Checks(row_.name).dtype(arg->integer);
}

void Binder::read(std::optional<Device>& value) {
  if (const ferry_arg* arg = next("device", {FERRY_ARG_TEXT, FERRY_ARG_GROUP, kDeviceArgument})) {
    value = arg->kind == FERRY_ARG_TEXT    ? Device(&pointee<char>(*arg))
            : arg->kind == FERRY_ARG_GROUP ? Device(pointee<ferry_group>(*arg).value)
                                           : pointee<Device>(*arg);
  }
}

void Binder::read(std::optional<comm::Group>& value) {
  if (const ferry_arg* arg = next("group", {FERRY_ARG_GROUP})) value = pointee<ferry_group>(*arg).value;
}

void Binder::read(std::optional<Operand>& value) {
  if (const ferry_arg* arg = next("tensor|number", {FERRY_ARG_TENSOR, FERRY_ARG_BOOL, FERRY_ARG_INT, FERRY_ARG_REAL})) {
    value = arg->kind == FERRY_ARG_TENSOR ? Operand(pointee<ferry_tensor>(*arg).value) : Operand(number_in(*arg));
  }
}

void Binder::read(Tensor& value) {
  if (const ferry_arg* arg = next("tensor", {FERRY_ARG_TENSOR})) value = pointee<ferry_tensor>(*arg).value;
}

void Binder::read(std::vector<Tensor>& value) {
  if (const ferry_arg* arg = next("list", {FERRY_ARG_LIST, FERRY_ARG_TENSOR})) {
    value = arg->kind == FERRY_ARG_LIST ? pointee<ferry_list>(*arg).tensors
                                        : std::vector{pointee<ferry_tensor>(*arg).value};
  }
}

void Binder::read(StateDict& value) {
  if (const ferry_arg* arg = next("list", {FERRY_ARG_LIST})) value = pointee<ferry_list>(*arg).by_name(row_.name);
}

int Binder::choose(int initial, std::string_view names) {
  std::string type;
  for (std::string_view rest = names; signature_ && !rest.empty();) type += concat(type.empty() ? "" : "|", pop(rest));
  const ferry_arg* arg = next(type, {FERRY_ARG_TEXT});
  for (int index = 0; !names.empty(); ++index) {
    const std::string_view name = pop(names);
    if (arg == nullptr ? index != initial : name != &pointee<char>(*arg)) continue;
    if (signature_) show_default(name);
    return index;
  }
  refuse(concat('`', name_, "` is \"", &pointee<char>(*arg), '"'));
}

FERRY_FIELDS(GradcheckOptions, order, eps, atol, rtol)

namespace {

/// Runs the row of that name, if it gives one of `taken`.
Binder run(const Checks& need, const char* name, const ferry_arg* args, std::size_t count,
           std::initializer_list<Gives> taken) {
  constexpr std::array kWays{"gives nothing; use ferry_call with a null result",
                             "gives a tensor; use ferry_call with a place for it", "gives a list; use ferry_call_list",
                             "is an optimizer; use ferry_optimizer_new"};
  const std::string_view wanted = need.text(name, "name");
  const auto found = std::find_if(table().begin(), table().end(), [&](const Row& row) { return row.name == wanted; });
  if (found == table().end()) fail(need.call, "nothing is called \"", wanted, "\"; ferry_signatures lists the names");
  if (std::find(taken.begin(), taken.end(), found->gives) == taken.end()) {
    fail(need.call, wanted, ' ', kWays[static_cast<int>(found->gives)]);
  }
  Binder binder(*found, need.array(args, count, "args"));
  found->run(binder);
  return binder;
}

struct Signatures {
  Signatures() {
    for (const Row& row : table()) texts.push_back(Binder::signature_of(row));
    for (const std::string& text : texts) pointers.push_back(text.c_str());
  }

  std::vector<std::string> texts;
  std::vector<const char*> pointers;
};

GradcheckOptions gradcheck_options(std::span<const ferry_arg> args) {
  const Row row{"ferry_gradcheck", "", Gives::nothing, [](Binder& writer) { Argument<GradcheckOptions>{writer}; }};
  Binder binder(row, args);
  Argument<GradcheckOptions> options(binder);
  binder.is_ready();  // which throws if an argument is none of them
  return options.get();
}

}  // namespace
}  // namespace ferry::capi

using namespace ferry;
using namespace ferry::capi;

ferry_status ferry_call(const char* op, const ferry_arg* args, size_t count, ferry_tensor** result) {
  return guarded(__func__, [&](Checks need) {
    const Binder done = run(need, op, args, count, {result == nullptr ? Gives::nothing : Gives::tensor});
    if (result != nullptr) *result = handle_of(done.results.tensors[0]);
  });
}

ferry_status ferry_call_list(const char* op, const ferry_arg* args, size_t count, ferry_list** results) {
  return guarded(__func__, [&](Checks need) {
    ferry_list*& result = need(results, "results");
    result = new ferry_list(run(need, op, args, count, {Gives::tensor, Gives::list}).results);
  });
}

ferry_status ferry_optimizer_new(const char* name, const ferry_arg* args, size_t count, ferry_optimizer** optimizer) {
  return guarded(__func__, [&](Checks need) {
    ferry_optimizer*& result = need(optimizer, "optimizer");
    result = new ferry_optimizer{run(need, name, args, count, {Gives::optimizer}).optimizer};
  });
}

ferry_status ferry_signatures(const char* const** signatures, size_t* count) {
  return guarded(__func__, [&](Checks need) {
    static const Signatures& all = immortal<Signatures>();
    size_t& size = need(count, "count");
    need(signatures, "signatures") = all.pointers.data();
    size = all.pointers.size();
  });
}

ferry_status ferry_gradcheck(ferry_function function, void* context, const ferry_list* inputs, const ferry_arg* args,
                             size_t count) {
  ferry_status verdict = FERRY_OK;
  const ferry_status status = guarded(__func__, [&](Checks need) {
    if (function == nullptr) need.refuse_null("function");
    const auto call_back = [&](const std::vector<Tensor>& tensors) {
      ferry_list given(tensors), outputs;
      given.names = inputs->names;
      report(FERRY_OK, "");
      verdict = function(context, &given, &outputs);
      if (verdict != FERRY_OK) fail(need.call, "the function returned status ", verdict, ". ", ferry_last_error());
      if (outputs.tensors.empty()) fail(need.call, "the function gave no output; add each with ferry_list_append");
      return outputs.tensors;
    };
    const GradcheckReport found =
        gradcheck(call_back, need(inputs, "inputs").tensors, gradcheck_options(need.array(args, count, "args")));
    if (!found.ok) verdict = report(FERRY_CHECK_FAILED, concat(found));
  });
  return verdict != FERRY_OK ? verdict : status;
}
