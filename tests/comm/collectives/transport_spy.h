// Shows a test what a group's transport is asked to do.
#pragma once

#include <functional>

#include "comm/transports/transport.h"

namespace ferry::testing {

/// It stands before the group's transport until the end of the scope.
class TransportSpy {
 public:
  explicit TransportSpy(const comm::Group& group) : slot_(comm::GroupState::of(group).transport) {
    slot_ = std::make_unique<Relay>(std::move(slot_), *this);
  }
  TransportSpy(const TransportSpy&) = delete;
  TransportSpy& operator=(const TransportSpy&) = delete;
  ~TransportSpy() { slot_ = std::move(static_cast<Relay&>(*slot_).inner); }

  std::size_t calls = 0, sent_bytes = 0;
  std::function<void()> on_graph = [] {};

 private:
  struct Relay final : comm::Transport {
    Relay(std::unique_ptr<comm::Transport> inner, TransportSpy& spy) : inner(std::move(inner)), spy(spy) {}

    std::string name() const override { return inner->name(); }
    bool can_be_recorded() const override { return inner->can_be_recorded(); }

    void run(const comm::Pattern& pattern, Inputs inputs, Outputs outputs) override {
      ++spy.calls;
      for (const Tensor& input : inputs) spy.sent_bytes += input.numel() * itemsize(input.dtype());
      inner->run(pattern, inputs, outputs);
    }

    void note_graph(const std::shared_ptr<CollectiveGraph>& graph) override {
      spy.on_graph();
      inner->note_graph(graph);
    }

    std::unique_ptr<comm::Transport> inner;
    TransportSpy& spy;
  };

  std::unique_ptr<comm::Transport>& slot_;
};

}  // namespace ferry::testing
