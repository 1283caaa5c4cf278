// Every function that can be called by name. tests/capi fails if a public op is missing, or a default differs.
#include <ferry/ferry.h>

#include "capi/rows.h"

namespace ferry::capi {

FERRY_CHOICES(MemoryFormat, contiguous, channels_last)
FERRY_CHOICES(comm::Reduce, sum, mean, min, max)
FERRY_CHOICES(nn::init::Fan, in, out)
FERRY_CHOICES(optim::AdjustLR, original, match_rms_adamw)

FERRY_FIELDS(AttentionOptions, mask, dropout_p, is_causal, scale, enable_gqa, align_to_last_key, window, key_lengths,
             document_offsets, bias)
FERRY_FIELDS(BackwardOptions, retain_graph)
FERRY_FIELDS(GradOptions, grad_outputs, retain_graph, create_graph, allow_unused)
FERRY_FIELDS(nn::init::KaimingOptions, negative_slope, mode)
FERRY_FIELDS(optim::AdamOptions, lr, betas, eps, weight_decay, amsgrad, stochastic_rounding, bf16_state)
FERRY_FIELDS(optim::AdamWOptions, lr, betas, eps, weight_decay, amsgrad, stochastic_rounding, bf16_state)
FERRY_FIELDS(optim::MuonOptions, lr, weight_decay, momentum, nesterov, ns_coefficients, eps, ns_steps, adjust_lr_fn,
             stochastic_rounding, bf16_state)
FERRY_FIELDS(optim::RMSpropOptions, lr, alpha, eps, weight_decay, momentum, centered, stochastic_rounding, bf16_state)
FERRY_FIELDS(optim::SGDOptions, lr, momentum, dampening, weight_decay, nesterov, stochastic_rounding, bf16_state)

namespace {

using comm::Group;

// ---- Methods, and one of each set of overloads, as plain functions

Tensor to(const Tensor& x, std::optional<Device> device, std::optional<DType> dtype) {
  return x.to(device.value_or(x.device())).to(dtype.value_or(x.dtype()));
}
Tensor contiguous(const Tensor& x, MemoryFormat format) { return x.to(format); }
Tensor clone(const Tensor& x) { return x.clone(); }
Tensor detach(const Tensor& x) { return x.detach(); }
void copy_(const Tensor& x, const Operand& value) { x.copy_(value); }
void add_(const Tensor& x, const Operand& other) { x += other; }
void sub_(const Tensor& x, const Operand& other) { x -= other; }
void mul_(const Tensor& x, const Operand& other) { x *= other; }
void div_(const Tensor& x, const Operand& other) { x /= other; }
void requires_grad_(const Tensor& x, bool required) { x.requires_grad_(required); }
void set_grad(const Tensor& x, const Tensor& gradient) { x.set_grad(gradient); }

List gradients(const List& outputs, const List& inputs, const GradOptions& options) {
  return grad(outputs, inputs, options);
}
void save_tensors(const std::string& path, const StateDict& tensors) { save_safetensors(path, tensors); }

List broadcast(const Tensor& x, const Group& group, int root) { return comm::broadcast(x, group, root); }
List scatter(const Tensor& x, const Group& group, int64_t dim, int root) { return comm::scatter(x, group, dim, root); }
Tensor gather_pieces(const List& pieces, const Group& group, int64_t dim, int root) {
  return comm::gather(pieces, group, dim, root);
}
Tensor reduce_add(const List& parts, const Group& group, int root) { return comm::reduce_add(parts, group, root); }
void average_gradients(const List& parameters, const Group& group) { comm::average_gradients(parameters, group); }

template <class Kind, class KindOptions>
std::unique_ptr<optim::Optimizer> make(const List& parameters, const KindOptions& options) {
  return std::make_unique<Kind>(parameters, options);
}

// clang-format off
constexpr Row kRows[] = {
    OP(scaled_dot_product_attention, "q, k, v"),

    OP(to, "x, device=, dtype="),
    OP(contiguous, "x, memory_format="),
    OP(clone, "x"), OP(detach, "x"),
    OP(copy_, "x, value"),
    OP(add_, "x, other"), OP(sub_, "x, other"), OP(mul_, "x, other"), OP(div_, "x, other"),
    row<nn::init::uniform_>("init.uniform_", "tensor, low=0, high=1"),
    row<nn::init::normal_>("init.normal_", "tensor, mean=0, std=1"),
    row<nn::init::constant_>("init.constant_", "tensor, value"),
    row<nn::init::xavier_uniform_>("init.xavier_uniform_", "weight, gain=1"),
    row<nn::init::xavier_normal_>("init.xavier_normal_", "weight, gain=1"),
    row<nn::init::kaiming_uniform_>("init.kaiming_uniform_", "weight"),
    row<nn::init::kaiming_normal_>("init.kaiming_normal_", "weight"),

    OP(requires_grad_, "x, requires_grad=true"),
    OP(set_grad, "x, gradient"),
    OP(backward, "outputs, grad_outputs="),
    row<gradients>("grad", "outputs, inputs"),
    OP(clip_grad_norm_, "parameters, max_norm, norm_type=2"),
    OP(clip_grad_value_, "parameters, clip_value"),
    row<make<optim::SGD, optim::SGDOptions>>("SGD", "parameters"),
    row<make<optim::Adam, optim::AdamOptions>>("Adam", "parameters"),
    row<make<optim::AdamW, optim::AdamWOptions>>("AdamW", "parameters"),
    row<make<optim::RMSprop, optim::RMSpropOptions>>("RMSprop", "parameters"),
    row<make<optim::Muon, optim::MuonOptions>>("Muon", "parameters"),

    row<broadcast>("comm.broadcast", "x, group, root=0"),
    row<scatter>("comm.scatter", "x, group, dim=0, root=0"),
    row<gather_pieces>("comm.gather", "pieces, group, dim=0, root=0"),
    row<reduce_add>("comm.reduce_add", "parts, group, root=0"),
    row<comm::all_reduce>("comm.all_reduce", "parts, group, reduce="),
    row<comm::all_gather>("comm.all_gather", "pieces, group, dim=0"),
    row<comm::reduce_scatter>("comm.reduce_scatter", "parts, group, dim=0, reduce="),
    row<comm::all_to_all>("comm.all_to_all", "parts, group, split_dim, cat_dim"),
    row<comm::send>("comm.send", "x, group, src, dst"),
    row<comm::receive>("comm.receive", "group, src, dst"),
    row<comm::barrier>("comm.barrier", "group"),
    row<average_gradients>("comm.average_gradients", "parameters, group"),
    row<comm::shard>("comm.shard", "x, group, dim=0"),
    row<comm::replicate>("comm.replicate", "x, group"),
    row<comm::to_local>("comm.to_local", "x"),

    row<save_tensors>("save_safetensors", "path, tensors"),
    OP(save_npy, "path, tensor"),
    OP(load_safetensors, "path"), OP(load_npy, "path"), OP(load_npz, "path"), OP(load_idx, "path"),
};
// clang-format on

}  // namespace

std::span<const Row> table() {
  static const std::vector<Row>& all = *[] {
    auto* rows = new std::vector<Row>();
    for (const std::span<const Row> part :
         {op_rows(), math_rows(), indexing_rows(), layer_rows(), std::span<const Row>(kRows)}) {
      rows->insert(rows->end(), part.begin(), part.end());
    }
    return rows;
  }();
  return all;
}

}  // namespace ferry::capi
