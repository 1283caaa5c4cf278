#include "kernels/ir/fusion.h"

#include <algorithm>
#include <bit>

namespace ferry::kernels {

using Kind = Fusion::Value::Kind;

std::span<int> Fusion::Value::arguments() {
  const int arity = kind == Kind::call ? arity_of(instruction.function) : static_cast<int>(kind == Kind::reduce);
  return std::span(instruction.arguments).first(arity);
}

bool Fusion::Value::operator==(const Value& other) const {
  const auto bits = [](double number) { return std::bit_cast<std::uint64_t>(number); };  // -0 is not 0; NaN is NaN
  return kind == other.kind && access.block == other.access.block &&
         instruction.function == other.instruction.function && instruction.arguments == other.instruction.arguments &&
         bits(instruction.constant) == bits(other.instruction.constant) && reduce == other.reduce &&
         draw == other.draw && divisor == other.divisor && access == other.access;
}

int Fusion::add(const Value& value) {
  const auto known = static_cast<std::size_t>(std::find(values.begin(), values.end(), value) - values.begin());
  if (known == values.size()) values.push_back(value);
  return static_cast<int>(known);
}

int Fusion::constant(double number) { return add({.instruction = {.constant = number}}); }

int Fusion::call(Function function, std::initializer_list<int> arguments) {
  Value value{.instruction = {function}};
  std::copy(arguments.begin(), arguments.end(), value.instruction.arguments.begin());
  return add(value);
}

int Fusion::rounded(int value, DType dtype) {
  const Value& given = values[value];
  if (given.kind == Kind::load && given.access.dtype == dtype) return value;
  if (dtype == boolean) return call(Function::ne, {value, constant(0)});
  if (compute == i64 || (dtype != bf16 && dtype != f16)) return value;
  const Function rounding = dtype == bf16 ? Function::as_bf16 : Function::as_f16;
  return given.instruction.function == rounding ? value : call(rounding, {value});
}

bool Fusion::is_exact(const Store& store) const {
  const DType dtype = store.access.dtype;
  if (store.reduce || is_float8(dtype)) return false;  // `rounded` has no function for 8 bits
  return dtype == compute || dtype == boolean || (compute != i64 && is_floating(dtype) && dtype != f32);
}

void Fusion::prune() {
  std::vector<bool> needed(values.size(), false);
  for (const Store& store : stores) needed[store.value] = true;
  for (std::size_t i = values.size(); i-- > 0;) {
    for (const int argument : values[i].arguments()) needed[argument] = needed[argument] || needed[i];
  }
  std::vector<int> renumbered(values.size());
  int kept = 0;
  for (int i = 0; i < std::ssize(values); ++i) {
    if (!needed[i]) continue;
    for (int& argument : values[i].arguments()) argument = renumbered[argument];
    if (kept < i) values[kept] = std::move(values[i]);
    renumbered[i] = kept++;
  }
  values.resize(kept);
  for (Store& store : stores) store.value = renumbered[store.value];
  if (std::ranges::find(values, Kind::matmul, &Value::kind) == values.end()) matmul = std::nullopt;
  if (!needs_whole_rows() && !reduces_columns() && !matmul) columns = 0;
}

bool Fusion::multiplies(int block) const {
  return matmul && (matmul->left.block == block || matmul->right.block == block || matmul->bias.block == block);
}

bool Fusion::reduces_rows() const {
  return std::any_of(values.begin(), values.end(), [](const Value& value) { return value.kind == Kind::reduce; });
}

bool Fusion::reduces_columns() const {
  return std::any_of(stores.begin(), stores.end(), [](const Store& store) { return store.reduce.has_value(); });
}

bool Fusion::needs_whole_rows() const {
  return reduces_rows() ||
         std::any_of(stores.begin(), stores.end(), [&](const Store& store) { return is_per_row(store.access); });
}

std::optional<Shape> Fusion::sizes() const {
  std::vector<const IndexMap*> index_maps;
  for (const Value& value : values) index_maps.push_back(&value.access.index_map);
  for (const Store& store : stores) index_maps.push_back(&store.access.index_map);
  return common_sizes(index_maps, std::max<int64_t>(columns, 1));
}

std::size_t Fusion::code_size() const {
  const auto is_reduction = [](const Value& value) { return value.kind == Kind::reduce; };
  return values.size() * (1 + std::count_if(values.begin(), values.end(), is_reduction));
}

std::size_t Fusion::bytes() const {
  std::size_t total = 0;
  for (const Value& value : values) total += value.kind == Kind::load ? value.access.bytes() : 0;
  for (const Store& store : stores) total += store.access.bytes() * (store.reduce ? chunks : 1);
  if (matmul) total += (count / columns + columns) * matmul->terms * itemsize(matmul->dtype);
  return total;
}

bool conflict(const Fusion& a, const Fusion& b) {
  const auto disturbs = [](const Fusion& writer, const Fusion& other) {
    return std::any_of(writer.stores.begin(), writer.stores.end(), [&](const Fusion::Store& store) {
      const auto touches = [&](const auto& use) { return use.access.block == store.access.block; };
      return std::any_of(other.values.begin(), other.values.end(), touches) ||
             std::any_of(other.stores.begin(), other.stores.end(), touches);
    });
  };
  return disturbs(a, b) || disturbs(b, a);
}

bool is_chain(const Bundle& bundle) {
  for (auto part = bundle.begin(); part != bundle.end(); ++part) {
    if (std::any_of(bundle.begin(), part, [&](const Fusion& earlier) { return conflict(earlier, *part); })) return true;
  }
  return false;
}

}  // namespace ferry::kernels
