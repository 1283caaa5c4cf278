// Collectives among the devices of one process. Where they can address one another's memory, kernels on one
// communication stream read the inputs where they lie and write the results where they belong, so nothing is staged and
// each input is read once. GPUs that cannot do so send one another peer copies.
#include <algorithm>
#include <set>

#include "comm/transports/message_transport.h"
#include "comm/transports/transport.h"
#include "kernels/ops/combine.h"
#include "kernels/runtime/peer_copy.h"
#if FERRY_CUDA
#include "kernels/cuda/runtime/gpu.h"
#endif

namespace ferry::comm {
namespace {

/// Fills `results`, which are all to be equal and are divided as that of `target` is, from one piece a source.
void assemble(kernels::Stream& stream, const Pattern& pattern, const Buffers& pieces, const Buffers& results,
              int target) {
  if (!pattern.join) return kernels::combine(stream, pieces, results, pattern.reduce, pattern.divisor);
  const std::size_t dim = pattern.join->dim;
  int64_t start = 0;
  for (std::size_t source = 0; source < pieces.size(); ++source) {
    const int64_t length = pattern.join->lengths(target)[source];
    Buffers places;
    for (const Buffer& result : results) places.push_back(result.slice(dim, start, length));
    kernels::combine(stream, {&pieces[source], 1}, places, pattern.reduce, pattern.divisor);
    start += length;
  }
}

void queue(kernels::Stream& stream, const Pattern& pattern, Inputs inputs, Outputs outputs) {
  if (!pattern.cut) {
    Buffers wholes, results;
    for (const Tensor& input : inputs) wholes.push_back(buffer_of(input));
    for (const Tensor& output : outputs) results.push_back(buffer_of(output));
    return assemble(stream, pattern, wholes, results, 0);
  }
  std::vector<Buffers> offered;
  offered.reserve(inputs.size());
  for (int source = 0; source < pattern.sources.count; ++source) {
    offered.push_back(pieces_of(buffer_of(inputs[source]), pattern.cut, source));
  }
  for (int target = 0; target < pattern.targets.count; ++target) {
    Buffers pieces;
    for (const Buffers& offer : offered) pieces.push_back(offer[target]);
    assemble(stream, pattern, pieces, {buffer_of(outputs[target])}, target);
  }
}

bool all_reach(const std::vector<Device>& devices) {
  return std::all_of(devices.begin(), devices.end(), [&](const Device& device) {
    return std::all_of(devices.begin(), devices.end(),
                       [&](const Device& peer) { return backend_of(device).reaches(backend_of(peer)); });
  });
}

class Copies final : public Transport {
 public:
  explicit Copies(bool direct) : direct_(direct) {}

  std::string name() const override { return direct_ ? "copies" : "staged copies"; }
  bool is_usable() const override { return direct_; }
  bool writes_any_layout() const override { return true; }

  void run(const Pattern& pattern, Inputs inputs, Outputs outputs) override {
    run_together({&pattern, 1}, inputs, outputs);
  }

  void run_together(std::span<const Pattern> patterns, Inputs inputs, Outputs outputs) override {
    const Tensor& hub = inputs.size() == 1 ? inputs[0] : outputs[0];
    kernels::Stream& stream = impl(hub).storage->backend().communication();
    Tensors reads(inputs.begin(), inputs.end());
    for (Tensor& read : reads) {  // a GPU reaches its peers' pools, and not what the host program allocated there
      const bool is_out_of_reach = impl(read).storage->is_foreign() && read.device() != hub.device();
      if (is_out_of_reach && read.device().is_cuda()) read = read.detach().clone();
    }
    run_fenced(stream, reads, outputs, [&] {
      const std::size_t sources = reads.size() / patterns.size(), targets = outputs.size() / patterns.size();
      for (std::size_t i = 0; i < patterns.size(); ++i)
        queue(stream, patterns[i], Inputs(reads).subspan(i * sources, sources), outputs.subspan(i * targets, targets));
    });
  }

 private:
  bool direct_;
};

#if FERRY_CUDA
class PeerCopies final : public MessageTransport {
 public:
  using MessageTransport::MessageTransport;

  std::string name() const override { return "staged copies"; }

 private:
  kernels::CudaStream& stream_of(int rank) const {
    return static_cast<kernels::CudaStream&>(backend_of(group().devices[rank]).communication());
  }

  /// Makes each rank's stream wait for what all have queued so far.
  void join_streams() const {
    for (int rank = 1; rank < group().size(); ++rank) stream_of(0).wait(stream_of(rank).record());
    const kernels::Fence all = stream_of(0).record();
    for (int rank = 1; rank < group().size(); ++rank) stream_of(rank).wait(all);
  }

  // One process owns both ends, so the two lists are in one order.
  void transfer(const Pattern& /*pattern*/, std::span<const Message> sends,
                std::span<const Message> receives) override {
    join_streams();
    for (std::size_t i = 0; i < sends.size(); ++i) {
      const auto& [from, to, data, bytes] = sends[i];
      kernels::copy_from_peer(stream_of(to), receives[i].data, stream_of(from).backend(), data, bytes);
    }
    join_streams();
  }
};
#endif

}  // namespace

std::unique_ptr<Transport> make_copies(const GroupState& group) {
  const bool direct = all_reach(group.devices);
#if FERRY_CUDA
  const auto is_gpu = [](const Device& device) { return device.is_cuda(); };
  if (!direct && std::all_of(group.devices.begin(), group.devices.end(), is_gpu)) {
    return std::make_unique<PeerCopies>(group);
  }
#endif
  return std::make_unique<Copies>(direct);
}

bool are_distinct_gpus(const std::vector<Device>& devices) {
  std::set<int> gpus;
#if FERRY_CUDA
  for (const Device& device : devices) gpus.insert(static_cast<kernels::cuda::Gpu&>(backend_of(device)).ordinal());
#endif
  return gpus.size() == devices.size();
}

}  // namespace ferry::comm
