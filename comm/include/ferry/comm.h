// Collectives: linear maps from one tensor a rank to another. Each is differentiable to any order, takes any dtype and
// layout, and gives new tensors. Across processes, the loss is the sum of what they all call `backward` on.
#pragma once

#include <ferry/gradcheck.h>
#include <ferry/group.h>
#include <ferry/tensor.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

namespace FERRY_PUBLIC ferry {
namespace comm {

// ---- Among the devices of this process

/// A copy of `x` on each device. Its backward is `reduce_add`.
std::vector<Tensor> broadcast(const Tensor& x, const std::vector<Device>& devices);

/// `x` cut along `dim` into one piece a device. The first pieces take the remainder; some may be empty.
std::vector<Tensor> scatter(const Tensor& x, const std::vector<Device>& devices, std::int64_t dim = 0);

/// The pieces joined along `dim` on `destination`.
Tensor gather(const std::vector<Tensor>& pieces, const Device& destination, std::int64_t dim = 0);

/// The sum of the parts on `destination`.
Tensor reduce_add(const std::vector<Tensor>& parts, const Device& destination);

// ---- Among the ranks of a group. Every process of the group makes the same calls in the same order, and a list holds
// one tensor for each rank that this process owns. A process that gets no result gets a token: a 0-d zero to call
// `backward` on, or to add to its loss.

/// Min and max have no gradient, and refuse a tensor that requires one.
enum class Reduce { sum, mean, min, max };

/// `x` is read only in the process that owns `root`; the others may pass an undefined tensor.
std::vector<Tensor> broadcast(const Tensor& x, const Group& group, int root = 0);
std::vector<Tensor> scatter(const Tensor& x, const Group& group, std::int64_t dim = 0, int root = 0);

Tensor gather(const std::vector<Tensor>& pieces, const Group& group, std::int64_t dim = 0, int root = 0);
Tensor reduce_add(const std::vector<Tensor>& parts, const Group& group, int root = 0);

std::vector<Tensor> all_reduce(const std::vector<Tensor>& parts, const Group& group, Reduce reduce = Reduce::sum);

/// The pieces may differ in size along `dim`.
std::vector<Tensor> all_gather(const std::vector<Tensor>& pieces, const Group& group, std::int64_t dim = 0);

/// The reduction of the parts, cut as `scatter` cuts.
std::vector<Tensor> reduce_scatter(const std::vector<Tensor>& parts, const Group& group, std::int64_t dim = 0,
                                   Reduce reduce = Reduce::sum);

/// Each rank scatters its tensor along `split_dim`, and joins what it is sent along `cat_dim`.
std::vector<Tensor> all_to_all(const std::vector<Tensor>& parts, const Group& group, std::int64_t split_dim,
                               std::int64_t cat_dim);

/// Moves `x` from rank `from` to rank `to`; no other rank takes part. The sender waits until the receiver has called
/// `receive`, and gets a token. A process that owns both ranks calls only `send`, and gets the moved tensor.
Tensor send(const Tensor& x, const Group& group, int from, int to);
Tensor receive(const Group& group, int from, int to);

/// Returns once every rank has called it and has finished the work queued on its device.
void barrier(const Group& group);

// ---- For code that is written for one rank

struct AverageOptions {
  std::size_t bucket_bytes = std::size_t{25} << 20;  // gradients are joined up to this size for each `all_reduce`
};

/// Replaces each parameter's gradient with its mean over the ranks. A rank without one counts as zero, and a parameter
/// that has none on any rank is left without. `replicas` holds the parameters of each rank that this process owns.
void average_gradients(const std::vector<std::vector<Tensor>>& replicas, const Group& group,
                       const AverageOptions& options = {});
void average_gradients(const std::vector<Tensor>& parameters, const Group& group, const AverageOptions& options = {});

/// `ferry::gradcheck` for a function that every process of `group` runs on inputs of its own. It checks each output of
/// each process against each input of each, and all get the same report. There, input 0 and output 0 stand for all of
/// them, flattened and joined in the order of the ranks.
GradcheckReport gradcheck(const std::function<std::vector<Tensor>(const std::vector<Tensor>&)>& function,
                          const std::vector<Tensor>& inputs, const Group& group, const GradcheckOptions& options = {});

}  // namespace comm
}  // namespace ferry
