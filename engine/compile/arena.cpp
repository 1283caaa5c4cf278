#include "engine/compile/arena.h"

#include <algorithm>

namespace ferry::compiler {

Arena::~Arena() {
  try {
    vacate();
  } catch (const Error&) {
    // Ignored: what could not move keeps the arena's memory alive instead
  }
}

void Arena::vacate() {
  for (; !loans_.empty(); loans_.pop_back()) {
    Storage& loan = *loans_.back();
    loan.await(loan.backend().compute(), Use::write);
    if (loans_.back().use_count() > 1) loan.move_out();
  }
}

void Arena::release() {
  vacate();
  parts_.clear();
  ++epoch_;
}

void Arena::reserve(const Program& program) {
  std::vector<std::size_t> needed;
  for (const Block& block : program.blocks) {
    if (!block.offset) continue;
    const auto is_there = [&](const Part& part) { return part.device == block.device; };
    const auto part = static_cast<std::size_t>(std::find_if(parts_.begin(), parts_.end(), is_there) - parts_.begin());
    if (part == parts_.size()) parts_.push_back({block.device, nullptr});
    needed.resize(parts_.size());
    needed[part] = std::max(needed[part], *block.offset + block.bytes);
  }
  for (std::size_t part = 0; part < needed.size(); ++part) {
    std::shared_ptr<Storage>& memory = parts_[part].memory;
    if (needed[part] <= (memory == nullptr ? 0 : memory->bytes())) continue;
    ++epoch_;
    memory = nullptr;  // first, so that the two never exist together
    memory = std::make_shared<Storage>(backend_of(parts_[part].device), needed[part]);
  }
}

const std::shared_ptr<Storage>& Arena::memory_on(const Device& device) const {
  return std::find_if(parts_.begin(), parts_.end(), [&](const Part& part) { return part.device == device; })->memory;
}

void* Arena::address(const Block& block) const {
  if (!block.offset || block.bytes == 0) return nullptr;
  return static_cast<std::byte*>(memory_on(block.device)->data()) + *block.offset;
}

std::shared_ptr<Storage> Arena::lend(const Block& block) {
  auto loan = std::make_shared<Storage>(backend_of(block.device), block.bytes, Storage::Backing::later);
  if (block.offset && block.bytes > 0) loan->borrow(memory_on(block.device), *block.offset);
  return loans_.emplace_back(std::move(loan));
}

Tensor Frame::tensor(const View& view) {
  std::shared_ptr<Storage>& storage = storages_[view.block];
  if (storage == nullptr) storage = arena_.lend(block(view.block));
  return detail::TensorImpl::make(storage, view.layout, view.dtype, block(view.block).device);
}

void Frame::settle() {
  storages_.resize(program_.blocks.size());
  for (std::size_t number = 0; number < storages_.size(); ++number) {
    if (program_.blocks[number].is_in_arena()) storages_[number] = nullptr;
  }
  arena_.vacate();
  arena_.reserve(program_);
}

}  // namespace ferry::compiler
