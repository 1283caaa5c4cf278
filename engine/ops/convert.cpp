// The same values in another dtype, layout or device.
#include "engine/formula.h"
#include "engine/ops/transfer.h"
#include "engine/sharded.h"

namespace ferry {
namespace {

Call copy_of(const char* call, const Tensor& x) { return Formula::identity().bind({x}, call); }

}  // namespace

void Transfer::run(kernels::Stream& stream, Inputs in, Outputs out) const {
  const auto copy = [&](kernels::Stream& on, kernels::Direction direction) {
    on.copy_bytes(buffer_of(out[0]).data, buffer_of(in[0]).data, impl(out[0]).storage->bytes(), direction);
  };
  Storage& source = *impl(in[0]).storage;
  if (in[0].device().is_cpu()) {
    copy(stream, kernels::Direction::from_host);
    if (source.is_foreign()) stream.synchronize();  // it may be pinned, and is then read after the call returns
  } else if (target.is_cpu()) {
    source.await(source.backend().compute(), Use::read);
    copy(source.backend().compute(), kernels::Direction::to_host);
  } else {
    kernels::Stream& side = stream.backend().communication();
    run_fenced(side, in, out, [&] { copy(side, kernels::Direction::within_devices); });
  }
}

Tensor Tensor::to(const Device& device) const {
  check_defined("to", *this);
  if (device == this->device()) return *this;
  if (const Mesh* mesh = device.is_group() ? Mesh::of(device) : mesh_of(*this))
    return mesh->transfer(*this, device, {});
  return apply(Transfer(device), {is_dense(*this) ? *this : clone()});
}

Tensor Tensor::to(DType dtype) const {
  check_defined("to", *this);
  return dtype == this->dtype() ? *this : copy_of("cast", *this).as(dtype).run();
}

Tensor Tensor::to(MemoryFormat format) const {
  return format == channels_last ? with_layout(*this, Layout::channels_last(shape())) : contiguous();
}

Tensor Tensor::clone() const { return copy_of("clone", *this).run(); }

Tensor Tensor::contiguous() const { return is_contiguous() ? *this : with_layout(*this, Layout::row_major(shape())); }

Tensor with_layout(const Tensor& x, const Layout& layout) {
  return impl(x).layout.steps_like(layout) ? x : copy_of("contiguous", x).laid_out(layout).run();
}

}  // namespace ferry
