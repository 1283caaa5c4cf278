// The host program's memory as a tensor, a tensor's memory for the host, and the order of their streams.
#include "engine/interop/blob.h"

#include <algorithm>
#include <utility>

#include "engine/dispatch/stages/trace.h"
#include "kernels/runtime/foreign.h"

namespace ferry::interop {
namespace {

/// Kernels may count on a GPU's storage starting at a multiple of this. So the storage of a buffer starts at the last
/// one before it, and the tensor lies at an offset as a slice would.
constexpr std::uintptr_t kGpuAlignment = 256;

/// The host's memory, for as long as a storage has it.
class Lender {
 public:
  Lender(std::string_view call, const Device& device, void* data, std::size_t bytes)
      : device_(device), data_(data), bytes_(bytes) {
    on_gpu(device, [&](auto& stream) { admit(call, stream, data, bytes); });
  }
  Lender(const Lender&) = delete;
  Lender& operator=(const Lender&) = delete;

  ~Lender() {
    if (device_.is_cpu() && release) release();
    on_gpu(device_, [&](auto& stream) { dismiss(stream, data_, bytes_, std::move(release)); });
  }

  std::function<void()> release;

 private:
  Device device_;
  void* data_;
  std::size_t bytes_;
};

/// Takes the layouts that ferry's own views can have: each dim steps over all the finer ones, or stays in place.
Layout checked_layout(std::string_view call, const Shape& shape, const std::optional<Strides>& strides) {
  const int64_t count = checked_numel(call, shape);
  Layout layout = Layout::row_major(shape);
  if (!strides) return layout;
  if (strides->size() != shape.size()) {
    fail(call, "the shape is ", shape, " and the strides ", *strides, "; give one stride for each dim");
  }
  Shape moving;  // any other dim's stride is never used, and producers leave anything there
  for (std::size_t d = 0; d < shape.size() && count > 0; ++d) {
    if (shape[d] == 1) continue;
    layout.strides[d] = (*strides)[d];
    if (layout.strides[d] != 0) moving.push_back(static_cast<int64_t>(d));
  }
  std::sort(moving.begin(), moving.end(), [&](int64_t a, int64_t b) { return layout.strides[a] < layout.strides[b]; });
  constexpr int64_t kMostElements = int64_t{1} << 56;
  int64_t extent = 1;
  for (const int64_t d : moving) {
    const int64_t stride = layout.strides[d];
    if (stride < extent) {
      fail(call, "the strides ", *strides, " of shape ", shape,
           stride < 0 ? " run backwards" : " overlap or interleave", "; pass a contiguous copy");
    }
    if (stride > (kMostElements - extent) / (shape[d] - 1)) {
      fail(call, "the strides ", *strides, " of shape ", shape, " span more than any memory; count them in elements");
    }
    extent += stride * (shape[d] - 1);
  }
  return layout;
}

void check_reachable(std::string_view call, const Device& device) {
  refuse_in_trace(call,
                  "share memory or streams with the host, since its C++ code runs only once; do that outside the step, "
                  "or run the host's code as a CustomKernel");
  if (device.is_group()) {
    fail(call, "a tensor on ", device, " has no single address; use from_local and to_local, or .to(device)");
  }
}

}  // namespace

Tensor wrap(std::string_view call, void* data, DType dtype, const Shape& shape, const BlobOptions& options,
            std::optional<CUstream_st*> ready) {
  const Device& device = options.device;
  check_reachable(call, device);
  Layout layout = checked_layout(call, shape, options.strides);
  const std::size_t bytes = layout.extent() * itemsize(dtype);
  const auto address = bytes == 0 ? 0 : reinterpret_cast<std::uintptr_t>(data);
  if (address == 0 && bytes > 0) fail(call, "the data is null; pass the address of the elements of shape ", shape);
  if (address % itemsize(dtype) != 0) {
    fail(call, "the address ", data, " is not a multiple of ", itemsize(dtype), ", as one of ", dtype,
         " must be; copy the values to memory that is aligned");
  }
  if (address + bytes < address) fail(call, bytes, " bytes from ", data, " run past the last address; check the sizes");

  const std::size_t before = device.is_cuda() ? address % kGpuAlignment : 0;
  void* start = reinterpret_cast<void*>(address - before);
  layout.offset = static_cast<int64_t>(before / itemsize(dtype));
  auto storage = std::make_shared<Storage>(backend_of(device), before + bytes, Storage::Backing::later);
  const auto lender = std::make_shared<Lender>(call, device, start, storage->bytes());
  storage->adopt(start, lender, options.read_only);
  Tensor wrapped = detail::TensorImpl::make(std::move(storage), std::move(layout), dtype, device);
  if (ready) take_back(call, wrapped, *ready);
  if (options.deleter)
    lender->release = [deleter = options.deleter, data] { deleter(data); };  // last: nothing can fail
  return wrapped;
}

void* pin(std::string_view call, const Tensor& x) {
  check_defined(call, x);
  check_reachable(call, x.device());
  buffer_of(x);                 // which throws if a failed trace left it without values
  impl(x).storage->move_out();  // of a compiled step's arena, which the next call would take back
  impl(x).storage->expose();
  return buffer_of(x).data;
}

void hand_over(std::string_view call, const Tensor& x, CUstream_st* stream) {
  pin(call, x);
  on_gpu(x.device(), [&](auto& own) {
    impl(x).storage->await(own, Use::write);
    wait(call, stream, own);
  });
}

// All later work on the tensor, on whichever stream, starts behind the compute stream's.
void take_back(std::string_view call, const Tensor& x, CUstream_st* stream) {
  check_defined(call, x);
  check_reachable(call, x.device());
  on_gpu(x.device(), [&](auto& own) { wait(call, own, stream); });
}

}  // namespace ferry::interop

namespace ferry {

Tensor from_blob(void* data, DType dtype, const Shape& shape, const BlobOptions& options) {
  return interop::wrap("from_blob", data, dtype, shape, options);
}

void* data_ptr(const Tensor& x) { return interop::pin("data_ptr", x); }
void hand_to_stream(const Tensor& x, CUstream_st* stream) { interop::hand_over("hand_to_stream", x, stream); }
void take_from_stream(const Tensor& x, CUstream_st* stream) { interop::take_back("take_from_stream", x, stream); }

}  // namespace ferry
