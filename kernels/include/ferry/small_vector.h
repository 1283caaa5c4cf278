#pragma once

#include <ferry/export.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <iterator>
#include <memory>
#include <type_traits>
#include <utility>
#include <vector>

namespace FERRY_PUBLIC ferry {

/// A vector that holds its first `N` elements in place, so that shapes and argument lists cost no allocation.
template <class T, std::size_t N>
class SmallVector {
 public:
  using value_type = T;
  using iterator = T*;
  using const_iterator = const T*;

  SmallVector() {
    if constexpr (kCopiedWhole) std::memset(inline_, 0, sizeof inline_);
  }
  SmallVector(std::initializer_list<T> values) : SmallVector(values.begin(), values.end()) {}
  SmallVector(const std::vector<T>& values) : SmallVector(values.begin(), values.end()) {}
  explicit SmallVector(std::size_t count, const T& value = T()) : SmallVector() { resize(count, value); }
  template <std::input_iterator It>
  SmallVector(It first, const It& last) : SmallVector() {
    for (; first != last; ++first) emplace_back(*first);
  }
  SmallVector(const SmallVector& other) : SmallVector() { copy_from(other); }
  SmallVector(SmallVector&& other) noexcept : SmallVector() { take_from(other); }
  SmallVector& operator=(const SmallVector& other) {
    if (this == &other) return *this;
    release();
    copy_from(other);
    return *this;
  }
  SmallVector& operator=(SmallVector&& other) noexcept {
    if (this == &other) return *this;
    release();
    take_from(other);
    return *this;
  }
  ~SmallVector() { release(); }

  std::size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T* data() { return data_; }
  const T* data() const { return data_; }
  T* begin() { return data_; }
  T* end() { return data_ + size_; }
  const T* begin() const { return data_; }
  const T* end() const { return data_ + size_; }
  T& operator[](std::size_t i) { return data_[i]; }
  const T& operator[](std::size_t i) const { return data_[i]; }
  T& front() { return data_[0]; }
  const T& front() const { return data_[0]; }
  T& back() { return data_[size_ - 1]; }
  const T& back() const { return data_[size_ - 1]; }

  template <class... Arguments>
  T& emplace_back(Arguments&&... arguments) {
    if (size_ == capacity_) [[unlikely]] {
      return grow_with(T(std::forward<Arguments>(arguments)...));  // an argument may be one of the elements
    }
    new (end()) T(std::forward<Arguments>(arguments)...);
    return data_[size_++];
  }

  void push_back(const T& value) { emplace_back(value); }
  void push_back(T&& value) { emplace_back(std::move(value)); }
  void pop_back() { data_[--size_].~T(); }

  void resize(std::size_t count, const T& value = T()) {
    while (size_ > count) pop_back();
    while (size_ < count) push_back(value);
  }

  void clear() {
    while (!empty()) pop_back();
  }

  void insert(const T* position, T value) {
    const auto at = static_cast<std::size_t>(position - data_);
    push_back(std::move(value));
    for (std::size_t i = size_ - 1; i > at; --i) std::swap(data_[i], data_[i - 1]);
  }

  void erase(const T* position) {
    for (auto i = static_cast<std::size_t>(position - data_); i + 1 < size_; ++i) data_[i] = std::move(data_[i + 1]);
    pop_back();
  }

  friend bool operator==(const SmallVector& a, const SmallVector& b) {
    if (a.size_ != b.size_) return false;
    for (std::size_t i = 0; i < a.size_; ++i) {
      if (!(a[i] == b[i])) return false;
    }
    return true;
  }

 private:
  // A short array of plain values is copied quicker whole than element by element.
  static constexpr bool kCopiedWhole = std::is_trivial_v<T> && sizeof(T[N]) <= 64;

  T* in_place() { return reinterpret_cast<T*>(inline_); }
  bool on_heap() const { return capacity_ > N; }

  void release() {
    clear();
    if (!on_heap()) return;
    std::allocator<T>().deallocate(std::exchange(data_, in_place()), capacity_);
    capacity_ = N;
  }

  // These two start from an empty vector.
  void copy_from(const SmallVector& other) {
    if (kCopiedWhole && !other.on_heap()) {
      std::memcpy(inline_, other.inline_, sizeof inline_);
      size_ = other.size_;
    } else {
      for (const T& value : other) push_back(value);
    }
  }

  void take_from(SmallVector& other) noexcept {
    if (other.on_heap()) {
      data_ = std::exchange(other.data_, other.in_place());
      capacity_ = std::exchange(other.capacity_, N);
      size_ = std::exchange(other.size_, 0);
    } else if constexpr (kCopiedWhole) {
      copy_from(other);
    } else {
      for (; size_ < other.size_; ++size_) new (end()) T(std::move(other[size_]));
      other.clear();
    }
  }

  [[gnu::noinline]] T& grow_with(T value) {
    const std::uint32_t count = size_;
    T* larger = std::allocator<T>().allocate(std::size_t{2} * count);
    std::uninitialized_move(begin(), end(), larger);
    release();
    data_ = larger;
    capacity_ = 2 * count;
    size_ = count + 1;
    return *new (larger + count) T(std::move(value));
  }

  T* data_ = in_place();
  std::uint32_t size_ = 0, capacity_ = N;
  alignas(T) std::byte inline_[sizeof(T[N])];
};

}  // namespace ferry
