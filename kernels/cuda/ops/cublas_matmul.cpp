// Matmuls by cuBLASLt. It stores matrices by columns, so it is asked for out^T = b^T a^T. Descriptors and the choice
// of algorithm are kept for each shape: making them costs more than a small matmul.
#include "kernels/cuda/ops/cublas_matmul.h"

#include <cublasLt.h>

#include <array>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "kernels/cuda/runtime/gpu.h"
#include "kernels/cuda/runtime/tuning.h"
#include "kernels/ops/map.h"
#include "kernels/runtime/may_tune.h"
#include "kernels/support/immortal.h"
#include "kernels/support/shutdown_guard.h"

namespace ferry::kernels {
namespace {

constexpr std::size_t kMostPlans = 4096, kMostTimed = 12;

struct CublasLt {
  Library library{"cuBLASLt", cuda::toolkit_files("cublasLt"),
                  "install the CUDA toolkit, or add its lib folder to LD_LIBRARY_PATH"};
  mutable ShutdownGuard guard{"cuBLASLt", ShutdownGuard::Closes::at_exit};
  FERRY_IMPORT(cublasLtCreate);
  FERRY_IMPORT(cublasLtGetStatusString);
  FERRY_IMPORT(cublasLtGetVersion);
  FERRY_IMPORT(cublasLtMatmul);
  FERRY_IMPORT(cublasLtMatmulAlgoConfigGetAttribute);
  FERRY_IMPORT(cublasLtMatmulAlgoGetHeuristic);
  FERRY_IMPORT(cublasLtMatmulDescCreate);
  FERRY_IMPORT(cublasLtMatmulDescDestroy);
  FERRY_IMPORT(cublasLtMatmulDescSetAttribute);
  FERRY_IMPORT(cublasLtMatmulPreferenceCreate);
  FERRY_IMPORT(cublasLtMatmulPreferenceDestroy);
  FERRY_IMPORT(cublasLtMatmulPreferenceSetAttribute);
  FERRY_IMPORT(cublasLtMatrixLayoutCreate);
  FERRY_IMPORT(cublasLtMatrixLayoutDestroy);
  FERRY_IMPORT(cublasLtMatrixLayoutSetAttribute);
};

const CublasLt& lt() {
  static const CublasLt& loaded = immortal<CublasLt>();
  return loaded;
}

void check(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS) fail("matmul", "cuBLASLt failed: ", lt().cublasLtGetStatusString(status));
}

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cublasStatus_t (*)(Handle)>;

template <class Handle, class Attribute, class Value>
void set(cublasStatus_t (*setter)(Handle, Attribute, const void*, std::size_t), const Owned<Handle>& handle,
         Attribute attribute, Value value) {
  check(setter(handle.get(), attribute, &value, sizeof(Value)));
}

cudaDataType_t data_type(DType dtype) {
  if (dtype == f64) return CUDA_R_64F;
  if (dtype == f32) return CUDA_R_32F;
  if (dtype == bf16) return CUDA_R_16BF;
  if (dtype == f16) return CUDA_R_16F;
  if (dtype == DType::f8_e4m3) return CUDA_R_8F_E4M3;
  fail("matmul", "cuBLASLt is not given ", dtype, "; convert the operands with .to(f32)");
}

/// One operand as cuBLASLt sees it.
struct Matrix {
  int64_t rows, columns, leading, batch_stride;
  std::uint32_t alignment;  // its heuristics assume 256 bytes unless told, and views break that
  bool transposed;

  auto operator<=>(const Matrix&) const = default;
};

std::uint32_t alignment_of(const void* data, std::size_t batch_bytes = 0) {
  const std::uintptr_t bits = reinterpret_cast<std::uintptr_t>(data) | batch_bytes | 256;
  return static_cast<std::uint32_t>(bits & -bits);
}

Matrix describe(const Buffer& buffer, bool transposed, int64_t leading) {
  const int64_t batch_stride = buffer.shape[0] == 1 ? 0 : buffer.strides[0];
  return {buffer.shape[transposed ? 1 : 2],
          buffer.shape[transposed ? 2 : 1],
          leading,
          batch_stride,
          alignment_of(buffer.data, batch_stride * itemsize(buffer.dtype)),
          transposed};
}

struct Problem {
  DType dtype, out_dtype;
  int64_t batch;
  Matrix left, right, out;
  bool bias, timed;
  bool tf32 = false, fast_accumulation = false;
  bool passing = false;  // whether it would be timed, but that its shape may never come again

  auto operator<=>(const Problem&) const = default;
};

/// A size that does not divide by 8 is mostly a length that changes from call to call, so timing would not pay.
bool is_worth_timing(const Matmul& operands) {
  const int64_t inner = operands.a.shape[2];
  return inner % 8 == 0 && operands.out.shape[1] % 8 == 0 && operands.out.shape[2] % 8 == 0 &&
         static_cast<double>(numel(operands.out.shape)) * static_cast<double>(inner) >= cuda::kWorthTiming;
}

std::string key_of(const Problem& problem) {
  std::string key =
      concat("cuBLASLt ", lt().cublasLtGetVersion(), ' ', problem.dtype, ' ', problem.batch, ' ', problem.bias);
  for (const Matrix& m : {problem.left, problem.right, problem.out}) {
    key += concat(' ', Shape{m.rows, m.columns, m.leading, m.batch_stride, m.alignment, m.transposed});
  }
  if (problem.tf32) key += " tf32";
  if (problem.fast_accumulation) key += " fast";
  return problem.out_dtype == problem.dtype ? key : concat(key, " to ", problem.out_dtype);
}

/// One call's addresses, and where it goes.
struct Call {
  cublasLtHandle_t handle;
  CudaStream& stream;
  const void *left, *right, *bias;
  void* out;
  bool adds;  // to what `out` holds
  const void *left_scale = nullptr, *right_scale = nullptr;
};

Owned<cublasLtMatrixLayout_t> make_layout(const Problem& problem, const Matrix& matrix, DType dtype) {
  cublasLtMatrixLayout_t made = nullptr;
  check(lt().cublasLtMatrixLayoutCreate(&made, data_type(dtype), matrix.rows, matrix.columns, matrix.leading));
  Owned<cublasLtMatrixLayout_t> layout(made, lt().cublasLtMatrixLayoutDestroy);
  const auto setter = lt().cublasLtMatrixLayoutSetAttribute;
  set(setter, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<std::int32_t>(problem.batch));
  set(setter, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrix.batch_stride);
  return layout;
}

void set_scales(const Owned<cublasLtMatmulDesc_t>& operation, const void* left, const void* right) {
  set(lt().cublasLtMatmulDescSetAttribute, operation, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, left);
  set(lt().cublasLtMatmulDescSetAttribute, operation, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, right);
}

Owned<cublasLtMatmulDesc_t> make_operation(const Problem& problem) {
  cublasLtMatmulDesc_t made = nullptr;
  const cublasComputeType_t single = problem.tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
  check(lt().cublasLtMatmulDescCreate(&made, problem.dtype == f64 ? CUBLAS_COMPUTE_64F : single,
                                      data_type(wide(problem.dtype))));
  Owned<cublasLtMatmulDesc_t> operation(made, lt().cublasLtMatmulDescDestroy);
  const auto setter = lt().cublasLtMatmulDescSetAttribute;
  set(setter, operation, CUBLASLT_MATMUL_DESC_TRANSA, problem.left.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  set(setter, operation, CUBLASLT_MATMUL_DESC_TRANSB, problem.right.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  if (problem.bias) set(setter, operation, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
  if (problem.fast_accumulation) set(setter, operation, CUBLASLT_MATMUL_DESC_FAST_ACCUM, std::int8_t{1});
  alignas(16) static constexpr float kSomeScale = 1;  // the heuristics must see that there are scales, and read none
  if (is_float8(problem.dtype)) set_scales(operation, &kSomeScale, &kSomeScale);
  return operation;
}

/// An attribute that the algorithm lacks is 0.
template <class Value = std::uint32_t>
Value attribute_of(const cublasLtMatmulAlgo_t& algorithm, cublasLtMatmulAlgoConfigAttributes_t attribute) {
  Value value = 0;
  std::size_t written = 0;
  lt().cublasLtMatmulAlgoConfigGetAttribute(&algorithm, attribute, &value, sizeof value, &written);
  return value;
}

/// A fault of cuBLASLt 12.8 to 13.2, at least. Split-K gives each part the quotient of the terms, rounded up to whole
/// blocks. If the quotient is whole blocks already, no part takes the remainder: 8,577 terms in two parts lose one.
bool drops_terms(const Problem& problem, const cublasLtMatmulAlgo_t& algorithm) {
  constexpr int64_t kLeastBlock = 32;  // half types have 64
  const int64_t terms = problem.left.transposed ? problem.left.rows : problem.left.columns;
  const int64_t parts = attribute_of<std::int32_t>(algorithm, CUBLASLT_ALGO_CONFIG_SPLITK_NUM);
  return parts > 1 && terms % parts != 0 && terms / parts % kLeastBlock == 0;
}

/// cuBLASLt loads each kernel at its first launch, which takes 5 ms or more. These are the ones that it has loaded.
class LoadedAlgorithms {
 public:
  void note(const Problem& problem, const cublasLtMatmulAlgo_t& launched) {
    kernels_.insert(kernel_of(problem, launched));
  }

  bool has(const Problem& problem, const cublasLtMatmulAlgo_t& algorithm) const {
    return kernels_.contains(kernel_of(problem, algorithm));
  }

 private:
  using Kernel = std::tuple<DType, DType, bool, bool, bool, std::array<std::uint32_t, 5>>;

  static Kernel kernel_of(const Problem& problem, const cublasLtMatmulAlgo_t& algorithm) {
    const std::array<std::uint32_t, 5> config{
        attribute_of(algorithm, CUBLASLT_ALGO_CONFIG_ID), attribute_of(algorithm, CUBLASLT_ALGO_CONFIG_TILE_ID),
        attribute_of(algorithm, CUBLASLT_ALGO_CONFIG_STAGES_ID),
        attribute_of(algorithm, CUBLASLT_ALGO_CONFIG_CUSTOM_OPTION),
        attribute_of<std::uint16_t>(algorithm, CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID)};
    return {problem.dtype, problem.out_dtype, problem.left.transposed, problem.right.transposed, problem.bias, config};
  }

  std::set<Kernel> kernels_;
};

class Plan {
 public:
  Plan(cublasLtHandle_t handle, const Problem& problem, LoadedAlgorithms& loaded)
      : problem_(problem),
        loaded_(loaded),
        operation_(make_operation(problem)),
        left_(make_layout(problem, problem.left, problem.dtype)),
        right_(make_layout(problem, problem.right, problem.dtype)),
        out_(make_layout(problem, problem.out, problem.out_dtype)) {
    cublasLtMatmulPreference_t made = nullptr;
    check(lt().cublasLtMatmulPreferenceCreate(&made));
    const Owned<cublasLtMatmulPreference_t> preference(made, lt().cublasLtMatmulPreferenceDestroy);
    const auto setter = lt().cublasLtMatmulPreferenceSetAttribute;
    set(setter, preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kMatmulWorkspace);
    set(setter, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, problem.left.alignment);
    set(setter, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, problem.right.alignment);
    set(setter, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, problem.out.alignment);
    set(setter, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, problem.out.alignment);
    if (problem.dtype != wide(problem.dtype)) {  // partial sums must not be rounded to a half type
      set(setter, preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    }
    const std::size_t wanted = problem.timed || problem.passing ? kMostTimed : 1;
    rank_algorithms(handle, preference.get(), wanted);
    if (choices_.empty() && wanted < kMostTimed) rank_algorithms(handle, preference.get(), kMostTimed);
    if (choices_.empty()) {  // without split-K, then
      set(setter, preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_NONE);
      rank_algorithms(handle, preference.get(), 1);
    }
    if (choices_.size() > wanted) choices_.resize(wanted);
    if (supported() && choices_.empty()) status_ = CUBLAS_STATUS_NOT_SUPPORTED;
    if (problem.passing && supported()) keep_loaded();
  }

  bool supported() const { return status_ == CUBLAS_STATUS_SUCCESS; }

  void run(const Call& call) {
    check(status_);
    if (call.bias != nullptr) {
      set(lt().cublasLtMatmulDescSetAttribute, operation_, CUBLASLT_MATMUL_DESC_BIAS_POINTER,
          call.stream.checked(call.bias));
    }
    if (call.left_scale != nullptr)
      set_scales(operation_, call.stream.checked(call.left_scale), call.stream.checked(call.right_scale));
    if (call.adds) choices_.resize(1);  // each trial would add again
    if (choices_.size() > 1) keep_quickest(call);
    call.stream.maybe_stall();
    check(launch(call, 0));
    if (!std::exchange(has_run_, true)) loaded_.note(problem_, choices_[0].algo);
  }

 private:
  /// The heuristics' first `most`, without those that would give a wrong sum.
  void rank_algorithms(cublasLtHandle_t handle, cublasLtMatmulPreference_t preference, std::size_t most) {
    int count = 0;
    choices_.resize(most);
    status_ =
        lt().cublasLtMatmulAlgoGetHeuristic(handle, operation_.get(), left_.get(), right_.get(), out_.get(), out_.get(),
                                            preference, static_cast<int>(most), choices_.data(), &count);
    choices_.resize(count);
    std::erase_if(choices_, [&](const auto& choice) { return drops_terms(problem_, choice.algo); });
  }

  cublasStatus_t launch(const Call& call, std::size_t rank) const {
    CudaStream& stream = call.stream;
    const cublasLtMatmulHeuristicResult_t& choice = choices_[rank];
    const Scratch workspace(stream, std::max(choice.workspaceSize, least_workspace_));
    const auto scaled_by = [&](auto alpha) {
      const decltype(alpha) beta = call.adds ? 1 : 0;
      return lt().cublasLtMatmul(call.handle, operation_.get(), &alpha, stream.checked(call.left), left_.get(),
                                 stream.checked(call.right), right_.get(), &beta, call.out, out_.get(),
                                 stream.checked(call.out), out_.get(), &choice.algo, workspace.data(),
                                 choice.workspaceSize, stream.handle());
    };
    return problem_.dtype == f64 ? scaled_by(1.0) : scaled_by(1.0F);
  }

  void keep_quickest(const Call& call) {
    const auto runs = [&](std::size_t rank) { return launch(call, rank) == CUBLAS_STATUS_SUCCESS; };
    const auto best = cuda::choose_quickest(call.stream, {key_of(problem_), choices_.size(), kMostTimed, runs, runs});
    choices_ = {choices_[best.value_or(0)]};
  }

  /// The best-ranked that needs no loading, or else the best. It takes as much memory whichever that is, since a graph
  /// may be recorded again after this plan has been dropped.
  void keep_loaded() {
    for (const auto& choice : choices_) least_workspace_ = std::max(least_workspace_, choice.workspaceSize);
    const auto kept =
        std::ranges::find_if(choices_, [&](const auto& choice) { return loaded_.has(problem_, choice.algo); });
    choices_ = {kept != choices_.end() ? *kept : choices_[0]};
  }

  Problem problem_;
  LoadedAlgorithms& loaded_;
  bool has_run_ = false;
  std::size_t least_workspace_ = 0;
  Owned<cublasLtMatmulDesc_t> operation_;
  Owned<cublasLtMatrixLayout_t> left_, right_, out_;
  std::vector<cublasLtMatmulHeuristicResult_t> choices_;  // after the first call, only the one that is used
  cublasStatus_t status_;
};

/// Each device has its own handle and plans, so none is ever used on another.
struct DevicePlans {
  std::mutex mutex;
  cublasLtHandle_t handle = nullptr;
  LoadedAlgorithms loaded;
  std::map<Problem, Plan> plans;

  Plan& plan(const Problem& problem) {
    if (handle == nullptr) check(lt().cublasLtCreate(&handle));
    if (plans.size() > kMostPlans) {
      // Those that were not timed go first: they come back needing as much memory, also while a graph is recorded.
      std::erase_if(plans, [](const auto& entry) { return !entry.first.timed; });
      if (plans.size() > kMostPlans / 2) plans.clear();
    }
    return plans.try_emplace(problem, handle, problem, loaded).first->second;
  }
};

}  // namespace

void cuda::cublas_matmul(CudaStream& stream, const Matmul& operands, const Fp8Scaling& scaling) {
  const Buffer& out = operands.out;
  const BlasMatrix a(stream, operands.a, operands.a.dtype), b(stream, operands.b, operands.a.dtype);
  Problem problem{operands.a.dtype,
                  out.dtype,
                  out.shape[0],
                  describe(b.buffer, b.transposed, b.leading),
                  describe(a.buffer, a.transposed, a.leading),
                  describe(out, false, std::max(out.shape[2], out.strides[1])),
                  operands.bias != nullptr && !operands.accumulates() && alignment_of(operands.bias) >= 16,
                  operands.timed && may_tune && is_worth_timing(operands)};
  problem.passing = operands.timed && !may_tune && is_worth_timing(operands);
  problem.tf32 = operands.tf32 && problem.dtype == f32;
  problem.fast_accumulation = scaling.fast_accumulation;
  if (is_float8(problem.dtype) && out.dtype == f32) problem.bias = false;  // cuBLASLt would read it as bf16

  static auto& devices = immortal<std::array<DevicePlans, kMaxDevices>>();
  DevicePlans& device = devices[stream.gpu().index()];
  const std::lock_guard inside(lt().guard);
  const cuda::Current current(stream.gpu());
  const std::lock_guard lock(device.mutex);
  if (problem.bias && !device.plan(problem).supported()) problem.bias = false;
  // A bias that no algorithm will add is written first, and the matmul added to it.
  const bool prefill = operands.bias != nullptr && !problem.bias;
  if (prefill && !operands.accumulates())
    copy(stream, dense_buffer(const_cast<void*>(operands.bias), out.dtype, {out.shape[2]}), out);
  device.plan(problem).run({device.handle, stream, b.buffer.data, a.buffer.data, problem.bias ? operands.bias : nullptr,
                            out.data, prefill, scaling.of_b, scaling.of_a});
}

Release cublas_release() { return {dotted(lt().cublasLtGetVersion()), lt().library.path()}; }

}  // namespace ferry::kernels
