#include "engine/compile/replay/carried_copies.h"

namespace ferry::compiler {

void CarriedCopies::begin_call(const Program& program, Frame& frame, Shared& shared) {
  if (copies_.empty() && !program.carried.empty())
    std::erase_if(shared, [](const auto& entry) { return entry.second.expired(); });
  for (std::size_t i = 0; i < program.carried.size(); ++i) {
    const CarriedCast& cast = program.carried[i];
    const std::size_t bytes = program.blocks[cast.copy].bytes;
    const Layout all = Layout::row_major({static_cast<int64_t>(bytes / itemsize(cast.to))});
    const auto source = [&] { return frame.tensor({cast.source, cast.from, all}); };
    Storage& weight = *frame.storage(cast.source);
    if (i == copies_.size()) {
      std::weak_ptr<Copy>& known = shared[{&weight, cast.to}];
      std::shared_ptr<Copy> copy = known.lock();
      if (copy == nullptr || copy->source.expired())  // another storage had that address
        known = copy =
            std::make_shared<Copy>(Copy{impl(source()).storage, std::make_shared<Storage>(weight.backend(), bytes)});
      copies_.push_back(std::move(copy));
    }
    frame.capture(cast.copy, copies_[i]->memory);
    if (std::exchange(copies_[i]->version, std::nullopt) != weight.version() || weight.is_exposed())
      frame.tensor({cast.copy, cast.to, all}).copy_(source());
  }
}

void CarriedCopies::finish_call() const {
  for (const std::shared_ptr<Copy>& copy : copies_) {
    if (const std::shared_ptr<Storage> source = copy->source.lock()) copy->version = source->version();
  }
}

}  // namespace ferry::compiler
