// The device of a dry run. It counts memory and takes none, and its streams are clocks: work advances one by its
// modelled time, and a fence carries the time at which it was recorded. So work overlaps just where the engine's fences
// let it on a GPU. A kernel takes as long as its bytes or its multiply-adds need, whichever is longer (a roofline).
#pragma once

#include <ferry/dtype.h>

#include <string_view>
#include <vector>

#include "kernels/runtime/backend.h"
#include "kernels/runtime/gpu_description.h"

namespace ferry::kernels {

/// What the time of a kernel depends on.
struct KernelWork {
  std::size_t bytes = 0;  // each input and output once
  double multiply_adds = 0;
  DType dtype = f32;          // of the factors
  bool is_attention = false;  // which has exponentials between its matmuls
  bool allows_tf32 = false;
};

class ModelledDevice final : public Backend {
 public:
  struct Span {
    std::string name;
    bool communicates;
    double start_us, duration_us;
  };

  /// It stands in for the GPUs or, to check its memory against a real run, for `cpu(1)`.
  ModelledDevice(const GpuDescription& gpu, bool replaces_gpus);

  /// That of the calling thread's dry run, or null.
  static inline thread_local constinit ModelledDevice* active = nullptr;

  /// Whether it takes the place of that device. Throws for a GPU other than the first.
  bool replaces(bool is_cuda, int index) const;

  void run_kernel(std::string_view name, const KernelWork& work);
  void communicate(std::string_view name, double microseconds) { communication_.spend(name, microseconds); }

  /// Waits for both streams, and returns their work since the last call, timed from then.
  std::vector<Span> take_timeline();

  const GpuDescription& gpu() const { return gpu_; }

  /// Its streams are of the CPU's kind, so it answers questions about kernels as a CPU does.
  bool is_cuda() const override { return false; }
  std::string describe() const override;
  Stream& compute() override { return compute_; }
  Stream& communication() override { return communication_; }
  bool reaches(Backend& /*peer*/) override { return false; }
  std::size_t reserved_bytes() override { return memory().live(); }
  void release_cache() override {}

 private:
  class Clock final : public CpuStream {
   public:
    explicit Clock(ModelledDevice& device) : CpuStream(device), device_(device) {}

    void spend(std::string_view name, double microseconds);

    void* allocate(std::size_t bytes) override;
    void free(void* /*data*/, std::size_t bytes) noexcept override { device_.memory().remove(bytes); }
    void copy_bytes(void* to, const void* from, std::size_t bytes, Direction direction) override;
    Fence record() override;
    void wait(const Fence& fence) override;
    void synchronize() override {}

    double now = 0;

   private:
    ModelledDevice& device_;
  };

  void check_active() const;

  const GpuDescription& gpu_;
  bool replaces_gpus_;
  Clock compute_{*this}, communication_{*this};
  double origin_ = 0;
  std::vector<Span> spans_;
  std::uintptr_t next_address_ = std::uintptr_t{1} << 60;  // which no process can have
};

}  // namespace ferry::kernels
