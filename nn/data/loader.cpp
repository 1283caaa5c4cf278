// A loader's position in its samples, and the loops that move it.
#include <ferry/autograd.h>
#include <ferry/data.h>

#include <algorithm>
#include <set>
#include <utility>

#include "comm/groups/agreement.h"
#include "comm/groups/dry_job.h"
#include "engine/dispatch/stages/trace.h"
#include "engine/files/mapping.h"
#include "nn/data/batch_maker.h"
#include "nn/data/order.h"
#include "nn/data/prefetcher.h"
#include "nn/support/atomic_load.h"
#include "nn/support/checks.h"

namespace ferry::data {
namespace {

constexpr const char* kCall = "Loader";
constexpr int kTriesPerBatch = 3;
constexpr const char* kNoBatchInTrace =
    "fetch a batch, which would repeat on every replay; pass each batch as an argument";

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

/// Rows of mapped files are read one by one, so that each can leave memory before the next comes.
Dataset mapped_rows(const std::vector<Tensor>& tensors) {
  return {.size = common_length(tensors),
          .get =
              [tensors](int64_t index) {
                Sample sample;
                for (const Tensor& field : tensors) sample.push_back(files::read_mapped(field[index]));
                return sample;
              },
          .computed_order = true};
}

}  // namespace

struct Loader::State {
  State(std::unique_ptr<Sampler> sampler, std::vector<Tensor> tensors, Collate collate, const LoaderOptions& options)
      : sampler(std::move(sampler)), options(options), maker(std::move(tensors), std::move(collate), options) {
    check_range(kCall, "prefetch", options.prefetch, 0, 1024);
    check_range(kCall, "num_workers", options.num_workers, 0, 1024);
    if (options.prefetch == 0 && options.num_workers > 1) {
      fail(kCall, "num_workers is ", options.num_workers,
           ", but with a prefetch of 0 there is no thread; raise prefetch");
    }
  }

  std::unique_ptr<Sampler> sampler;
  LoaderOptions options;
  BatchMaker maker;
  int64_t epoch = 0;
  Position position, batch_end;    // the batch that was last tried lies between them, unless it has been passed
  std::weak_ptr<const void> loop;  // what the iterators of the latest loop hold
  bool gave_last = false;          // that loop has had the epoch's last batch
  int failures = 0;                // how often the batch at the position has thrown
  std::set<std::string> skipped;
  std::optional<Prefetcher<Selection, BatchMaker::Prepared>> prefetcher;  // for the rest of this epoch; stops first

  /// Whether a loop was left in the last batch, so that the next epoch is due.
  bool is_spent() const { return gave_last && loop.expired(); }

  void go_to(int64_t to_epoch, Position to_position) {
    prefetcher.reset();
    epoch = to_epoch;
    position = std::move(to_position);
    gave_last = false;
    failures = 0;
  }

  void pass_batch() {
    position = batch_end;
    gave_last = sampler->is_end(position);
    failures = 0;
  }

  void start() {
    if (maker.mesh() != nullptr) {
      comm::agree(kCall, maker.mesh()->state(),
                  {.call = concat("epoch ", epoch, " of a Loader from sample ", position.sample, " of ",
                                  sampler->describe(), " in batches of ", options.batch_size,
                                  options.shuffle ? concat(", shuffled by seed ", options.seed) : "")});
    }
    const StageStack plain = plain_settings();
    auto select = [plain, next = sampler->start(epoch, split_mix(options.seed, epoch), position)] {
      const SettingsScope own_settings(plain);
      return next();
    };
    auto prepare = [this, plain](Selection selection) {
      const SettingsScope own_settings(plain);
      return maker.prepare(std::move(selection));
    };
    // Only this thread has a dry run's GPU.
    const auto ahead = comm::DryJob::active == nullptr ? options.prefetch : 0;
    prefetcher.emplace(ahead > 0 ? options.num_workers : 0, ahead, std::move(select), std::move(prepare));
  }

  /// Every exception comes out. Its batch stays at the position for the next loop, but only for a few tries, so that
  /// it cannot block the epoch.
  std::optional<Batch> next() {
    while (!sampler->is_end(position)) {
      if (!prefetcher) start();
      if (!prefetcher->wait())
        fail(kCall, "the wait for a batch was interrupted; the next loop starts with that batch");
      batch_end = position;
      try {
        BatchMaker::Prepared prepared = prefetcher->take().value();
        const bool ends_stream = prepared.selection.indices.empty();
        batch_end = prepared.selection.end;
        skipped.insert(prepared.skipped.begin(), prepared.skipped.end());
        std::optional<Batch> batch = maker.finish(std::move(prepared));
        if (ends_stream) break;
        pass_batch();
        if (batch) return batch;
      } catch (...) {
        prefetcher.reset();
        if (++failures == kTriesPerBatch) pass_batch();
        throw;
      }
    }
    go_to(epoch + 1, {});
    return std::nullopt;
  }
};

Loader::Loader(const std::vector<Tensor>& tensors, const LoaderOptions& options) {
  const Dataset rows{.size = common_length(tensors)};
  state_ = std::ranges::any_of(tensors, files::is_mapped)
               ? Loader(mapped_rows(tensors), options).state_
               : std::make_unique<State>(index_sampler(rows, options), tensors, nullptr, options);
}

Loader::Loader(Dataset dataset, const LoaderOptions& options) {
  if (!dataset.get) fail(kCall, "the Dataset has no get function; give it one from an index to a sample");
  Collate collate = std::exchange(dataset.collate, nullptr);
  state_ = std::make_unique<State>(index_sampler(std::move(dataset), options), std::vector<Tensor>(),
                                   std::move(collate), options);
}

Loader::Loader(IterableDataset stream, const LoaderOptions& options) {
  Collate collate = std::exchange(stream.collate, nullptr);
  state_ = std::make_unique<State>(stream_sampler(std::move(stream), options), std::vector<Tensor>(),
                                   std::move(collate), options);
}

Loader::Loader(Loader&&) noexcept = default;
Loader& Loader::operator=(Loader&&) noexcept = default;
Loader::~Loader() = default;

Loader::State& Loader::own() const {
  if (state_ == nullptr) fail("Loader", "it has been moved from; use the one that it was moved to");
  return *state_;
}

int64_t Loader::size() const { return own().sampler->batches(); }

int64_t Loader::epoch() const { return own().epoch + (own().is_spent() ? 1 : 0); }

void Loader::set_epoch(int64_t epoch) {
  check_range("Loader::set_epoch", "the epoch", static_cast<double>(epoch), 0, kLargestCount);
  own().go_to(epoch, {});
}

std::vector<std::string> Loader::skipped() const { return {own().skipped.begin(), own().skipped.end()}; }

StateDict Loader::state_dict() const {
  StateDict state = own().sampler->save(own().is_spent() ? Position() : own().position);
  state["seed"] = whole_entry(static_cast<int64_t>(own().options.seed));
  state["epoch"] = whole_entry(epoch());
  return state;
}

void Loader::load_state_dict(const StateDict& state) {
  load_atomically(kLoaderLoad, nullptr, [&]() -> Commit {
    StateDict wanted = state_dict();
    const auto cursor = state.find(kCursorKey);  // its length is the reader's affair
    if (wanted.contains(kCursorKey) && cursor != state.end() && cursor->second.defined())
      wanted[kCursorKey] = cursor->second;
    check_state_fits(kLoaderLoad, wanted, state);
    Position position = own().sampler->load(state);
    const auto epoch = state.at("epoch").item<int64_t>(), seed = state.at("seed").item<int64_t>();
    check_range(kLoaderLoad, "epoch", static_cast<double>(epoch), 0, kLargestCount);
    return [this, epoch, seed, position = std::move(position)]() mutable {
      own().go_to(epoch, std::move(position));
      own().options.seed = static_cast<std::uint64_t>(seed);
    };
  });
}

Loader::Iterator Loader::begin() {
  refuse_in_trace(kCall, kNoBatchInTrace);
  State& state = own();
  if (state.gave_last) state.go_to(state.epoch + 1, {});
  Iterator first(*this);
  state.loop = first.loop_ = std::make_shared<char>();
  first.fetch();
  return first;
}

void Loader::Iterator::fetch() {
  batch_.reset();
  batch_ = loader_->own().next();
  ended_ = !batch_;
}

const Batch& Loader::Iterator::operator*() const {
  if (batch_) return *batch_;
  fail(kCall, ended_ ? "the iterator is at the end of the epoch; call begin() for the next one"
                     : "the iterator's batch could not be made; go on to the next with ++");
}

Loader::Iterator& Loader::Iterator::operator++() {
  refuse_in_trace(kCall, kNoBatchInTrace);
  State& state = loader_->own();
  if (state.loop.lock() != loop_) {
    fail(kCall, "another loop over this loader began inside this one, and the two share one position; give the inner",
         " loop a Loader of its own");
  }
  if (state.failures > 0) state.pass_batch();
  fetch();
  return *this;
}

}  // namespace ferry::data
