// Each of a convolution's three maps is a graph of one operation.
#include "kernels/ops/convolution.h"

#include <algorithm>

#include "kernels/cuda/cudnn/plan.h"
#include "kernels/cuda/runtime/tuning.h"
#include "kernels/runtime/may_tune.h"

namespace ferry::kernels::cudnn {
namespace {

using enum Convolution::Role;

constexpr std::size_t kLeastWorkspace = 64 << 20;

struct Problem {
  Convolution::Role result;
  DType dtype;
  std::array<std::array<int64_t, 5>, 3> shapes;  // planes leave the last size zero
  Taps taps;
  bool channels_last, deterministic;
  bool widens;  // whether an f32 result is made of half values
  bool tf32;
  bool timed = may_tune;

  auto operator<=>(const Problem&) const = default;
};

/// What cuDNN calls the parts of the operation that computes each role.
struct Names {
  cudnnBackendDescriptorType_t operation;
  Descriptor::Name alpha, beta, taps;
  std::array<Descriptor::Name, 3> tensors;
};

#define FERRY_NAMES(operation, kind, x, w, y)                                                                      \
  {                                                                                                                \
    CUDNN_BACKEND_OPERATION_CONVOLUTION_##operation##_DESCRIPTOR, FERRY_NAME(kind, ALPHA), FERRY_NAME(kind, BETA), \
        FERRY_NAME(kind, CONV_DESC), {                                                                             \
      FERRY_NAME(kind, x), FERRY_NAME(kind, w), FERRY_NAME(kind, y)                                                \
    }                                                                                                              \
  }
#define FERRY_NAME(kind, part) CUDNN_ATTR_OPERATION_CONVOLUTION_##kind##_##part
constexpr std::array<Names, 3> kNames{{FERRY_NAMES(BACKWARD_DATA, BWD_DATA, DX, W, DY),
                                       FERRY_NAMES(BACKWARD_FILTER, BWD_FILTER, X, DW, DY),
                                       FERRY_NAMES(FORWARD, FORWARD, X, W, Y)}};

cudnnDataType_t data_type(DType dtype) {
  if (dtype == f64) return CUDNN_DATA_DOUBLE;
  if (dtype == f32) return CUDNN_DATA_FLOAT;
  if (dtype == bf16) return CUDNN_DATA_BFLOAT16;
  if (dtype == f16) return CUDNN_DATA_HALF;
  throw Refusal(concat("cuDNN is not given ", dtype));
}

Descriptor describe_tensor(const Buffer& buffer, int64_t id) {
  return Descriptor(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
      .set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, data_type(buffer.dtype))
      .set(CUDNN_ATTR_TENSOR_DIMENSIONS, buffer.shape)
      .set(CUDNN_ATTR_TENSOR_STRIDES, buffer.strides)
      .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, id)
      .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, StagedTensors::kAlignment)
      .finalize();
}

/// A problem's taps along each of its spatial dims.
struct SpatialTaps {
  explicit SpatialTaps(const Problem& problem) {
    const Taps& taps = problem.taps;
    const auto add = [&](int64_t apart, int64_t margin, int64_t gap) {
      stride.push_back(apart);
      padding.push_back(margin);
      dilation.push_back(gap);
    };
    if (problem.shapes[x].back() > 0) add(taps.depth.stride, taps.depth.padding, taps.depth.dilation);
    for (const std::size_t side : {0, 1}) add(taps.stride[side], taps.padding[side], taps.dilation[side]);
  }
  Shape stride, padding, dilation;
};

/// cuDNN finds the groups from the shapes.
Descriptor describe_taps(const SpatialTaps& taps, DType dtype) {
  return Descriptor(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)
      .set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, data_type(wide(dtype)))
      .set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, CUDNN_CROSS_CORRELATION)
      .set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, CUDNN_TYPE_INT64, int64_t{std::ssize(taps.stride)})
      .set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, taps.padding)
      .set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, taps.padding)
      .set(CUDNN_ATTR_CONVOLUTION_DILATIONS, taps.dilation)
      .set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, taps.stride)
      .finalize();
}

Descriptor make_graph(const Session& session, const Problem& problem, const StagedTensors& tensors) {
  const SpatialTaps taps(problem);
  for (std::size_t side = 0; side < taps.stride.size(); ++side) {
    const auto size = [&](std::size_t role) { return problem.shapes[role][2 + side]; };
    const int64_t room = size(x) + 2 * taps.padding[side] - (size(w) - 1) * taps.dilation[side] - 1;
    if (room / taps.stride[side] + 1 != size(y)) throw Refusal("cuDNN takes no output padding as large as the stride");
  }
  const Names& names = kNames[problem.result];
  Descriptor operation(names.operation);
  for (const auto role : {x, w, y}) operation.set(names.tensors[role], describe_tensor(tensors[role], role));
  operation.set(names.taps, describe_taps(taps, problem.dtype));
  if (problem.dtype == f64) {
    operation.set(names.alpha, CUDNN_TYPE_DOUBLE, 1.0).set(names.beta, CUDNN_TYPE_DOUBLE, 0.0);
  } else {
    operation.set(names.alpha, CUDNN_TYPE_FLOAT, 1.0F).set(names.beta, CUDNN_TYPE_FLOAT, 0.0F);
  }
  return Descriptor(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)
      .set(CUDNN_ATTR_OPERATIONGRAPH_OPS, operation.finalize())
      .set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, session.handle())
      .finalize();
}

Wishes wishes_for(const Problem& problem, const StagedTensors& tensors) {
  std::vector barred{CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS, CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION};
  // Tensor cores would round f32 to TF32, which holds only half values exactly, and not their transforms.
  if (problem.dtype == f32 && !problem.widens && !problem.tf32) barred.push_back(CUDNN_NUMERICAL_NOTE_TENSOR_CORE);
  if (problem.widens) barred.insert(barred.end(), {CUDNN_NUMERICAL_NOTE_WINOGRAD, CUDNN_NUMERICAL_NOTE_FFT});
  if (problem.deterministic) barred.push_back(CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC);

  std::string key = concat("convolution ", "xwy"[problem.result], ' ', problem.dtype, ' ', problem.channels_last);
  if (problem.widens) key += " widens";
  if (problem.tf32) key += " tf32";
  std::size_t bytes = 0;
  for (const auto role : {x, w, y}) {
    key += concat(' ', tensors[role].shape);
    bytes += numel(tensors[role].shape) * itemsize(problem.dtype);
  }
  const SpatialTaps taps(problem);
  key += concat(' ', taps.stride, taps.padding, taps.dilation);
  const int64_t window = numel(tensors[w].shape) / tensors[w].shape[0];
  const double work = static_cast<double>(numel(tensors[y].shape)) * static_cast<double>(window);
  // The workspace has room for copies of the tensors in another layout, or with padded channels.
  return {barred, kLeastWorkspace + bytes, problem.timed && !problem.deterministic && work >= cuda::kWorthTiming, key};
}

/// With the two tensors that it reads converted to `dtype`.
bool convolve_as(CudaStream& stream, const Convolution& convolution, DType dtype, bool widens) {
  const Session session(stream);
  if (session.handle() == nullptr) return false;
  // In another layout, an engine may pass a wide result through a half copy on its way to channels-last and back.
  const bool channels_last = convolution.channels_last || widens;
  Problem problem{convolution.result,
                  dtype,
                  {},
                  convolution.taps,
                  channels_last,
                  convolution.deterministic,
                  widens,
                  convolution.tf32 && dtype == f32};
  const StagedTensors tensors(stream, convolution, problem.dtype, problem.channels_last);
  for (const auto role : {x, w, y}) std::ranges::copy(tensors[role].shape, problem.shapes[role].begin());
  const std::array addresses{tensors[x].data, tensors[w].data, tensors[y].data};

  const Plan* plan = find_plan<Plan>(session, problem, [&] {
    return choose_plan(session, make_graph(session, problem, tensors), addresses, wishes_for(problem, tensors));
  });
  if (plan == nullptr) return false;
  stream.maybe_stall();
  plan->run(session, addresses);
  tensors.deliver();
  ++activity().runs;
  return true;
}

}  // namespace

// Only some engines write f32 from half tensors. Without one, f32 copies of those keep to the tensor cores, as TF32.
bool convolve(CudaStream& stream, const Convolution& convolution) {
  const bool widens = convolution.widens();
  return convolve_as(stream, convolution, convolution.dtype(), widens) ||
         (widens && convolve_as(stream, convolution, f32, true));
}

}  // namespace ferry::kernels::cudnn
