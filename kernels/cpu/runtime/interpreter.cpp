#include "kernels/cpu/runtime/interpreter.h"

#include <algorithm>

#include "kernels/cpu/runtime/simd.h"
#include "kernels/cpu/runtime/types.h"

namespace ferry::kernels::cpu {
namespace {

constexpr int64_t kCacheLine = 64;

/// Calls `visit(done, offset, length)` for each run along the innermost loop among `count` iterations from `start`.
template <class Visit>
void for_each_run(const Loop& loop, std::size_t index, int64_t start, int64_t count, const Visit& visit) {
  const Strides& strides = loop.strides[index];
  if (loop.rank() == 1) return visit(0, start * strides[0], count);
  int64_t along = start % loop.sizes[0];
  int64_t row = start / loop.sizes[0] % loop.sizes[1];
  int64_t offset = loop.offset(index, start);
  for (int64_t done = 0; done < count; along = 0) {
    const int64_t length = std::min(count - done, loop.sizes[0] - along);
    visit(done, offset, length);
    done += length;
    if (++row < loop.sizes[1]) {
      offset += strides[1] - along * strides[0];
    } else {
      row = 0;
      offset = loop.offset(index, start + done);
    }
  }
}

/// Choosing the instruction set costs more than it gains on a shorter run.
constexpr int64_t kShortestVectorised = 16;

template <class T>
void fill_run(T* to, int64_t count, T value) {
  vectorised([=] { std::fill_n(to, count, value); });
}

template <class To, class From>
inline void convert_run(To* to, int64_t to_stride, const From* from, int64_t from_stride, int64_t count) {
  if (to_stride == 1 && from_stride == 0) {
    std::fill_n(to, count, scalar::convert<To>(*from));
  } else if (to_stride == 1 && from_stride == 1 && count >= kShortestVectorised) {
    vectorised([=] {
      for (int64_t i = 0; i < count; ++i) to[i] = scalar::convert<To>(from[i]);
    });
  } else {
    for (int64_t i = 0; i < count; ++i) to[i * to_stride] = scalar::convert<To>(from[i * from_stride]);
  }
}

/// The C library's vector log and cos round otherwise than its scalar ones. So these are made in whole vectors only,
/// and an element's bits do not depend on where in a run it lies, as when a rank draws its share of a tensor.
template <class T>
void generate_normal(scalar::u64 seed, scalar::u64 draw, T* to, int64_t offset, int64_t stride, int64_t count) {
  constexpr int64_t kWidestVector = 16;
  static_assert(kBlock % kWidestVector == 0);
  std::array<T, kBlock> made;
  vectorised([=, values = made.data(), padded = ceil_div(count, kWidestVector) * kWidestVector] {
    for (int64_t i = 0; i < padded; ++i) values[i] = scalar::normal<T>(seed, draw, offset + i * stride);
  });
  std::copy_n(made.data(), count, to);
}

/// Makes the values of a source that has no memory behind it. `count` is at most a block.
template <class T>
void generate_run(const Source& source, T* to, int64_t offset, int64_t stride, int64_t count) {
  const auto each = [=](auto value) {
    vectorised([=] {
      for (int64_t i = 0; i < count; ++i) to[i] = value(offset + i * stride);
    });
  };
  const scalar::u64 seed = source.seed, draw = source.draw;
  if (source.kind == Source::Kind::index) return each([](int64_t at) { return static_cast<T>(at); });
  if constexpr (scalar::kReal<T>) {
    if (source.kind == Source::Kind::uniform)
      return each([=](int64_t at) { return scalar::uniform<T>(seed, draw, at); });
    generate_normal(seed, draw, to, offset, stride, count);
  }
}

#define FERRY_ARGUMENTS_1 a[i]
#define FERRY_ARGUMENTS_2 a[i], b[i]
#define FERRY_ARGUMENTS_3 a[i], b[i], c[i]
#define FERRY_CASE(name, arity)                                                        \
  case Function::name:                                                                 \
    for (int64_t i = 0; i < count; ++i) to[i] = scalar::name(FERRY_ARGUMENTS_##arity); \
    break;

/// The commonest instructions, with a fixed trip count: they are so cheap that loop overhead would double their cost.
template <class T>
bool execute_unrolled(Function function, T* __restrict to, const T* a, const T* b) {
  const auto each = [=](auto math) {
    constexpr int64_t kUnroll = 64;
    for (int64_t start = 0; start < kBlock; start += kUnroll) {
      for (int64_t i = start; i < start + kUnroll; ++i) to[i] = math(a[i], b[i]);
    }
    return true;
  };
  switch (function) {
    case Function::add: return each([](T x, T y) { return scalar::add(x, y); });
    case Function::sub: return each([](T x, T y) { return scalar::sub(x, y); });
    case Function::mul: return each([](T x, T y) { return scalar::mul(x, y); });
    default: return false;
  }
}

template <class T>
void execute(Function function, T* __restrict to, const T* a, const T* b, const T* c, int64_t count) {
  if (count == kBlock && execute_unrolled(function, to, a, b)) return;
  switch (function) {
    FERRY_SCALAR_FUNCTIONS(FERRY_CASE)
    case Function::constant: break;
  }
}

template <class T>
constexpr DType kDType = !scalar::kReal<T> ? i64
                         : sizeof(T) == 8  ? f64
                                           : f32;

}  // namespace

template <class T>
Interpreter<T>::Interpreter(const Mapping& mapping, const Loop& loop)
    : mapping_(mapping), loop_(loop), count_(loop.count()), run_(loop.sizes[0]) {
  const ScalarProgram& program = *mapping.program;
  const auto needed = static_cast<std::size_t>(program.values() * kBlock);
  if (needed > local_.size()) spilled_ = std::make_unique_for_overwrite<T[]>(needed);
  registers_ = spilled_ ? spilled_.get() : local_.data();
  for (int value = 0, count = program.values(); value < count; ++value) values_.push_back(registers(value));

  // What is the same for every element is written once.
  const auto is_zero = [](int64_t stride) { return stride == 0; };
  const int64_t width = std::min(kBlock, loop.count());
  for (int i = 0; i < program.inputs(); ++i) {
    const Source& input = mapping.inputs[i];
    const Strides& strides = loop.strides[mapping.outputs.size() + i];
    if (input.kind == Source::Kind::number) {
      fill_run(registers(i), width, scalar::kReal<T> ? static_cast<T>(input.real) : static_cast<T>(input.whole));
    } else if (width > 0 && std::all_of(strides.begin(), strides.end(), is_zero)) {
      values_[i] = load(i, 0, width);
    } else {
      const bool is_own = input.kind == Source::Kind::memory && input.buffer.dtype == kDType<T>;
      varying_.push_back({.input = i,
                          .in_place = is_own && loop.contiguous(mapping.outputs.size() + i),
                          .repeats = std::all_of(strides.begin() + 1, strides.end(), is_zero),
                          .is_dense = is_own && strides[0] == 1});
    }
  }
  std::size_t value = program.inputs();
  for (const ScalarInstruction& instruction : program.code()) {
    T* to = registers(value++);
    if (instruction.function == Function::constant) fill_run(to, width, scalar::convert<T>(instruction.constant));
  }
}

template <class T>
const T* Interpreter<T>::block_of(Varying& varying, int64_t start, int64_t count) {
  const Source& source = mapping_.inputs[varying.input];
  const T* from = source.buffer.as<T>();
  if (varying.in_place) {
    // The next block then arrives while the program runs on this one.
    const int64_t end = std::min(start + 2 * kBlock, count_);
    for (int64_t at = start + kBlock; at < end; at += kCacheLine / sizeof(T)) __builtin_prefetch(from + at);
    return from + start;
  }
  if (!varying.repeats) return load(varying.input, start, count);
  const int64_t along = start % run_;
  if (varying.is_dense && along + count <= run_) return from + along;
  if (varying.held_from == along) return registers(varying.input);
  varying.held_from = count == kBlock ? along : -1;
  return load(varying.input, start, count);
}

template <class T>
const T* Interpreter<T>::load(std::size_t input, int64_t start, int64_t count) {
  const Source& source = mapping_.inputs[input];
  const std::size_t index = mapping_.outputs.size() + input;
  const int64_t stride = loop_.strides[index][0];
  T* to = registers(input);
  if (source.kind != Source::Kind::memory) {
    for_each_run(loop_, index, start, count, [&](int64_t done, int64_t offset, int64_t length) {
      generate_run(source, to + done, source.first + offset, stride, length);
    });
    return to;
  }
  with_element(source.buffer.dtype, [&]<class Stored>(Stored) {
    for_each_run(loop_, index, start, count, [&](int64_t done, int64_t offset, int64_t length) {
      convert_run(to + done, 1, source.buffer.as<const Stored>() + offset, stride, length);
    });
  });
  return to;
}

template <class T>
void Interpreter<T>::evaluate(int64_t start, int64_t count) {
  const ScalarProgram& program = *mapping_.program;
  for (Varying& varying : varying_) values_[varying.input] = block_of(varying, start, count);
  if (program.code().empty()) return;
  vectorised([&program, count, values = values_.data(), first = registers(program.inputs())] {
    T* to = first;
    for (const ScalarInstruction& instruction : program.code()) {
      const std::array<int, 3>& at = instruction.arguments;
      execute(instruction.function, to, values[at[0]], values[at[1]], values[at[2]], count);
      to += kBlock;
    }
  });
}

template <class T>
void Interpreter<T>::run(int64_t begin, int64_t end) {
  for (int64_t start = begin; start < end; start += kBlock) {
    const int64_t count = std::min(kBlock, end - start);
    evaluate(start, count);
    for (std::size_t i = 0; i < mapping_.outputs.size(); ++i) {
      store(result(i), mapping_.outputs[i], loop_, i, start, count);
    }
  }
}

template <class T>
void store(const T* values, const Buffer& buffer, const Loop& loop, std::size_t index, int64_t start, int64_t count) {
  with_storage(buffer.dtype, [&]<class Stored>(Stored) {
    if (loop.contiguous(index)) return convert_run(buffer.as<Stored>() + start, 1, values, 1, count);
    for_each_run(loop, index, start, count, [&](int64_t done, int64_t offset, int64_t length) {
      convert_run(buffer.as<Stored>() + offset, loop.strides[index][0], values + done, 1, length);
    });
  });
}

template class Interpreter<scalar::f32>;
template class Interpreter<scalar::f64>;
template class Interpreter<scalar::i64>;
template void store(const scalar::f64*, const Buffer&, const Loop&, std::size_t, int64_t, int64_t);
template void store(const scalar::i64*, const Buffer&, const Loop&, std::size_t, int64_t, int64_t);

}  // namespace ferry::kernels::cpu
