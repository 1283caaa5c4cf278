// Connectionist temporal classification: checks the arguments, and lists each target's states, which are its labels
// with a blank before, between and after them. The engine sums the paths through those.
#include "engine/ops/ctc.h"

#include <ferry/create.h>
#include <ferry/losses.h>

#include <algorithm>

#include "engine/formula/formula.h"
#include "engine/ops/in_range.h"
#include "engine/ops/internal.h"

namespace ferry {
namespace {

constexpr const char* kCtc = "ctc_loss";

Tensor ctc_lengths(const char* role, const Tensor& lengths, int64_t batch) {
  if (lengths.dim() > 1 || lengths.numel() != batch) {
    fail(kCtc, role, " has shape ", lengths.shape(), "; give one for each sample: [", batch, ']');
  }
  return reshape(checked_index(kCtc, lengths), {batch, 1});
}

/// The targets as [batch, longest], with blanks beyond their lengths. No more labels than `steps` can be reached.
Tensor padded_targets(const Tensor& targets, const Tensor& lengths, int64_t steps, int64_t blank) {
  const int64_t longest = std::min(targets.size(-1), steps);
  const Tensor places = arange(longest, {i64, targets.device()}), within = places < lengths;
  if (targets.dim() == 2) return where(within, narrow(targets, 1, 0, longest), blank);
  const Tensor ends =
      in_range("ctc_loss: target_lengths add up to {}, which is more than the targets hold; shorten them",
               cumsum(lengths, 0), targets.numel() + 1);
  const Tensor index = where(within, ends - lengths + places, 0);
  return where(within, gather(expand(targets, {index.size(0), targets.numel()}), 1, index), blank);
}

}  // namespace

Tensor ctc_loss(const Tensor& log_probs, const Tensor& targets, const Tensor& input_lengths,
                const Tensor& target_lengths, const CTCOptions& options) {
  check_same_device(kCtc, {log_probs, targets, input_lengths, target_lengths});
  check_floating(kCtc, log_probs);
  const bool batched = log_probs.dim() == 3;
  const int64_t batch = batched ? log_probs.size(1) : 1;
  if ((!batched && log_probs.dim() != 2) || (targets.dim() != 1 && (targets.dim() != 2 || targets.size(0) != batch))) {
    fail(kCtc, "log_probs has shape ", log_probs.shape(), " and the targets ", targets.shape(),
         "; they must be [steps, batch, classes], and [batch, longest] or one list");
  }
  const int64_t steps = log_probs.size(0), classes = log_probs.size(-1), blank = options.blank;
  if (blank < 0 || blank >= classes) fail(kCtc, "blank is ", blank, " and there are ", classes, " classes; name one");
  const Tensor durations = in_range("ctc_loss: an input length is {}; each must be from 0 to the number of steps",
                                    ctc_lengths("input_lengths", input_lengths, batch), steps + 1);
  const Tensor lengths = in_range("ctc_loss: a target length is {}; each must be from 0 to the length of the targets",
                                  ctc_lengths("target_lengths", target_lengths, batch), targets.size(-1) + 1);

  const Tensor labels = in_range("ctc_loss: a target is {}; each must name a class",
                                 padded_targets(checked_index(kCtc, targets), lengths, steps, blank), classes);
  const int64_t count = 2 * labels.size(1) + 1;
  const Tensor states = embed(labels, {batch, count}, {0, 1}, {1, 2}, blank);
  const Tensor may_skip = states != narrow(pad(states, {2, 0}, blank), 1, 0, count);
  const Tensor scores = reshape(log_probs, {steps, batch, classes}).to(wide(log_probs.dtype()));
  const Tensor emissions = gather(scores, 2, expand(states, {steps, batch, count}));
  Tensor losses = -ctc_log_likelihood(emissions, may_skip, durations, lengths);
  if (options.zero_infinity) losses = where(losses == kInfinity, 0, losses);
  switch (options.reduction) {
    case Reduction::mean: losses = mean(losses / maximum(squeeze(lengths, 1), 1)); break;
    case Reduction::batchmean: losses = mean(losses); break;
    case Reduction::sum: losses = sum(losses); break;
    case Reduction::none: losses = batched ? losses : squeeze(losses, 0); break;
  }
  return autocast_dtype() ? losses : losses.to(log_probs.dtype());
}

}  // namespace ferry
