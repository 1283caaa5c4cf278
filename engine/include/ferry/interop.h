// Sharing memory, streams and kernels with the host program and with other libraries. docs/interop.md has examples.
#pragma once

#include <ferry/export.h>
#include <ferry/tensor.h>

#include <functional>
#include <optional>
#include <string>
#include <vector>

struct CUstream_st;  // cudaStream_t and CUstream point to it, and a null one is CUDA's default stream
struct DLManagedTensor;
struct DLManagedTensorVersioned;

namespace FERRY_PUBLIC ferry {

// ---- Memory. The tape does not see what the host writes, nor that two wrapped buffers overlap.

struct BlobOptions {
  std::optional<Strides> strides = {};  // in elements, and not negative; row-major unless given
  Device device = {};                   // where the memory is
  bool read_only = false;               // writing the tensor is then an error

  /// Is called once, with the address, when no tensor and no queued work uses the memory any more. It must not throw.
  /// For a GPU that is in some later call, at the latest in the next `synchronize` of the device.
  std::function<void(void*)> deleter = {};
};

/// A tensor on the host's own memory, which is aligned for `dtype`. If it throws, the deleter is never called.
Tensor from_blob(void* data, DType dtype, const Shape& shape, const BlobOptions& options = {});

/// The address of the first element. It holds while the tensor or a view of it lives, until its module is moved.
void* data_ptr(const Tensor& x);

// ---- Streams. These order work on the GPU, and the host does not wait. For a CPU tensor they do nothing.

/// What `stream` is given from now on waits for ferry's queued work on `x`.
void hand_to_stream(const Tensor& x, CUstream_st* stream);

/// ferry's work on `x` from now on, and the release of its memory, wait for what `stream` has been given so far.
void take_from_stream(const Tensor& x, CUstream_st* stream);

// ---- DLPack, without copies. No history crosses it.

/// `stream` is the one that the consumer works on. It must last until the consumer has called the deleter.
[[nodiscard]] DLManagedTensorVersioned* to_dlpack(const Tensor& x, CUstream_st* stream = nullptr);

/// For a consumer from before DLPack 1.0.
[[nodiscard]] DLManagedTensor* to_dlpack_unversioned(const Tensor& x, CUstream_st* stream = nullptr);

/// Takes over `managed`, unless it throws. Its values are ready behind the work that `stream` has been given. Pinned
/// host memory is a CPU tensor, so wait for the stream first.
Tensor from_dlpack(DLManagedTensorVersioned* managed, CUstream_st* stream = nullptr);
Tensor from_dlpack(DLManagedTensor* managed, CUstream_st* stream = nullptr);

// ---- Kernels

/// The host's own code as a primitive. It has no derivative: call it from a `Function` to give it one.
struct CustomKernel {
  struct Array {
    void* data;
    DType dtype;
    Shape shape;
    Strides strides;
  };

  struct Launch {
    Device device;
    CUstream_st* stream;                 // null on the CPU
    std::vector<Array> inputs, outputs;  // the outputs are new and row-major
  };

  struct Output {
    Shape shape;
    DType dtype = f32;
  };

  std::string name;

  /// Each computes all of the outputs from the inputs alone, and makes no call to ferry. `cuda` queues its work on the
  /// stream and never waits, since a compiled step records that work once and replays it. One may be left out.
  std::function<void(const Launch&)> cpu = {}, cuda = {};

  /// Checks the inputs, and describes the outputs. Without it there is one, with the first input's shape and dtype.
  std::function<std::vector<Output>(const std::vector<Tensor>& inputs)> outputs = {};

  /// Whether the code follows its inputs' strides. If not, they are made row-major for it.
  bool strided = false;

  std::vector<Tensor> operator()(const std::vector<Tensor>& inputs) const;
};

}  // namespace ferry
