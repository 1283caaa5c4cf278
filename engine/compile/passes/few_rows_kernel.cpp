#include "engine/compile/passes/few_rows_kernel.h"

#include <algorithm>

#include "engine/compile/passes/matmul_operands.h"
#include "kernels/ir/loop.h"

namespace ferry::compiler {
namespace {

using kernels::FewRowsFusion;
using ValueKind = Fusion::Value::Kind;

/// Its inputs and outputs are whole blocks. Only passes make it, so no stage ever sees it. Its attributes are for
/// the log and leave out its math, so passes that compare ops must run before it is made.
struct FewRowsOp final : Op {
  explicit FewRowsOp(FewRowsFusion fusion) : fusion(std::move(fusion)) {}
  FewRowsFusion fusion;
  std::vector<std::size_t> operands;  // for each of the fusion's blocks, its place among the inputs and then outputs

  std::string_view kind() const override { return "few_rows"; }
  OpClass op_class() const override { return OpClass::matmul; }
  Specs infer(Inputs /*in*/) const override { return {}; }
  Tensors backward(const Backward& /*pass*/) const override { return {}; }
  Attributes attributes() const override {
    return {{"rows", fusion.rows}, {"terms", fusion.terms}, {"columns", columns()}};
  }

  void run(kernels::Stream& stream, Inputs in, Outputs out) const override {
    std::vector<void*> addresses;
    for (const std::size_t i : operands)
      addresses.push_back(buffer_of(i < in.size() ? in[i] : out[i - in.size()]).data);
    kernels::dispatch_cuda(stream, [&](auto& on) { run_few_rows(on, fusion, addresses); });
  }

 private:
  Shape columns() const {
    Shape all;
    for (const FewRowsFusion::Product& product : fusion.products) all.push_back(product.columns);
    return all;
  }
};

/// An epilogue that only stores a product.
Fusion plain_epilogue(const StridedAccess& result, int product) {
  return {.count = result.index_map.distinct(),
          .values = {{.kind = ValueKind::matmul, .access = {product, result.dtype, result.offset, result.index_map}}},
          .stores = {{result, 0}}};
}

}  // namespace

std::optional<FewRowsKernel> FewRowsKernel::of(const Instruction& instruction) {
  const std::optional<MatmulOf> matmul = instruction.device.is_cuda() ? matmul_of(instruction) : std::nullopt;
  if (!matmul || instruction.sealed || matmul->result.offset != 0) return std::nullopt;
  const kernels::Backend& gpu = backend_of(instruction.device);
  if (gpu.is_modelled() || !has_few_rows(description_of(gpu), matmul->rows, matmul->columns, matmul->operands))
    return std::nullopt;
  const auto& [dtype, terms, left, right, bias] = matmul->operands;
  FewRowsKernel kernel;
  kernel.fusion_ = {.dtype = dtype,
                    .rows = matmul->rows,
                    .terms = terms,
                    .left = left,
                    .products = {{matmul->columns, right, bias}},
                    .epilogues = {plain_epilogue(matmul->result, 0)}};
  kernel.left_ = {left.block, dtype, left.offset, IndexMap().then(terms, 1).then(matmul->rows, left.stride)};
  kernel.results_ = {matmul->result};
  return fits_one_kernel(kernel.fusion_) ? std::optional(std::move(kernel)) : std::nullopt;
}

bool multiplies_few_rows(const Program& program) {
  if (!program.uses_gpu()) return false;
  int64_t majority = 0;
  for (const Instruction& instruction : program.instructions) {
    if (instruction.op != nullptr && instruction.op->as_matmul()) majority += FewRowsKernel::of(instruction) ? 1 : -1;
  }
  return majority > 0;
}

bool FewRowsKernel::stores(int block) const {
  return std::ranges::any_of(fusion_.epilogues, [&](const Fusion& part) {
    return std::ranges::any_of(part.stores, [&](const Fusion::Store& store) { return store.access.block == block; });
  });
}

bool FewRowsKernel::add_matmul(const Instruction& instruction) {
  const std::optional<FewRowsKernel> other = of(instruction);
  if (!other || other->left_ != left_ || other->fusion_.terms != fusion_.terms) return false;
  fusion_.epilogues.push_back(plain_epilogue(other->results_[0], static_cast<int>(results_.size())));
  fusion_.products.push_back(other->fusion_.products[0]);
  results_.push_back(other->results_[0]);
  return fits_one_kernel(fusion_);
}

bool FewRowsKernel::add_reader(const Instruction& instruction) {
  const Fusion* reader = instruction.fusion();
  if (reader == nullptr) return add_put(instruction) && fits_one_kernel(fusion_);
  if (reader->matmul || reader->columns != 0 || reader->compute != f32) return false;
  return add_epilogue(*reader) && fits_one_kernel(fusion_);
}

/// It takes the place of the plain epilogues of the products that it reads, so it must read all of each, once.
bool FewRowsKernel::add_epilogue(Fusion epilogue) {
  for (int product = 0; product < std::ssize(results_); ++product) {
    const StridedAccess& result = results_[product];
    int64_t read = 0;
    for (int n = 0; n < std::ssize(epilogue.values); ++n) {
      Fusion::Value& value = epilogue.values[n];
      if (value.kind != ValueKind::load || value.access.block != result.block) continue;
      if (value.access.dtype != result.dtype || value.access.index_map.distinct() != epilogue.count) return false;
      epilogue.stores.push_back({value.access, n});
      value.kind = ValueKind::matmul;
      value.access.block = product;
      read += epilogue.count;
    }
    if (read == 0) continue;
    if (read != result.index_map.distinct() || std::erase(fusion_.epilogues, plain_epilogue(result, product)) == 0)
      return false;
  }
  if (std::ranges::find(epilogue.values, ValueKind::matmul, &Fusion::Value::kind) == epilogue.values.end())
    return false;
  fusion_.epilogues.push_back(std::move(epilogue));
  return true;
}

/// A write in place of one entry along a dim, as `index_copy_` makes for a token.
bool FewRowsKernel::add_put(const Instruction& instruction) {
  if (instruction.op == nullptr || instruction.op->kind() != "put") return false;
  const Attributes attributes = instruction.op->attributes();
  const auto dim = static_cast<std::size_t>(attribute_named(attributes, "dim").as<int64_t>());
  const View &items = instruction.inputs[0], &index = instruction.inputs[1], &table = instruction.outputs[0];
  const Shape& shape = items.layout.shape;
  const int64_t size = table.layout.shape[dim];
  if (attribute_named(attributes, "reduce").as<std::string>() != "none" || shape[dim] != 1 ||
      attribute_named(attributes, "size").as<int64_t>() != size || instruction.inputs[2].access() != table.access() ||
      instruction.inputs[2].layout.strides != table.layout.strides || items.dtype != table.dtype) {
    return false;
  }
  const kernels::Buffer layout{nullptr, items.dtype, shape, items.layout.strides};
  const auto by_item = [&](const View& view) {
    StridedAccess access{view.block, view.dtype, view.layout.offset};
    for (const int64_t d : kernels::memory_order(shape, {&layout}))
      access.index_map.then(shape[d], view.layout.shape[d] == 1 ? 0 : view.layout.strides[d]);
    return access;
  };
  const char* call = instruction.op->name().data();  // a whole string literal
  fusion_.puts.push_back({call, by_item(items), by_item(index), by_item(table), size, table.layout.strides[dim]});
  return true;
}

bool FewRowsKernel::add_prologue(const Instruction& instruction) {
  const Fusion* writer = instruction.fusion();
  if (writer == nullptr || writer->matmul) return false;
  const auto store = std::ranges::find(writer->stores, left_, &Fusion::Store::access);
  if (store == writer->stores.end()) return false;
  fusion_.prologue = *writer;
  fusion_.left_value = store->value;
  fusion_.left.block = -1;
  return fits_one_kernel(fusion_);
}

Instruction FewRowsKernel::finish(const Program& program, const std::function<bool(int)>& is_unread,
                                  const std::function<bool(int)>& is_constant) && {
  const auto is_dead = [&](const Fusion::Store& store) {
    const auto is_put = [&](const FewRowsFusion::Put& put) { return put.items.block == store.access.block; };
    return is_unread(store.access.block) && std::ranges::none_of(fusion_.puts, is_put);
  };
  for (FewRowsFusion::Put& put : fusion_.puts) put.keeps_items = !is_unread(put.items.block);
  if (fusion_.prologue) std::erase_if(fusion_.prologue->stores, is_dead);
  for (Fusion& part : fusion_.epilogues) std::erase_if(part.stores, is_dead);

  const std::vector<int> blocks = fusion_.blocks();
  std::ranges::copy_if(blocks, std::back_inserter(fusion_.constants), is_constant);
  Instruction instruction{};
  const auto whole = [&](int block) {
    return View{block, u8, Layout::row_major({static_cast<int64_t>(program.blocks[block].bytes)})};
  };
  const auto place_of = [](const std::vector<View>& views, int block) {
    return static_cast<std::size_t>(std::ranges::find(views, block, &View::block) - views.begin());
  };
  fusion_.for_each_block([&](int block, bool is_written) {
    std::vector<View>& views = is_written ? instruction.outputs : instruction.inputs;
    if (place_of(views, block) == views.size()) views.push_back(whole(block));
  });
  const auto op = std::make_shared<FewRowsOp>(std::move(fusion_));
  for (const int block : blocks) {
    const std::size_t input = place_of(instruction.inputs, block);
    op->operands.push_back(input < instruction.inputs.size() ? input : input + place_of(instruction.outputs, block));
  }
  instruction.op = op;
  return instruction;
}

}  // namespace ferry::compiler
