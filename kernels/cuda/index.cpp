#include "kernels/index.h"

#include "kernels/cuda/gpu.h"
#include "kernels/cuda/launch.h"

namespace ferry::kernels {
namespace {

constexpr int64_t kThreads = 256;

/// Runs a kernel of index.cuh with a thread for each item or, if `by_lines`, for each line along the dim.
void launch_indexed(CudaStream& stream, const char* name, const Indexing& indexing, bool by_lines) {
  const Buffer &items = indexing.items, &index = indexing.index;
  const std::size_t dim = indexing.dim;
  if (numel(items.shape) == 0) return;
  Buffer table = indexing.table;
  table.strides[dim] = 0;  // the index takes this dim's place
  const BufferList buffers{&items, &index, &table};
  const Loop loop = by_lines ? make_line_loop(items.shape, dim, buffers) : make_loop(items.shape, buffers);
  cuda::Words parameters;
  parameters.add_loop(loop);
  parameters.add(table.shape[dim]);
  parameters.add(indexing.table.strides[dim]);
  parameters.add(by_lines ? items.shape[dim] : int64_t{1});
  parameters.add(items.strides[dim]);
  parameters.add(index.strides[dim]);
  const auto entry = cuda::instance(name, items.dtype, cuda::index_type({&loop}), loop.rank());
  cuda::launch(stream, cuda::load_kernel(stream, "index.cuh", entry), {ceil_div(loop.count(), kThreads)}, {kThreads},
               items.data, index.data, table.data, parameters, device::Reporter{stream.gpu().report(), indexing.call});
}

}  // namespace

void gather(CudaStream& stream, const Indexing& indexing) { launch_indexed(stream, "gather", indexing, false); }

void scatter_add(CudaStream& stream, const Indexing& indexing, bool ordered) {
  launch_indexed(stream, ordered ? "scatter_add_in_order" : "scatter_add", indexing, ordered);
}

void cumsum(CudaStream& stream, const Buffer& in, const Buffer& out, std::size_t dim) {
  if (numel(in.shape) == 0) return;
  const Loop lines = make_line_loop(in.shape, dim, {&out, &in});
  const int64_t length = in.shape[dim];
  // Threads share a line unless the lines are short, or are many and lie side by side.
  const bool shared = length >= 64 && (lines.count() < 4096 || std::abs(in.strides[dim]) == 1);
  cuda::Words parameters;
  parameters.add_loop(lines);
  const auto entry = cuda::instance(shared ? "cumsum_by_block" : "cumsum_by_thread", in.dtype, lines.rank());
  cuda::launch(stream, cuda::load_kernel(stream, "cumsum.cuh", entry),
               {shared ? lines.count() : ceil_div(lines.count(), kThreads)}, {kThreads}, out.data, in.data, parameters,
               length, out.strides[dim], in.strides[dim]);
}

}  // namespace ferry::kernels
