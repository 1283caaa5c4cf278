// One step of a pipeline. What a stage receives has no history, so each has a tape of its own for each micro-batch, and
// no backward pass involves another stage.
//
// A dry run has no other process to say what it sends. So it also runs the other stages' forward passes, which on their
// slices give only shapes, and takes each of their gradients to be shaped as its tensor.
#include <ferry/autograd.h>
#include <ferry/ops.h>
#include <ferry/random.h>

#include <algorithm>
#include <typeinfo>
#include <utility>

#include "comm/groups/dry_job.h"
#include "engine/dispatch/stages/built_in.h"
#include "nn/training/pipeline_schedule.h"
#include "nn/training/pipeline_state.h"

namespace ferry::nn {
namespace {

bool gets_gradient(const Tensor& x) { return x.defined() && x.requires_grad(); }

/// An op on another process's slice chooses no splits. This gives its result those of `input` that fit.
Tensor split_like_input(const Tensor& x, const Tensor& input) {
  if (!x.defined() || !input.defined() || !is_elsewhere(x)) return x;
  Distribution kept;
  for (const Split& split : distribution_of(input).splits) {
    if (split.dim < x.shape().size() && x.shape()[split.dim] == input.shape()[split.dim]) kept = kept.with(split);
  }
  const Tensor result = declare(impl(x).layout.packed(), x.dtype(), x.device());
  comm::fill(result, kept, {});
  return result.requires_grad_(x.requires_grad());
}

/// A stage's copy of a tied tensor that lies with another stage.
struct StandIn {
  const Pipeline::State::Tie* tie;
  Tensor copy = {};
};

/// In its scope, the handles of the tensors that a stage borrows lead to its copies.
class Borrowing {
 public:
  Borrowing(const std::vector<StandIn>& stand_ins, std::size_t stage) : stand_ins_(stand_ins), stage_(stage) { swap(); }
  Borrowing(const Borrowing&) = delete;
  Borrowing& operator=(const Borrowing&) = delete;
  ~Borrowing() { swap(); }

 private:
  void swap() const {
    for (const auto& [tie, copy] : stand_ins_) {
      if (tie->borrower == stage_) std::swap(impl(tie->member), impl(copy));
    }
  }

  const std::vector<StandIn>& stand_ins_;
  std::size_t stage_;
};

class PipelineRun {
 public:
  PipelineRun(const Pipeline::State& state, const std::vector<Pipeline::Batch>& batches, const Operand& total)
      : state_(state),
        batches_(batches),
        total_(total),
        last_(state.stages.size() - 1),
        work_(state.stages.size(), std::vector<Work>(batches.size())) {}

  Tensor run() && {
    if (is_dry_) comm::DryJob::active->note_pipeline(last_ + 1, batches_.size());
    for (const Pipeline::State::Tie& tie : state_.ties) {
      const comm::Parcel lent = send_with_flags({{tie.member}}, tie.owner, tie.borrower);
      stand_ins_.push_back({&tie, lent.tensors[0]});
    }
    for (const PipelineAction& action : pipeline_actions(state_.options.schedule, last_ + 1, batches_.size())) {
      perform(action);
    }
    for (const auto& [tie, copy] : trains_ ? stand_ins_ : std::vector<StandIn>()) {
      const bool is_modelled = is_dry_ && !is_here(tie->borrower) && copy.requires_grad();
      const Tensor gradient = send({{is_modelled ? copy.detach() : copy.grad()}}, tie->borrower, tie->owner).tensors[0];
      if (gradient.defined() && is_here(tie->owner)) tie->member.backward(gradient);
    }
    const comm::Parcel result =
        hand_over(kPipelineCall, {{loss_}, {static_cast<int64_t>(last_draw_)}}, *state_.slices[last_], state_.mesh);
    default_generator().counter = result.facts[0];
    return result.tensors[0];
  }

 private:
  /// What a stage holds of a micro-batch.
  struct Work {
    std::vector<Tensor> inputs, outputs;
    std::vector<Tensor> gradients;  // of the outputs, and after backward of the inputs
    std::uint64_t draws = 0;        // the generator's counter, which travels with the activations
  };

  bool is_here(std::size_t stage) const { return !state_.slices[stage]->ranks.empty(); }
  bool runs(std::size_t stage) const { return is_dry_ || is_here(stage); }

  void perform(const PipelineAction& action) {
    using Kind = PipelineAction::Kind;
    const std::size_t stage = action.stage, index = action.micro_batch;
    Work& work = work_[stage][index];
    if (action.kind == Kind::forward && runs(stage)) {
      explained(action, [&] { forward(stage, index, work); });
    } else if (action.kind == Kind::backward && runs(stage) && trains_) {
      explained(action, [&] { backward(stage, index, work); });
    } else if (action.kind == Kind::send_activations && (runs(stage) || runs(stage + 1))) {
      comm::Parcel sent = send_with_flags({work.outputs, {static_cast<int64_t>(work.draws)}}, stage, stage + 1);
      work_[stage + 1][index] = {std::move(sent.tensors), {}, {}, static_cast<std::uint64_t>(sent.facts[0])};
      if (!trains_) work = {};
    } else if (action.kind == Kind::send_gradients && (is_here(stage) || is_here(stage - 1)) && trains_) {
      work_[stage - 1][index].gradients = send({std::exchange(work, {}).gradients}, stage, stage - 1).tensors;
    }
  }

  template <class Body>
  void explained(const PipelineAction& action, const Body& body) const {
    const Borrowing borrowing(stand_ins_, action.stage);  // in backward too, where `checkpoint` runs forward again
    try {
      body();
    } catch (const Error& error) {
      if (typeid(error) != typeid(Error)) throw;  // its type tells the caller more
      fail(kPipelineCall, "in stage ", action.stage, ", micro-batch ", action.micro_batch, ", ", error.what());
    }
  }

  comm::Parcel send(const comm::Parcel& parcel, std::size_t from, std::size_t to) const {
    return hand_over(kPipelineCall, parcel, *state_.slices[from], *state_.slices[to]);
  }

  /// The tensors that require a gradient arrive as leaves that do.
  comm::Parcel send_with_flags(comm::Parcel parcel, std::size_t from, std::size_t to) const {
    const std::size_t flags = parcel.facts.size();
    for (const Tensor& x : parcel.tensors) parcel.facts.push_back(trains_ && gets_gradient(x) ? 1 : 0);
    parcel = send(parcel, from, to);
    for (std::size_t i = 0; i < parcel.tensors.size() && runs(to); ++i) {
      if (parcel.facts[flags + i] != 0) parcel.tensors[i].requires_grad_();
    }
    return parcel;
  }

  // How many draws a micro-batch makes is known only once it has left the last stage, so each has a range of the
  // counter to itself. It then draws the same numbers under any schedule, and wherever the model is cut.
  std::uint64_t first_draw_of(std::size_t index) const { return first_draw_ + (std::uint64_t{index} << 32U); }

  void forward(std::size_t stage, std::size_t index, Work& work) {
    if (stage == 0) {
      for (const Tensor& input : batches_[index].inputs) work.inputs.push_back(state_.for_stage(input, 0));
      work.draws = first_draw_of(index);
    }
    default_generator().counter = work.draws;
    work.outputs = state_.stages[stage].forward(work.inputs);
    check_has_history(stage, work);
    for (std::size_t i = 0; i < work.outputs.size() && !is_here(stage) && !work.inputs.empty(); ++i)
      work.outputs[i] = split_like_input(work.outputs[i], work.inputs[0]);
    if (stage == last_) work.outputs = {share_of_loss(work.outputs, batches_[index].target)};
    work.draws = default_generator().counter;
    if (stage != last_) return;

    const Tensor share = work.outputs[0].detach();
    loss_ = loss_.defined() ? loss_ + share : share;
    if (work.draws != first_draw_of(index)) last_draw_ = work.draws;
    if (!trains_) work = {};
  }

  void check_has_history(std::size_t stage, const Work& work) const {
    if (!trains_ || std::ranges::any_of(work.outputs, gets_gradient)) return;
    if (std::ranges::none_of(state_.stages[stage].module->parameters(), gets_gradient) &&
        std::ranges::none_of(work.inputs, gets_gradient)) {
      return;
    }
    fail("forward", "no output has a history, as after a compiled call, so nothing would be trained; compile the step ",
         "that calls Pipeline::step and not the stage, or freeze this stage and those before it");
  }

  Tensor share_of_loss(const std::vector<Tensor>& outputs, const Tensor& target) const {
    if (outputs.size() != 1) fail("forward", "the last stage gave ", outputs.size(), " tensors; let it give one");
    const Tensor summed = state_.summed_loss(outputs[0], state_.for_stage(target, last_));
    check_floating("the loss", summed);
    if (summed.numel() != 1) {
      fail("the loss", "it has shape ", summed.shape(), " and must be one number; compute it with ",
           "{.reduction = Reduction::sum}");
    }
    const Tensor sum = summed.to(promote_types(summed.dtype(), f32));
    const Tensor* count = total_.tensor();
    return reshape(count != nullptr ? div(sum, state_.for_stage(*count, last_)) : div(sum, total_), {});
  }

  void backward(std::size_t stage, std::size_t index, Work& work) const {
    if (!is_here(stage)) {
      const std::vector<Tensor> inputs = std::exchange(work, {}).inputs;
      for (const Tensor& input : inputs) work.gradients.push_back(gets_gradient(input) ? input.detach() : Tensor());
      return;
    }
    std::vector<Tensor> roots, seeds;
    for (std::size_t i = 0; i < work.outputs.size(); ++i) {
      if (!gets_gradient(work.outputs[i]) || (stage != last_ && !work.gradients[i].defined())) continue;
      roots.push_back(work.outputs[i]);
      seeds.push_back(stage != last_ ? work.gradients[i] : Tensor());
    }
    const StageScope reduces_once(Level::sharding, &sharding_stage(index + 1 < batches_.size()));
    if (!roots.empty()) ferry::backward(roots, seeds);
    const std::vector<Tensor> inputs = std::exchange(work, {}).inputs;
    for (std::size_t i = 0; i < inputs.size() && stage > 0; ++i) {
      work.gradients.push_back(gets_gradient(inputs[i]) ? inputs[i].grad() : Tensor());
      if (gets_gradient(inputs[i])) inputs[i].set_grad({});  // a compiled step would keep it to its end
    }
  }

  const Pipeline::State& state_;
  const std::vector<Pipeline::Batch>& batches_;
  const Operand& total_;
  std::size_t last_;  // stage
  bool trains_ = is_grad_enabled(), is_dry_ = comm::is_dry_run(state_.mesh.state());
  std::uint64_t first_draw_ = default_generator().counter, last_draw_ = first_draw_;
  std::vector<StandIn> stand_ins_;
  std::vector<std::vector<Work>> work_;  // by stage and micro-batch
  Tensor loss_;
};

}  // namespace

Tensor Pipeline::State::run(const std::vector<Batch>& micro_batches, const Operand& total) const {
  return PipelineRun(*this, micro_batches, total).run();
}

}  // namespace ferry::nn
