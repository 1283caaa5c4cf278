// Arithmetic is nearly free beside memory, so it is often cheaper to recompute a value than to load it. That is
// how a ReLU's backward finds its mask from the input of the batch norm before it.
#include <algorithm>
#include <map>
#include <set>

#include "engine/compile/passes/passes.h"

namespace ferry::compiler {
namespace {

using Value = Fusion::Value;
using Store = Fusion::Store;

constexpr std::size_t kLongestRecipe = 48;

/// Smaller values are not made again to save memory. One device may hold a value for each of many logical ranks.
std::size_t least_activation(const Program& program) {
  return std::size_t{has_logical_ranks(program) ? 4U : 16U} << 20;
}

/// The cheapest way for the fusion `host` to make a value of the earlier fusion `source`, at `position`.
class Recipe {
 public:
  Recipe(const Program& program, const Uses& uses, int source, int value, int host, int position)
      : source_(*program.instructions[source].fusion()), host_(*program.instructions[host].fusion()), value_(value) {
    const auto survives = [&](const StridedAccess& access, int from) {
      return !uses.is_written(access.block, from, position);
    };
    for (int i = 0; i <= value; ++i) {
      const Value& made = source_.values[i];
      Way way = computed(i);
      std::optional<StridedAccess> stored;
      if (made.kind == Value::Kind::load && survives(made.access, source)) stored = made.access;
      for (const Store& store : source_.stores) {
        if (store.value == i && i != value && source_.is_exact(store) && survives(store.access, source + 1)) {
          stored = stored.value_or(store.access);
        }
      }
      loads_.push_back(stored);
      if (stored && (!way.possible || bytes_of({i}) <= bytes_of(way.loaded))) way = {true, {i}, {}};
      ways_.push_back(std::move(way));
    }
  }

  bool exists() const { return ways_.back().possible && ways_.back().computed.size() <= kLongestRecipe; }

  /// That the host does not load already.
  std::size_t bytes() const { return bytes_of(ways_.back().loaded); }

  std::vector<int> loaded_blocks() const {
    std::vector<int> blocks;
    for (const int value : ways_.back().loaded) blocks.push_back(loads_[value].value_or(StridedAccess()).block);
    return blocks;
  }

  bool is_constant() const {
    const auto has_access = [&](int value) { return source_.values[value].has_access(); };
    return ways_.back().loaded.empty() &&
           std::none_of(ways_.back().computed.begin(), ways_.back().computed.end(), has_access);
  }

  int add_to(Fusion& fusion) const {
    std::vector<int> numbers(value_ + 1);
    for (int i = 0; i <= value_; ++i) {
      const std::optional<StridedAccess>& access = loads_[i];
      if (access && ways_.back().loaded.contains(i)) {
        numbers[i] = fusion.add({.kind = Value::Kind::load, .access = *access});
      } else if (ways_.back().computed.contains(i)) {
        Value value = source_.values[i];
        for (int& argument : value.arguments()) argument = numbers[argument];
        numbers[i] = fusion.add(value);
      }
    }
    return numbers.back();
  }

 private:
  struct Way {
    bool possible = false;
    std::set<int> loaded = {}, computed = {};
  };

  /// Reductions and random numbers cost too much.
  Way computed(int value) const {
    const Value& made = source_.values[value];
    Way way{made.kind == Value::Kind::call || made.kind == Value::Kind::index, {}, {value}};
    for (const int argument : made.arguments()) {
      const Way& part = ways_[argument];
      way.possible = way.possible && part.possible && part.computed.size() <= kLongestRecipe;
      if (!way.possible) return {};
      way.loaded.insert(part.loaded.begin(), part.loaded.end());
      way.computed.insert(part.computed.begin(), part.computed.end());
    }
    return way;
  }

  std::size_t bytes_of(const std::set<int>& loaded) const {
    std::size_t total = 0;
    for (const int value : loaded) {
      const Value load{.kind = Value::Kind::load, .access = loads_[value].value_or(StridedAccess())};
      if (std::find(host_.values.begin(), host_.values.end(), load) == host_.values.end()) total += load.access.bytes();
    }
    return total;
  }

  const Fusion &source_, &host_;
  int value_;
  std::vector<std::optional<StridedAccess>> loads_;  // where each value still lies, if it does
  std::vector<Way> ways_;
};

/// The one store that ever writes a temporary, if its value can stand for it in a fusion that computes in `compute`.
const Store* only_store(const Program& program, const Uses& uses, int block, DType compute) {
  if (!program.blocks[block].is_temporary() || uses.writers[block].size() != 1) return nullptr;
  const Fusion* source = program.instructions[uses.writers[block][0]].fusion();
  if (source == nullptr || source->compute != compute) return nullptr;
  const auto fills = [&](const Store& store) { return store.access.block == block && program.covers_block(store); };
  const auto store = std::find_if(source->stores.begin(), source->stores.end(), fills);
  return store != source->stores.end() && source->is_exact(*store) ? &*store : nullptr;
}

/// `fusion` with a recipe in the place of one of its loads.
Fusion with_recipe(const Fusion& fusion, int load, const Recipe& recipe) {
  Fusion changed = fusion;
  changed.values.clear();
  std::vector<int> numbers;
  for (Value value : fusion.values) {
    for (int& argument : value.arguments()) argument = numbers[argument];
    numbers.push_back(std::ssize(numbers) == load ? recipe.add_to(changed) : changed.add(value));
  }
  for (Store& store : changed.stores) store.value = numbers[store.value];
  return changed;
}

bool recompute_a_load(Program& program, const Uses& uses, int position) {
  Fusion& host = *program.instructions[position].fusion();
  for (int load = 0; load < std::ssize(host.values); ++load) {
    const StridedAccess& access = host.values[load].access;
    const bool is_load = host.values[load].kind == Value::Kind::load;
    const Store* store = is_load ? only_store(program, uses, access.block, host.compute) : nullptr;
    if (store == nullptr || uses.writers[access.block][0] >= position) continue;
    const Recipe recipe(program, uses, uses.writers[access.block][0], store->value, position, position);
    // The last reader also saves the store.
    const std::size_t allowed = access.bytes() * (uses.readers[access.block].size() == 1 ? 9 : 7) / 8;
    if (!recipe.exists() || !(recipe.is_constant() || (access == store->access && recipe.bytes() <= allowed))) continue;
    Fusion changed = with_recipe(host, load, recipe);
    if (!changed.sizes()) continue;
    host = std::move(changed);
    return true;
  }
  return false;
}

/// An instruction that stores the block's values again just before `position`, at the cost of that store alone.
std::optional<Instruction> remake(const Program& program, const Uses& uses, int block, int position) {
  for (int host = position; host < std::min<int64_t>(position + kOverlap, std::ssize(program.instructions)); ++host) {
    const Fusion* reader = program.instructions[host].fusion();
    const Store* store = reader == nullptr ? nullptr : only_store(program, uses, block, reader->compute);
    if (store == nullptr || store->access.index_map.distinct() != reader->count) continue;
    const int source = uses.writers[block][0];
    const Recipe recipe(program, uses, source, store->value, host, position - 1);
    if (program.instructions[source].fusion()->count != reader->count || !recipe.exists() ||
        recipe.bytes() > store->access.bytes() / 8)
      continue;
    Fusion fusion{reader->compute, reader->count};
    fusion.stores.push_back({store->access, recipe.add_to(fusion)});
    return Instruction{.name = "recompute",
                       .device = program.instructions[source].device,
                       .fusions = {std::move(fusion)},
                       .stays_late = true};
  }
  return std::nullopt;
}

bool has_activations(const Program& program) {
  return std::ranges::max(program.blocks, {}, &Block::bytes).bytes >= least_activation(program);
}

/// Where the step holds the most memory: at one position, or at one for each micro-batch.
class Peaks {
 public:
  Peaks(const Program& program, const Uses& uses) {
    const std::vector<int64_t> live = live_bytes(program, uses);
    const int64_t prominence = std::ranges::max(live) / 4;
    int64_t low = 0;
    int high = 0;
    for (int at = 0; at <= std::ssize(live); ++at) {
      const int64_t bytes = at < std::ssize(live) ? live[at] : 0;
      const bool ends_peak = live[high] - low > prominence && live[high] - bytes > prominence;
      if (ends_peak) positions_.push_back(high);
      if (at == std::ssize(live)) break;
      if (ends_peak || bytes < low || bytes > live[high]) high = at;
      if (ends_peak || bytes < low) low = bytes;
    }
  }

  /// The first user of a block after the first peak that it is held over, or -1.
  int resumes(const SmallVector<int, 4>& users) const {
    const auto peak = users.empty() ? positions_.end() : std::ranges::lower_bound(positions_, users.front());
    return peak == positions_.end() || users.back() <= *peak ? -1 : *std::ranges::upper_bound(users, *peak);
  }

 private:
  std::vector<int> positions_;
};

/// Lets all readers of a block compute its values, if they then move no more bytes than they and its store do now, and
/// if less memory is held for them.
void hold_ingredients_instead(Program& program, const Uses& uses, int block, int source, std::vector<int>& last_use) {
  const int last = uses.readers[block].back();
  const std::size_t bytes = program.blocks[block].bytes;
  std::size_t moved = 0, held = 0;
  std::set<int> ingredients;
  std::vector<Fusion> changed;
  for (const int reader : uses.readers[block]) {
    const Fusion* host = program.instructions[reader].fusion();
    const Store* store =
        host == nullptr || reader <= source ? nullptr : only_store(program, uses, block, host->compute);
    const auto is_use = [&](const Value& value) { return value.access.block == block; };
    if (store == nullptr || host->matmul || std::ranges::count_if(host->values, is_use) != 1) return;
    const auto load = std::ranges::find_if(host->values, is_use);
    const Recipe recipe(program, uses, source, store->value, reader, reader);
    if (load->access != store->access || !recipe.exists()) return;
    moved += recipe.bytes();
    for (const int ingredient : recipe.loaded_blocks()) ingredients.insert(ingredient);
    if (moved > bytes * (1 + uses.readers[block].size())) return;
    if (!changed.emplace_back(with_recipe(*host, static_cast<int>(load - host->values.begin()), recipe)).sizes())
      return;
  }
  for (const int ingredient : ingredients) {
    const Block& own = program.blocks[ingredient];
    held += own.captured || own.kept || last_use[ingredient] >= last ? 0 : own.bytes;
  }
  if (held > bytes / 2) return;
  for (std::size_t i = 0; i < changed.size(); ++i)
    *program.instructions[uses.readers[block][i]].fusion() = std::move(changed[i]);
  for (const int ingredient : ingredients) last_use[ingredient] = std::max(last_use[ingredient], last);
  last_use[block] = source;
}

}  // namespace

void rematerialize_cheap_values(Program& program) {
  const Uses uses(program);
  for (int position = 0; position < std::ssize(program.instructions); ++position) {
    program.prefetch(position);
    while (program.instructions[position].fusion() != nullptr && recompute_a_load(program, uses, position)) {
    }
  }
  eliminate_dead_code(program);
}

void rematerialize_residuals(Program& program) {
  if (!has_activations(program)) return;
  const Uses uses(program);
  const Peaks peaks(program, uses);
  const std::size_t least = least_activation(program);
  std::vector<int> last_use;
  last_use.reserve(uses.users.size());
  for (const auto& users : uses.users) last_use.push_back(users.empty() ? 0 : users.back());
  for (int position = 0; position < std::ssize(program.instructions); ++position) {
    for (const int block : uses.of_instruction[position].writes) {
      if (program.blocks[block].bytes >= least && peaks.resumes(uses.users[block]) >= 0 && !uses.readers[block].empty())
        hold_ingredients_instead(program, uses, block, position, last_use);
    }
  }
  eliminate_dead_code(program);
}

void rematerialize_activations(Program& program) {
  if (!has_activations(program)) return;
  const Uses uses(program);
  const Peaks peaks(program, uses);
  std::vector<std::vector<Instruction>> before(program.instructions.size());
  std::map<int, int> remade;  // the block, and from which instruction on
  std::set<int> ingredients;
  const std::size_t least = least_activation(program);
  for (int block = 0; block < std::ssize(uses.users); ++block) {
    const int late = program.blocks[block].bytes < least ? -1 : peaks.resumes(uses.users[block]);
    if (late < 0 || ingredients.contains(block)) continue;
    std::optional<Instruction> instruction = remake(program, uses, block, late);
    if (!instruction) continue;
    // What a recipe reads must itself stay.
    const SmallVector<int, 8> reads = instruction->touches().reads;
    if (std::ranges::any_of(reads, [&](int read) { return remade.contains(read); })) continue;
    ingredients.insert(reads.begin(), reads.end());
    remade.emplace(block, late);
    before[late].push_back(std::move(*instruction));
  }
  if (remade.empty()) return;

  for (const auto& [old, first] : remade) {
    const int fresh = program.add_block(program.blocks[old].bytes, Device(program.blocks[old].device));
    const auto rename = [&, old = old](int& block, Use /*use*/) { block = block == old ? fresh : block; };
    for (Instruction& instruction : before[first]) instruction.for_each_block(rename);
    for (const int user : uses.users[old]) {
      if (user >= first) program.instructions[user].for_each_block(rename);
    }
  }
  auto added = before.begin();
  for (Instruction& instruction : std::exchange(program.instructions, {})) {
    std::move(added->begin(), added->end(), std::back_inserter(program.instructions));
    program.instructions.push_back(std::move(instruction));
    ++added;
  }
  eliminate_dead_code(program);
}

}  // namespace ferry::compiler
