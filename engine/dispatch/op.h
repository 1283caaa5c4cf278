// Op, the base class of primitives, and `apply`, which sends one down the stages of stage.h.
// Most public ops are compositions or formulas (formula.h) and need no primitive of their own.
#pragma once

#include <ferry/autograd.h>
#include <ferry/precision.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>

#include "engine/dispatch/attributes.h"
#include "engine/tensor/tensor_impl.h"
#include "kernels/runtime/dispatch.h"
#include "kernels/support/scoped.h"

namespace ferry {

class Backward;
struct Axes;
struct Piece;

using Inputs = std::span<const Tensor>;
using Outputs = std::span<const Tensor>;

enum class OpClass {
  pointwise,   // each element on its own, after broadcasting
  reduction,   // reduces some dims
  view,        // new layouts for the first input's memory; runs no kernel
  movement,    // puts elements in other places
  matmul,      // contracts two tensors
  per_sample,  // mixes the trailing dims, and is batched over the leading ones
  transfer,    // crosses devices, and orders its own streams
  collective,  // likewise, among the ranks of a group
  opaque,      // the user's own
};

/// What autocast does to a primitive's floating inputs.
enum class Precision { unchanged, reduced };

/// The layout, dtype and device of an output, as the shape rule infers them.
struct Spec {
  Layout layout;
  DType dtype = f32;
  std::optional<Device> device = {};  // the inputs' unless given
};
using Specs = SmallVector<Spec, 3>;

/// Some of an op's inputs and outputs: bit i stands for tensor i, and the top bit for all later ones too.
struct OperandSet {
  std::uint64_t inputs = 0, outputs = 0;

  bool has_input(std::size_t index) const { return (inputs & bit_of(index)) != 0; }
  bool has_output(std::size_t index) const { return (outputs & bit_of(index)) != 0; }

 private:
  static std::uint64_t bit_of(std::size_t index) { return std::uint64_t{1} << std::min<std::size_t>(index, 63); }
};

/// Those that a derivative reads.
using Saves = OperandSet;

/// Which inputs need a gradient.
using Needs = SmallVector<bool, 8>;

/// A primitive with its arguments, other than the tensors: a kind and its attributes. It is immutable, and the tape
/// keeps it.
class Op {
 public:
  virtual ~Op() = default;

  /// Identifies the class: no two classes have the same kind.
  virtual std::string_view kind() const = 0;

  /// The call that the user made, for messages.
  virtual std::string_view name() const { return kind(); }

  /// Everything besides the inputs that decides the outputs' values. Devices and memory order are left out, since they
  /// differ among processes that make the same call.
  virtual Attributes attributes() const = 0;

  /// A checked downcast: null unless the op is a `Primitive`.
  template <class Primitive>
  const Primitive* as() const {
    return kind() == Primitive::kKind ? static_cast<const Primitive*>(this) : nullptr;
  }

  bool operator==(const Op& other) const { return kind() == other.kind() && attributes() == other.attributes(); }

  /// Of the kind and the attributes; the same in every process.
  std::uint64_t hash() const;

  virtual OpClass op_class() const = 0;
  bool crosses_devices() const {
    const OpClass own = op_class();
    return own == OpClass::transfer || own == OpClass::collective;
  }

  virtual Precision precision() const { return Precision::unchanged; }

  /// The shape rule. It throws on bad inputs, before anything has changed.
  virtual Specs infer(Inputs inputs) const = 0;

  /// Queues the kernels on the compute stream of the first output's device. A compiled step calls it again for every
  /// replay, so it makes no tensors, applies no ops and reads nothing on the host.
  virtual void run(kernels::Stream& /*stream*/, Inputs /*inputs*/, Outputs /*outputs*/) const {}

  virtual Saves saves(const Needs& /*needs*/) const { return {}; }
  virtual bool is_differentiable(std::size_t /*output*/) const { return true; }

  /// The inputs' gradients, written with ordinary ops. One that is not needed, or is zero, may be left undefined.
  virtual Tensors backward(const Backward& pass) const = 0;

  /// A fused primitive also has a decomposition into simpler ops, which runs when its kernel refuses the inputs.
  virtual bool kernel_accepts(Inputs /*inputs*/) const { return true; }
  virtual std::optional<Tensors> decompose(Inputs /*inputs*/) const { return std::nullopt; }

  /// For `compile`: writes the outputs with formulas, which fuse with their neighbours. False keeps the kernel.
  virtual bool lower(Inputs /*inputs*/, Outputs /*outputs*/) const { return false; }

  /// An op as a matmul of two inputs, plus the third, if any, as a bias. Dims count back from the last, which is 1.
  struct MatmulForm {
    std::size_t left, right;                        // the inputs that give the result its rows and its columns
    std::size_t left_contracted, right_contracted;  // their contracted dims
    std::size_t columns;                            // the result's dim of columns
  };

  /// For `compile`, which may then fuse the matmul with the ops that read its result.
  virtual std::optional<MatmulForm> as_matmul() const { return std::nullopt; }

  /// For `compile`: the operands whose rows may lie further apart than when the op was applied, if they stay aligned.
  virtual OperandSet takes_spaced_rows(const Device& /*device*/) const { return {}; }

  /// For a dry run, which otherwise times a kernel by its bytes alone.
  virtual double multiply_adds(Inputs /*inputs*/, Outputs /*outputs*/) const { return 0; }

  /// Whether the op exists to report bad values, so that `compile` keeps it even if nothing reads its outputs.
  virtual bool is_check() const { return false; }

  /// The sharding rule (axes.h). By default a pointwise op can be split along any dim, a per-sample op along any but
  /// the last, and the others run on whole tensors.
  virtual Axes axes(Inputs inputs, Outputs outputs) const;

  /// The op that computes one rank's shard, or null if this one can. Only an op that stores sizes needs to override it.
  virtual std::shared_ptr<const Op> for_piece(const Piece& /*piece*/) const { return nullptr; }

 protected:
  /// `lower` by way of `decompose`.
  bool write_decomposition(Inputs inputs, Outputs outputs) const;
};

/// `cumsum(dim=1, from_end=false)`
std::ostream& operator<<(std::ostream& out, const Op& op);

using OpPointer = std::shared_ptr<const Op>;

/// Runs a primitive into new tensors, and records it if a gradient may be asked for.
Tensors apply_all(const OpPointer& op, Inputs inputs);

/// For a primitive with one output.
template <class Primitive>
Tensor apply(Primitive op, std::initializer_list<Tensor> inputs) {
  return std::move(apply_all(std::make_shared<const Primitive>(std::move(op)), {inputs.begin(), inputs.size()})[0]);
}

/// Runs a primitive into existing tensors. This is the only way that a tensor changes, and the tape does not see it:
/// `record_overwrite` in history.h adds that.
void apply_into(const OpPointer& op, Inputs inputs, Outputs targets);

}  // namespace ferry
