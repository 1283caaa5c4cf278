// The transport of a dry run, which moves nothing and spends the time that a ring would: a latency for each hop, and
// the bytes that a rank sends over its link. Across nodes, rings share the adapters of all of the group's ranks in a
// node.
#include <algorithm>
#include <set>

#include "comm/groups/dry_job.h"
#include "comm/transports/transport.h"

namespace ferry::comm {
namespace {

double bytes_in(Inputs tensors) {
  double bytes = 0;
  for (const Tensor& x : tensors) bytes += static_cast<double>(x.numel() * itemsize(x.dtype()));
  return bytes;
}

class ModelledTransport final : public Transport {
 public:
  explicit ModelledTransport(const GroupState& group) : group_(group) {}

  std::string name() const override { return "modelled links"; }

  void run(const Pattern& pattern, Inputs inputs, Outputs outputs) override {
    if (DryJob::active == nullptr) fail(pattern.name(), "the group is that of a dry run which has ended");
    DryJob& job = *DryJob::active;
    const int ranks = std::max(pattern.sources.count, pattern.targets.count);
    const int nodes = count_nodes(job.options.ranks_per_node);

    // An all-reduce goes round twice. What is neither cut nor joined passes whole through each rank of a chain.
    const bool is_whole = !pattern.cut && !pattern.join;
    const bool is_all_reduce = is_whole && pattern.sources.count > 1 && pattern.targets.count > 1;
    const int hops = std::max(ranks - 1, 1) * (is_all_reduce ? 2 : 1);
    const double share = is_whole && !is_all_reduce ? 1 : static_cast<double>(hops) / ranks;
    const double sent = group_.size() == 1 ? 0 : share * std::max(bytes_in(inputs), bytes_in(outputs));

    DryRunOptions::Link link = job.options.within_node;
    if (nodes > 1) {
      const DryRunOptions::Link& network = job.options.between_nodes;
      const int adapters = pattern.cut && pattern.join ? 1 : std::max(ranks / nodes, 1);  // an all-to-all is no ring
      const double crossing = std::min(static_cast<double>(nodes) / ranks, 1.0);
      link = {nodes == group_.size() ? network.bytes_per_second
                                     : std::min(link.bytes_per_second, adapters * network.bytes_per_second),
              crossing * network.latency_us + (1 - crossing) * link.latency_us};
    }
    const double time = hops * link.latency_us + 1e6 * sent / link.bytes_per_second;
    run_fenced(job.model.communication(), inputs, outputs, [&] { job.model.communicate(pattern.name(), time); });
    count(job.collectives,
          {std::string(pattern.name()), group_.size(), nodes, 1, static_cast<std::size_t>(sent), time});
  }

  void run_together(std::span<const Pattern> patterns, Inputs inputs, Outputs outputs) override {
    run(patterns.front(), inputs, outputs);
  }

 private:
  int count_nodes(int ranks_per_node) const {
    std::set<int> nodes;
    for (const int process : group_.processes) nodes.insert(process / ranks_per_node);
    return static_cast<int>(nodes.size());
  }

  static void count(std::vector<DryRunReport::Collective>& totals, const DryRunReport::Collective& call) {
    const auto total = std::ranges::find_if(totals, [&](const DryRunReport::Collective& each) {
      return each.name == call.name && each.ranks == call.ranks && each.nodes == call.nodes;
    });
    if (total == totals.end()) return totals.push_back(call);
    ++total->calls;
    total->sent_bytes += call.sent_bytes;
    total->time_us += call.time_us;
  }

  const GroupState& group_;
};

}  // namespace

std::unique_ptr<Transport> make_modelled(const GroupState& group) { return std::make_unique<ModelledTransport>(group); }

}  // namespace ferry::comm
