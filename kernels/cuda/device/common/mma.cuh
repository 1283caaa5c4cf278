// The tensor cores' mma.sync and the asynchronous copies of sm_80 and later, on the tiles and registers of wgmma.cuh.
// Each warp of a warpgroup multiplies its own 16 rows.
#pragma once

#include "kernels/cuda/device/common/wgmma.cuh"

namespace ferry::device {

/// Starts to copy 16 bytes, or to write as many zeros if not `is_there`.
inline void copy_piece(void* to, const void* from, bool is_there = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(is_there ? 16 : 0)
               : "memory");
}

/// Ends a batch of this thread's copies.
inline void commit_pieces() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Until at most the latest `Running` batches are unfinished.
template <int Running>
void wait_for_pieces() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Running) : "memory");
}

/// Adds the 16 terms of `step` to each of `sums`. `a` is that step's four pairs of a Fragment.
template <class T, Terms B>
__forceinline__ void multiply_step(Sums<kTileSide>& sums, const u32* a, Tile& b, int step) {
  const u32 lane = threadIdx.x % 32;
#pragma unroll
  for (int columns = 0; columns < 4; ++columns) {
    u32 pairs[4];  // of 16 terms and 16 columns
#define FERRY_LOAD_PAIRS(form, piece)                                                     \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : FERRY_4_SUMS("=r", pairs)                                                \
               : "r"(shared_address(piece))                                               \
               : "memory")
    if constexpr (B == Terms::along) {
      FERRY_LOAD_PAIRS("", b.piece(16 * columns + lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2));
    } else {
      FERRY_LOAD_PAIRS(".trans", b.piece(16 * step + lane % 16, 2 * columns + lane / 16));
    }
#define FERRY_MMA(type)                                      \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "  \
      "{%0, %1, %2, %3};"                                    \
      : FERRY_4_SUMS("+f", sums.at + 8 * columns + 4 * half) \
      : FERRY_4_SUMS("r", a), "r"(pairs[2 * half]), "r"(pairs[2 * half + 1]))
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if constexpr (kSame<T, bf16>) {
        FERRY_MMA("bf16");
      } else {
        FERRY_MMA("f16");
      }
    }
  }
#undef FERRY_LOAD_PAIRS
#undef FERRY_MMA
}

/// sums += a b
template <class T>
__forceinline__ void add_product_in_warp(Sums<kTileSide>& sums, const Fragment<T>& a, Tile& b) {
#pragma unroll
  for (int step = 0; step < 4; ++step) multiply_step<T, Terms::down>(sums, a.pairs + 4 * step, b, step);
}

/// sums += a b^T
template <class T>
__forceinline__ void add_transposed_product_in_warp(Sums<kTileSide>& sums, Tile& a, Tile& b) {
  Fragment<T> own;
  own.load(a);
#pragma unroll
  for (int step = 0; step < 4; ++step) multiply_step<T, Terms::along>(sums, own.pairs + 4 * step, b, step);
}

// ---- f32. The tensor cores read 11 bits of it (TF32), so each factor is split in two, and three products make one.
// See Ootomo and Yokota, "Recovering single precision accuracy from Tensor Cores while surpassing the FP32 theoretical
// peak performance".

/// 64 x 64 f32. A row is 16 pieces of 16 bytes, permuted so that neither way of reading it has bank conflicts.
struct alignas(1024) WideTile {
  u8 bytes[2 * kTileBytes];

  u8* piece(u32 row, u32 index) { return bytes + row * 256 + (index ^ 2 * (row % 4 ^ row / 4 % 2)) * 16; }
  f32* at(u32 row, u32 column) { return reinterpret_cast<f32*>(piece(row, column / 4)) + column % 4; }
};

template <>
struct Fragment<f32> : Sums<kTileSide> {
  __forceinline__ static Fragment rounded(const f32* sums) {
    Fragment made;
#pragma unroll
    for (int i = 0; i < kCount; ++i) made.at[i] = sums[i];
    return made;
  }
};

template <int Count>
struct SplitF32 {
  u32 high[Count], low[Count];

  __forceinline__ explicit SplitF32(const f32 (&values)[Count]) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      high[i] = (bits_of(values[i]) + 0x1000U) & ~0x1FFFU;
      low[i] = bits_of(values[i] - from_bits(high[i]));
    }
  }
};

inline void multiply_tf32(f32 (&sums)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : FERRY_4_SUMS("+f", sums)
      : FERRY_4_SUMS("r", a), "r"(b[0]), "r"(b[1]));
}

/// Adds the 8 terms of `step` to each of `sums`. The instruction gives thread t of a quad the terms t and t + 4. Their
/// order is free, so it takes 2t and 2t + 1, which is how accumulators lie, and so `a` does.
template <Terms B>
__forceinline__ void multiply_wide_step(Sums<kTileSide>& sums, const f32* a, WideTile& b, int step) {
  const SplitF32<4> left({a[0], a[2], a[1], a[3]});
#pragma unroll
  for (int columns = 0; columns < 8; ++columns) {
    const u32 column = 8 * columns + threadIdx.x % 32 / 4, term = 8 * step + threadIdx.x % 4 * 2;
    f32 pair[2], part[4] = {};
    if constexpr (B == Terms::along) {
      load<2>(b.at(column, term), pair);
    } else {
      pair[0] = *b.at(term, column), pair[1] = *b.at(term + 1, column);
    }
    const SplitF32<2> right(pair);
    multiply_tf32(part, left.low, right.high);
    multiply_tf32(part, left.high, right.low);
    multiply_tf32(part, left.high, right.high);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums.at[4 * columns + i] += part[i];  // the tensor cores would round towards zero
  }
}

// These loops are not unrolled, which would take seconds to compile.

__forceinline__ void add_product_in_warp(Sums<kTileSide>& sums, Fragment<f32> a, WideTile& b) {
#pragma unroll 1
  for (int step = 0; step < 8; ++step) {
    multiply_wide_step<Terms::down>(sums, a.at, b, step);
#pragma unroll
    for (int i = 4; i < a.kCount; ++i) a.at[i - 4] = a.at[i];  // registers cannot be indexed
  }
}

template <class T>
__forceinline__ void add_transposed_product_in_warp(Sums<kTileSide>& sums, WideTile& a, WideTile& b) {
#pragma unroll 1
  for (int step = 0; step < 8; ++step) {
    f32 own[4];
    load<2>(a.at(sums.row(0), sums.column(4 * step)), own);
    load<2>(a.at(sums.row(1), sums.column(4 * step)), own + 2);
    multiply_wide_step<Terms::along>(sums, own, b, step);
  }
}

}  // namespace ferry::device
