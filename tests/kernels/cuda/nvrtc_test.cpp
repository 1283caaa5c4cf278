// NVRTC needs no GPU, so these run wherever CUDA was built.
#include <csignal>
#include <filesystem>
#include <fstream>

#include "kernels/cuda/codegen/pointwise.h"
#include "kernels/cuda/device/params/attention.cuh"
#include "kernels/cuda/device/params/bags.cuh"
#include "kernels/cuda/device/params/compact.cuh"
#include "kernels/cuda/device/params/convolution.cuh"
#include "kernels/cuda/device/params/ctc.cuh"
#include "kernels/cuda/device/params/depthwise.cuh"
#include "kernels/cuda/device/params/few_queries.cuh"
#include "kernels/cuda/device/params/few_rows.cuh"
#include "kernels/cuda/device/params/global_norm.cuh"
#include "kernels/cuda/device/params/grid_sample.cuh"
#include "kernels/cuda/device/params/grouped_matmul.cuh"
#include "kernels/cuda/device/params/index.cuh"
#include "kernels/cuda/device/params/order_rows.cuh"
#include "kernels/cuda/device/params/pool.cuh"
#include "kernels/cuda/device/params/rescale_fp8.cuh"
#include "kernels/cuda/device/params/row_norm.cuh"
#include "kernels/cuda/device/params/scan.cuh"
#include "kernels/cuda/device/params/softmax.cuh"
#include "kernels/cuda/device/params/sort.cuh"
#include "kernels/cuda/device/params/stall.cuh"
#include "kernels/cuda/device/params/transpose.cuh"
#include "kernels/cuda/device/params/unaligned_matmul.cuh"
#include "kernels/support/library.h"
#include "tests/support/testing.h"

using namespace ferry;
using namespace ferry::kernels;

namespace {

/// A program that calls every scalar function, on each kind of source.
struct Everything {
  explicit Everything(DType compute) : program(make_program()), mapping{&program, compute, {4, 8}} {
    mapping.outputs.push_back(dense_buffer(nullptr, compute == i64 ? DType::i8 : bf16, {4, 8}));
    for (const DType dtype : {compute == i64 ? DType::u16 : f16, boolean})
      mapping.inputs.push_back({.buffer = dense_buffer(nullptr, dtype, {8})});
    using enum Source::Kind;
    for (const auto kind : {number, index, compute == i64 ? index : uniform, compute == i64 ? index : normal}) {
      mapping.inputs.push_back({.kind = kind});
    }
  }

  static ScalarProgram make_program() {
    constexpr int kInputs = 6;
    std::vector<ScalarInstruction> code{{.constant = -testing::kInf}, {.constant = 0.1}};
    for (int function = 1; function <= static_cast<int>(kernels::Function::where); ++function) {
      const int last = kInputs + static_cast<int>(code.size()) - 1;
      code.push_back({static_cast<kernels::Function>(function), {last, function % (kInputs + 2), 0}});
    }
    return {kInputs, code, {kInputs + static_cast<int>(code.size()) - 1}};
  }

  template <class Params>
  cuda::KernelSource source(const char* file, const std::string& entry) const {
    using enum cuda::Access;
    const cuda::Body body(mapping, 4, {packed, repeated, strided, packed, packed, packed, packed});
    return cuda::ParamsType::of<Params>().required_of(body.source(file, entry));
  }

  ScalarProgram program;
  Mapping mapping;
};

template <class Params>
cuda::KernelSource taking(const cuda::KernelSource& source) {
  return cuda::ParamsType::of<Params>().required_of(source);
}

template <class Params>
cuda::KernelSource written(const char* file, const char* entry) {
  return taking<Params>(cuda::written_kernel(file, entry));
}

bool compiles(const cuda::KernelSource& source, int architecture) {
  return cuda::compile(source, architecture).image.starts_with("\177ELF");
}

}  // namespace

TEST_CASE("an architecture that NVRTC does not know gets a short error with the fix", "[nvrtc]") {
  const cuda::KernelSource source = cuda::written_kernel("ops/stall.cuh", "stall");
  const std::string version = nvrtc_release().version;
  CHECK(testing::refuses([&] { cuda::compile(source, 35); }, {"sm_35", version, "an older CUDA toolkit"}));
  CHECK(testing::refuses([&] { cuda::compile(source, 990); }, {"sm_990", version, "a newer CUDA toolkit"}));
}

TEST_CASE("generated kernels compile", "[nvrtc]") {
  for (const DType compute : {f32, f64, i64}) {
    CHECK(compiles(Everything(compute).source<device::MapParams<1>>("ops/map.cuh", "map<Body, i32, 2, 1, 1, 2>"),
                   compute == f32 ? 75 : 90));
  }
  const Everything single(f32);
  CHECK(compiles(
      single.source<device::ReduceParams<1>>("ops/reduce.cuh", "reduce<Body, ReduceOp::sum, i64, 1, 2, true, 2, 1>"),
      90));
  CHECK(compiles(
      single.source<device::ReduceParams<1>>("ops/reduce.cuh", "reduce<Body, ReduceOp::max, i32, 2, 1, false, 2, 1>"),
      90));
  CHECK(compiles(single.source<device::MapEachParams<16>>("ops/map_each.cuh", "map_each<Body, 16, 2, 2048>"), 90));
  CHECK(
      compiles(single.source<device::ScanParams<1>>("ops/recurrence.cuh", "run_scan<Body, bf16, i32, 96, 2, 0>"), 80));
}

TEST_CASE("hand-written kernels compile, and take their structs", "[nvrtc]") {
  for (const cuda::KernelSource& source : {
           written<device::TransposeParams<1>>("ops/transpose.cuh", "transpose<bf16, f32, 3>"),
           written<device::SoftmaxParams>("ops/softmax.cuh", "softmax_short<bf16, 8, 4, false>"),
           written<device::SoftmaxParams>("ops/softmax.cuh", "softmax_long<f64, 1, 4, true>"),
           written<device::CrossEntropyParams>("ops/softmax.cuh", "cross_entropy<f16, 8, 4>"),
           written<device::IndexParams<0>>("ops/index.cuh", "gather<uint4, true, i32, 2, 4>"),
           written<device::IndexParams<0>>("ops/index.cuh", "scatter_add<u8, i64, 1, 4>"),
           written<device::IndexParams<0>>("ops/index.cuh", "scatter_add_in_order<bf16, i32, 1, 1>"),
           written<device::IndexParams<0>>("ops/index.cuh", "scatter<uint4, i32, 2, 1>"),
           written<device::DropOverwrittenParams>("ops/index.cuh", "drop_overwritten"),
           written<device::IndexParams<0>>("ops/index.cuh", "scatter_reduce<f32, ReduceOp::max, i32, 2, 4>"),
           written<device::IndexParams<0>>("ops/index.cuh", "scatter_reduce<i64, ReduceOp::prod, i64, 1, 1>"),
           written<device::AddRowsParams>("ops/add_rows.cuh", "add_rows<bf16, 4, 256>"),
           written<device::AddRowsParams>("ops/add_rows.cuh", "add_rows<f64, 1, 128, true>"),
           written<device::RowNormParams>("ops/row_norm.cuh", "row_norm<bf16, f32, f32, f16, 8, 3, true>"),
           written<device::RowNormBackwardParams>("ops/row_norm.cuh",
                                                  "row_norm_backward<f32, f32, f32, 4, 3, false, true>"),
           written<device::PoolParams>("ops/pool.cuh", "resample<f16, 8, i32, Window::linear, true>"),
           written<device::PoolParams>("ops/pool.cuh",
                                       "pool_max<bf16, 8, i32, Window::sliding, u8, Taps<3, 2, 1>, Taps<3, 2, 1>>"),
           written<device::PoolParams>("ops/pool.cuh",
                                       "unpool_max<f64, 1, i64, Window::adaptive, i64, Taps<1, 1, 1>, Taps<1, 1, 1>>"),
           written<device::PoolParams>("ops/pool.cuh", "resample<f32, 1, i32, Window::antialiased_cubic, true, 8>"),
           written<device::PrefixScanParams<0>>("ops/scan.cuh", "prefix_scan<Running::linear, f16, f64, 2, 1, false>"),
           written<device::PrefixScanParams<0>>("ops/scan.cuh", "prefix_scan<Running::max, f32, f32, 1, 32, false>"),
           written<device::PrefixScanParams<0>>("ops/scan.cuh", "prefix_scan<Running::sum, bool, i64, 1, 256, true>"),
           written<device::SearchParams>("ops/index.cuh", "count_before<bf16, true>"),
           written<device::IndexParams<0>>("ops/index.cuh", "scatter_add_by_blocks<i64, true>"),
           written<device::CtcParams>("ops/ctc.cuh", "sum_alignments<f32>"),
           written<device::BagParams>("ops/bags.cuh", "sum_bags<bf16, f32, u32, 4>"),
           written<device::BagParams>("ops/bags.cuh", "spread_bags<f64, f64, u64, 1>"),
           written<device::BagParams>("ops/bags.cuh", "max_of_bags<f16, f16, u32, 4>"),
           written<device::GridSampleParams>("ops/grid_sample.cuh",
                                             "sample_grid<bf16, f32, PointTaps<f32, u32, 3, 1>, 3>"),
           written<device::GridSampleParams>(
               "ops/grid_sample.cuh", "sample_grid_backward<f64, f64, PointTaps<f64, u64, 2, 2>, 1, true, true>"),
           written<device::CompactParams>("ops/compact.cuh", "compact<true>"),
           written<device::MultiIndexParams<1>>("ops/index.cuh", "gather_by_several<f16, 3, i32, 2>"),
           written<device::IndexParams<0>>("ops/index.cuh", "scatter_by_ranges<bf16, 1>"),
           written<device::RadixSortParams>("ops/radix_sort.cuh", "count_digits<f16, u32>"),
           written<device::RadixSortParams>("ops/radix_sort.cuh", "sort_by_digit<f64, u64>"),
           written<device::RadixSortParams>("ops/radix_sort.cuh", "sort_by_digit<bf16, u32, false>"),
           written<device::ResizeMatrixParams>("ops/resize_matrix.cuh", "resize_matrix"),
           written<device::GroupedMatmulParams>("ops/grouped_matmul.cuh", "multiply_runs<bf16, Terms::along>"),
           written<device::GroupedMatmulParams>("ops/grouped_matmul.cuh", "contract_runs<f16>"),
           written<device::SortParams>("ops/sort.cuh", "sort_tiles<bf16, u32, 32>"),
           written<device::SortParams>("ops/sort.cuh", "merge_pairs<u64>"),
           written<device::TransposeParams<0>>("ops/transpose.cuh", "transpose<i16, u32, 2>"),
           written<device::IndexParams<0>>("ops/index.cuh", "scatter_add<i8, i32, 1, 1>"),
           written<device::SortParams>("ops/sort.cuh", "merge_by_ranks<u32>"),
           written<device::OrderRowsParams>("ops/order_rows.cuh", "order_rows"),
           written<device::UnalignedMatmulParams>("ops/unaligned_matmul.cuh",
                                                  "unaligned_matmul<f16, Terms::along, Terms::down>"),
           written<device::DepthwiseParams>(
               "ops/depthwise.cuh",
               "depthwise<bf16, Role::x, Side<Role::x, 3, 2, 1, 2>, Side<Role::x, 3, 1, 2, 4>, 2, true, 3>"),
           written<device::Im2colParams>("ops/im2col.cuh", "unfold<uint4>"),
           written<device::Im2colParams>("ops/im2col.cuh", "unfold<bf16>"),
           written<device::Im2colParams>("ops/im2col.cuh", "fold_patches<f64>"),
           written<device::SpaceToDepthParams>("ops/space_to_depth.cuh", "to_blocks<bf16, 3, 2, 7, 48>"),
           written<device::SpaceToDepthParams>("ops/space_to_depth.cuh", "from_blocks<f32, 1, 3, 3, 16>"),
           written<device::GlobalNormParams<160>>("ops/global_norm.cuh", "global_norm_power<bf16, true, 160, 16384>"),
           written<device::GlobalNormParams<160>>("ops/global_norm.cuh", "global_norm_power<f32, false, 160, 16384>"),
           written<device::AttentionParams>(
               "ops/attention.cuh", "attention<Attend<Variant<Wgmma<bf16>, 1, void, true, Kept::drawn, 2, 4, 2>>>"),
           written<device::AttentionParams>(
               "ops/attention.cuh", "attention<QueryGradient<Variant<Mma<f16>, 1, void, false, Kept::all, 1, 2, 3>>>"),
           written<device::AttentionParams>(
               "ops/attention.cuh", "attention<BiasGradient<Variant<Mma<f32>, 1, f32, true, Kept::stored, 1, 1, 2>>>"),
           written<device::ReachParams>("ops/attention_reach.cuh", "attention_reach"),
           written<device::StallParams>("ops/stall.cuh", "stall"),
       }) {
    CHECK(compiles(source, 90));
  }
}

TEST_CASE("the kernels of decoding compile for old and new GPUs", "[nvrtc]") {
  const auto of_queries = [](const char* entry) {
    return written<device::FewQueriesParams>("ops/few_queries.cuh", entry);
  };
  const auto of_rows = [](const char* entry) {
    return written<device::FewRowsParams>("fused/few_rows_plain.cuh", entry);
  };
  CHECK(compiles(of_queries("attend_few_queries<bf16, f32, 32, 2>"), 75));
  CHECK(compiles(of_queries("attend_few_queries<f32, void, 8, 1>"), 120));
  CHECK(compiles(of_queries("merge_few_queries<f16, 16, 4>"), 90));
  CHECK(compiles(of_rows("few_rows_matmul<bf16, 16, 16, 3, false>"), 80));
  CHECK(compiles(of_rows("few_rows_matmul<f32, 2, 8, 3, true>"), 100));
}

TEST_CASE("the kernel that rescales FP8 compiles for each GPU that has FP8", "[nvrtc]") {
  for (const int architecture : {89, 90, 120})
    CHECK(compiles(written<device::RescaleFp8Params>("ops/rescale_fp8.cuh", "rescale_fp8"), architecture));
}

TEST_CASE("a kernel that does not take the host's struct does not compile", "[nvrtc]") {
  const auto is_refused = [](const cuda::KernelSource& source) {
    return testing::refuses([&] { cuda::compile(source, 90); },
                            {"static assertion failed", "does not take the struct"});
  };
  CHECK(is_refused(written<device::CrossEntropyParams>("ops/softmax.cuh", "softmax_long<f32, 1, 4, true>")));
  CHECK(is_refused(written<device::IndexParams<0>>("ops/index.cuh", "scatter<i64, i32, 3, 1>")));

  const cuda::KernelSource stall = cuda::written_kernel("ops/stall.cuh", "stall");
  CHECK(is_refused(cuda::ParamsType{.type = &typeid(device::StallParams), .bytes = 4}.required_of(stall)));
  CHECK(is_refused(taking<device::StallParams>(
      {stall.code + "namespace ferry::device { __global__ void two(StallParams, int) {} }\n", "two"})));

  // Nor can a launch pass an address that strict mode has not seen.
  STATIC_CHECK(!std::is_convertible_v<void*, device::InPointer>);
}

TEST_CASE("a loop nest gets the first size class that holds it, or an error", "[nvrtc]") {
  const auto class_of = [](std::size_t buffers, std::size_t rank) {
    int chosen = -1;
    cuda::with_size_class(buffers, rank, [&]<int Class>() { chosen = Class; });
    return chosen;
  };
  for (int at = 0; at < device::kSizeClasses; ++at) {
    CHECK(class_of(device::kLoopCapacities[at].buffers, device::kLoopCapacities[at].rank) == at);
  }
  CHECK(testing::refuses([&] { class_of(200, 9); }, {"200 operands", "9 dims", "contiguous"}));
}

TEST_CASE("compiling leaves a signal handler as it was", "[nvrtc][guest]") {
  struct sigaction own {
  }, before{}, after{};
  own.sa_sigaction = [](int, siginfo_t*, void*) {};
  own.sa_flags = SA_SIGINFO;
  sigaddset(&own.sa_mask, SIGUSR1);
  sigaction(SIGTERM, &own, &before);
  CHECK(compiles(cuda::written_kernel("ops/stall.cuh", "stall"), 90));
  sigaction(SIGTERM, &before, &after);
  CHECK(after.sa_sigaction == own.sa_sigaction);
  CHECK((after.sa_flags & SA_SIGINFO) != 0);
  CHECK(sigismember(&after.sa_mask, SIGUSR1) == 1);
}

TEST_CASE("kernels are cached by source and architecture, and survive damage", "[nvrtc]") {
  const testing::TemporaryFolder folder;
  const cuda::KernelSource source = cuda::written_kernel("ops/stall.cuh", "stall");
  const cuda::Cubin fresh = cuda::compile_cached(source, 90, folder.path);
  const std::filesystem::path entry = std::filesystem::directory_iterator(folder.path)->path();
  const auto written = std::filesystem::last_write_time(entry);
  CHECK(cuda::compile_cached(source, 90, folder.path).image == fresh.image);
  CHECK((std::filesystem::last_write_time(entry) == written));
  CHECK(cuda::compile_cached(source, 80, folder.path).image != fresh.image);

  std::ofstream(entry) << "damaged";
  CHECK(cuda::compile_cached(source, 90, folder.path).symbol == fresh.symbol);
}
