#include "kernels/convolution.h"

#include "kernels/cuda/cudnn/calls.h"
#include "kernels/cuda/launch.h"

namespace ferry::kernels {
namespace {

void launch_patches(CudaStream& stream, const char* kernel, DType dtype, const Patches& patches, const void* from,
                    void* to, int64_t count) {
  constexpr int64_t kThreads = 256;
  cuda::launch(stream, cuda::load_kernel(stream, "patches.cuh", cuda::instance(kernel, dtype)),
               {ceil_div(count, kThreads)}, {kThreads}, patches, from, to, count);
}

}  // namespace

void unfold(CudaStream& stream, const Patches& patches, const Buffer& x, void* matrices) {
  launch_patches(stream, "unfold", x.dtype, patches, x.data, matrices,
                 patches.taps.groups * patches.pixels() * patches.length());
}

void fold(CudaStream& stream, const Patches& patches, const void* matrices, const Buffer& x) {
  launch_patches(stream, "fold_patches", x.dtype, patches, matrices, x.data,
                 (patches.end_input - patches.first_input) * x.shape[3] * x.shape[1]);
}

void convolve(CudaStream& stream, const Convolution& convolution) {
  if (!cudnn::convolve(stream, convolution)) convolve_by_products(stream, convolution);
}

}  // namespace ferry::kernels
