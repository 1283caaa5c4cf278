// Trains a decoder on packed documents, in a run that can be stopped and resumed. docs/finetuning.md has more.
#pragma once

#include <ferry/models/causal_lm.h>
#include <ferry/models/documents.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

namespace FERRY_PUBLIC ferry {
namespace models {

struct FinetuneProgress {
  std::int64_t step = 0, steps = 0;          // how many are done, and how many there will be
  std::optional<double> loss = {};           // the mean since the last report; the report at the start has none
  std::optional<double> held_out_loss = {};  // if it was measured now
  double tokens_per_second = 0, seconds_left = 0;
};

struct FinetuneOptions {
  std::int64_t batch_size = 8;             // the rows in a step, over all devices
  double epochs = 1;                       // passes over the data
  std::optional<std::int64_t> steps = {};  // in place of epochs
  std::optional<double> lr = {};           // AdamW's peak rate: 2e-4 for adapters and 2e-5 for all weights unless given
  double warmup = 0.03;                    // the share of the steps in which the rate climbs; it then falls as a cosine
  double weight_decay = 0;                 // of the matrices
  double max_grad_norm = 1;
  std::uint64_t seed = 0;  // of the order of the rows

  std::int64_t micro_batches = 1;  // a divisor of batch_size: a step goes in this many parts, which take less memory
  bool autocast = false;           // computes in bf16
  std::optional<Device> batch_device = {};  // the model's unless given. On a mesh, give the axis of the data

  // In steps. The last step also reports, measures the held-out loss and saves; with 0, only it does.
  std::int64_t report_every = 1, evaluate_every = 100, save_every = 500;
  bool overwrite = false;  // whether the folder may hold anything but this run

  /// Called in the first process.
  std::function<void(const FinetuneProgress&)> on_progress = {};

  /// Asked at each report. If it is true in any process, all of them save and return.
  std::function<bool()> should_stop = {};

  bool fp8 = false;  // computes in bf16, and the blocks' large matmuls in FP8
};

/// Trains the parameters that require gradients, and writes the model or its adapters into `folder`, with TensorBoard's
/// logs. Returns false if it was stopped: the same call then resumes, on any devices. Every process makes the call.
bool finetune(CausalLM& model, const PackedData& data, const std::string& folder, const FinetuneOptions& options = {});

}  // namespace models
}  // namespace ferry
