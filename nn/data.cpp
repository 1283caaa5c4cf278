#include <ferry/autograd.h>
#include <ferry/create.h>
#include <ferry/data.h>
#include <ferry/ops.h>
#include <ferry/random.h>
#include <ferry/sharding.h>

#include <algorithm>
#include <numeric>
#include <span>
#include <utility>

#include "comm/agreement.h"
#include "comm/sharding/mesh.h"
#include "engine/prefetcher.h"
#include "engine/trace.h"
#include "engine/uploader.h"
#include "nn/training_support.h"

namespace ferry::data {
namespace {

constexpr const char* kCall = "Loader";

using Indices = std::span<const int64_t>;

/// Makes the batch of some samples. `key` stands for the seed and the epoch.
using Fetch = std::function<Batch(Indices indices, std::uint64_t key)>;

/// Output `index` of SplitMix64 from `seed`. Saved positions rely on this and on `epoch_order`: never change them.
std::uint64_t split_mix(std::uint64_t seed, std::uint64_t index) {
  std::uint64_t z = seed + (index + 1) * 0x9E3779B97F4A7C15;
  z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9;
  z = (z ^ (z >> 27)) * 0x94D049BB133111EB;
  return z ^ (z >> 31);
}

std::vector<int64_t> epoch_order(int64_t size, bool shuffle, std::uint64_t key) {
  std::vector<int64_t> order;
  try {
    order.resize(size);
  } catch (const std::bad_alloc&) {
    throw OutOfMemory(concat(kCall, ": out of memory for the order of ", size, " samples; use a part of the data"));
  }
  std::iota(order.begin(), order.end(), 0);
  for (std::size_t i = 1; shuffle && i < order.size(); ++i) std::swap(order[i], order[split_mix(key, i) % (i + 1)]);
  return order;
}

int64_t common_length(const std::vector<Tensor>& tensors) {
  if (tensors.empty()) fail(kCall, "the list of tensors is empty; pass one for each field, such as {images, labels}");
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    check_defined(kCall, tensors[i]);
    if (tensors[i].dim() == 0 || tensors[i].size(0) != tensors[0].size(0)) {
      fail(kCall, "tensor ", i, " has shape ", tensors[i].shape(), " and tensor 0 ", tensors[0].shape(),
           "; each needs a first dim with an entry for every sample");
    }
  }
  return tensors[0].size(0);
}

Fetch rows_of(std::vector<Tensor> tensors) {
  for (Tensor& field : tensors) field = field.detach();
  return [tensors = std::move(tensors)](Indices indices, std::uint64_t /*key*/) {
    const Tensor index = from_host(indices.data(), i64, {std::ssize(indices)});
    Batch batch;
    for (const Tensor& field : tensors) batch.push_back(index_select(field, 0, index.to(field.device())));
    return batch;
  };
}

Batch stack_fields(const std::vector<Sample>& samples, Indices indices) {
  std::vector<std::vector<Tensor>> fields(samples[0].size());
  for (std::size_t i = 0; i < samples.size(); ++i) {
    if (samples[i].size() != fields.size()) {
      fail(kCall, "sample ", indices[i], " has ", samples[i].size(), " fields and sample ", indices[0], " has ",
           fields.size(), "; give all the same fields");
    }
    for (std::size_t f = 0; f < fields.size(); ++f) {
      const Tensor &field = samples[i][f], &first = samples[0][f];
      check_defined(kCall, field);
      if (field.shape() != first.shape()) {
        fail(kCall, "field ", f, " has shape ", field.shape(), " in sample ", indices[i], " and ", first.shape(),
             " in sample ", indices[0], "; give the Dataset a collate function that pads them");
      }
      fields[f].push_back(field);
    }
  }
  Batch batch;
  for (const std::vector<Tensor>& field : fields) batch.push_back(stack(field));
  return batch;
}

Fetch samples_of(Dataset dataset) {
  if (!dataset.get) fail(kCall, "the Dataset has no get function; give it one from an index to a sample");
  return [dataset = std::move(dataset)](Indices indices, std::uint64_t key) {
    const Scoped restored(default_generator(), Generator{});  // without prefetching, this is the user's thread
    std::vector<Sample> samples;
    for (const int64_t index : indices) {
      manual_seed(split_mix(~key, index));
      samples.push_back(dataset.get(index));
    }
    return dataset.collate ? dataset.collate(samples) : stack_fields(samples, indices);
  };
}

}  // namespace

struct Loader::State {
  State(int64_t samples, Fetch fetch, const LoaderOptions& options, bool collates = false)
      : samples(samples),
        fetch(std::move(fetch)),
        options(options),
        collates(collates),
        mesh(options.device ? static_cast<const comm::GroupMesh*>(Mesh::of(*options.device)) : nullptr) {
    if (options.batch_dim != 0 && !collates) {
      fail(kCall, "batch_dim is ", options.batch_dim,
           ", but samples are stacked along dim 0; give the Dataset a collate function, or transpose the batch");
    }
    check_range(kCall, "batch_size", static_cast<double>(options.batch_size), 1);
    check_range(kCall, "prefetch", options.prefetch, 0, 1024);
    if (samples < 1 || samples > int64_t{1} << 40) {
      fail(kCall, "the data has ", samples, " samples; give it at least one, and at most 2^40");
    }
    if (batch_length(0) == 0) {
      fail(kCall, "drop_last leaves no batch of ", options.batch_size, " from ", samples,
           " samples; use a smaller batch_size");
    }
    if (options.device && mesh == nullptr) backend_of(*options.device);  // throws if there is no such device
  }

  int64_t samples;
  Fetch fetch;
  LoaderOptions options;
  bool collates;
  const comm::GroupMesh* mesh;                  // null unless the device is a group
  int64_t epoch = 0, position = 0;              // in samples, so that a run may go on with another batch size
  std::vector<Uploader> uploaders;              // one for each field; only the prefetcher's producer uses them
  std::optional<Prefetcher<Batch>> prefetcher;  // for the rest of this epoch; last, so that it stops first

  /// Of the batch that starts at a position; 0 at the end of the epoch.
  int64_t batch_length(int64_t start) const {
    const int64_t length = std::min(options.batch_size, samples - start);
    return options.drop_last && length < options.batch_size ? 0 : length;
  }

  void go_to(int64_t to_epoch, int64_t to_position) {
    prefetcher.reset();
    epoch = to_epoch;
    position = to_position;
  }

  Batch fetch_checked(Indices indices, std::uint64_t key) const {
    Batch batch = fetch(indices, key);
    for (const Tensor& field : batch) check_defined(kCall, field);
    return batch;
  }

  /// The fields of each of this process's ranks, one rank after another.
  Batch fetch_shares(Indices indices, std::uint64_t key) const {
    const Distribution even = mesh->even_split({std::ssize(indices)}, 0);
    const Batch whole = collates ? fetch_checked(indices, key) : Batch();
    Batch shares;
    for (const int rank : mesh->ranks) {
      const int64_t start = even.start(rank), length = even.lengths[rank];
      for (const Tensor& field : whole) {
        if (field.size(options.batch_dim) != std::ssize(indices)) {
          fail(kCall, "a field of a batch of ", indices.size(), " has shape ", field.shape(),
               "; to be split, each needs an entry for every sample along batch_dim, which is ", options.batch_dim);
        }
        shares.push_back(narrow(field, options.batch_dim, start, length));
      }
      if (collates) continue;
      // An empty share takes its shapes from a sample.
      for (const Tensor& field : fetch_checked(length > 0 ? indices.subspan(start, length) : indices.first(1), key)) {
        shares.push_back(length > 0 ? field : narrow(field, 0, 0, 0));
      }
    }
    return shares;
  }

  Batch make_batch(Indices indices, std::uint64_t key) {
    Batch batch = mesh != nullptr ? fetch_shares(indices, key) : fetch_checked(indices, key);
    for (std::size_t f = 0; f < batch.size() && options.device; ++f) {
      if (f == uploaders.size()) uploaders.emplace_back(options.prefetch + 2);
      const Device& device = mesh != nullptr ? mesh->devices[f * mesh->devices.size() / batch.size()] : *options.device;
      batch[f] = uploaders[f].send(batch[f], device);
    }
    return batch;
  }

  /// It communicates, so it is for the user's thread.
  Batch joined(const Batch& shares) const {
    Batch batch(shares.size() / mesh->ranks.size());
    for (std::size_t f = 0; f < batch.size(); ++f) {
      std::vector<Tensor> pieces;
      for (std::size_t at = f; at < shares.size(); at += batch.size()) pieces.push_back(shares[at]);
      batch[f] = comm::from_local(pieces, mesh->group, comm::Placement::split(options.batch_dim));
    }
    return batch;
  }

  void start() {
    if (mesh != nullptr) {
      comm::agree(
          kCall, mesh->state(),
          {.call = concat("epoch ", epoch, " of a Loader from sample ", position, " of ", samples, " in batches of ",
                          options.batch_size, options.shuffle ? concat(", shuffled by seed ", options.seed) : "")});
    }
    const std::uint64_t key = split_mix(options.seed, epoch);
    const Modes plain{.grad = false, .deterministic = modes().deterministic};
    auto produce = [this, key, plain, order = epoch_order(samples, options.shuffle, key),
                    at = position]() mutable -> std::optional<Batch> {
      const int64_t length = batch_length(at);
      if (length == 0) return std::nullopt;
      const Scoped own_modes(modes(), plain);
      return make_batch(Indices(order).subspan(std::exchange(at, at + length), length), key);
    };
    prefetcher.emplace(options.prefetch, std::move(produce));
  }

  std::optional<Batch> next() {
    const int64_t length = batch_length(position);
    if (length == 0) {
      go_to(epoch + 1, 0);
      return std::nullopt;
    }
    if (!prefetcher) start();
    try {
      std::optional<Batch> batch = prefetcher->take();
      if (batch && mesh != nullptr) batch = joined(*batch);
      position += length;
      return batch;
    } catch (...) {
      prefetcher.reset();  // the next loop tries this batch again
      throw;
    }
  }
};

Loader::Loader(const std::vector<Tensor>& tensors, const LoaderOptions& options) {
  const int64_t samples = common_length(tensors);
  state_ = std::make_unique<State>(samples, rows_of(tensors), options);
}

Loader::Loader(Dataset dataset, const LoaderOptions& options) {
  const int64_t samples = dataset.size;
  const bool collates = static_cast<bool>(dataset.collate);
  state_ = std::make_unique<State>(samples, samples_of(std::move(dataset)), options, collates);
}

Loader::Loader(Loader&&) noexcept = default;
Loader& Loader::operator=(Loader&&) noexcept = default;
Loader::~Loader() = default;

Loader::State& Loader::own() const {
  if (state_ == nullptr) fail("Loader", "it has been moved from; use the one that it was moved to");
  return *state_;
}

int64_t Loader::size() const {
  const int64_t full = own().samples / own().options.batch_size;
  return full + (own().batch_length(full * own().options.batch_size) > 0 ? 1 : 0);
}

int64_t Loader::epoch() const { return own().epoch; }

void Loader::set_epoch(int64_t epoch) {
  check_range("Loader::set_epoch", "the epoch", static_cast<double>(epoch), 0, kLargestCount);
  own().go_to(epoch, 0);
}

StateDict Loader::state_dict() const {
  return {{"seed", whole_entry(static_cast<int64_t>(own().options.seed))},
          {"samples", whole_entry(own().samples)},
          {"epoch", whole_entry(own().epoch)},
          {"position", whole_entry(own().position)}};
}

void Loader::load_state_dict(const StateDict& state) {
  constexpr const char* kLoad = "Loader::load_state_dict";
  check_state_fits(kLoad, state_dict(), state);
  const auto entry = [&](const char* key) { return state.at(key).item<int64_t>(); };
  if (entry("samples") != own().samples) {
    fail(kLoad, "the position was saved for ", entry("samples"), " samples and this data has ", own().samples,
         "; use the same data, or start it afresh and do not load its position");
  }
  check_range(kLoad, "epoch", static_cast<double>(entry("epoch")), 0, kLargestCount);
  check_range(kLoad, "position", static_cast<double>(entry("position")), 0, static_cast<double>(own().samples + 1));
  own().go_to(entry("epoch"), entry("position"));
  own().options.seed = static_cast<std::uint64_t>(entry("seed"));
}

Loader::Iterator Loader::begin() {
  Iterator first(*this);
  ++first;
  return first;
}

Loader::Iterator& Loader::Iterator::operator++() {
  refuse_in_trace("Loader", "fetch a batch, which would repeat on every replay; pass each batch as an argument");
  batch_.reset();
  batch_ = loader_->own().next();
  return *this;
}

}  // namespace ferry::data
