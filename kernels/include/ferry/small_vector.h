#pragma once

#include <array>
#include <cstddef>
#include <initializer_list>
#include <iterator>
#include <memory>
#include <utility>
#include <vector>

namespace ferry {

/// A vector that holds its first `N` elements in place, so that shapes and argument lists cost no allocation.
template <class T, std::size_t N>
class SmallVector {
 public:
  using value_type = T;
  using iterator = T*;
  using const_iterator = const T*;

  SmallVector() = default;
  SmallVector(std::initializer_list<T> values) : SmallVector(values.begin(), values.end()) {}
  SmallVector(const std::vector<T>& values) : SmallVector(values.begin(), values.end()) {}
  explicit SmallVector(std::size_t count, const T& value = T()) { resize(count, value); }
  template <std::input_iterator It>
  SmallVector(It first, It last) {
    for (; first != last; ++first) push_back(*first);
  }
  SmallVector(const SmallVector& other) : inline_(other.inline_), size_(other.size_) {
    if (other.heap_ == nullptr) return;
    capacity_ = other.capacity_;
    heap_ = std::make_unique<T[]>(capacity_);
    for (std::size_t i = 0; i < size_; ++i) heap_[i] = other.heap_[i];
  }
  SmallVector(SmallVector&& other) noexcept
      : inline_(std::move(other.inline_)),
        heap_(std::move(other.heap_)),
        size_(std::exchange(other.size_, 0)),
        capacity_(std::exchange(other.capacity_, N)) {}
  SmallVector& operator=(const SmallVector& other) {
    if (this != &other) *this = SmallVector(other);
    return *this;
  }
  SmallVector& operator=(SmallVector&& other) noexcept {
    if (this == &other) return *this;
    inline_ = std::move(other.inline_);
    heap_ = std::move(other.heap_);
    size_ = std::exchange(other.size_, 0);
    capacity_ = std::exchange(other.capacity_, N);
    return *this;
  }
  ~SmallVector() = default;

  std::size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T* data() { return heap_ != nullptr ? heap_.get() : inline_.data(); }
  const T* data() const { return heap_ != nullptr ? heap_.get() : inline_.data(); }
  T* begin() { return data(); }
  T* end() { return data() + size_; }
  const T* begin() const { return data(); }
  const T* end() const { return data() + size_; }
  T& operator[](std::size_t i) { return data()[i]; }
  const T& operator[](std::size_t i) const { return data()[i]; }
  T& front() { return data()[0]; }
  const T& front() const { return data()[0]; }
  T& back() { return data()[size_ - 1]; }
  const T& back() const { return data()[size_ - 1]; }

  void push_back(T value) {
    if (size_ == capacity_) grow();
    data()[size_++] = std::move(value);
  }

  void pop_back() { data()[--size_] = T(); }

  void resize(std::size_t count, const T& value = T()) {
    while (size_ > count) pop_back();
    while (size_ < count) push_back(value);
  }

  void clear() { resize(0); }

  void insert(const T* position, T value) {
    const auto at = static_cast<std::size_t>(position - data());
    push_back(std::move(value));
    for (std::size_t i = size_ - 1; i > at; --i) std::swap(data()[i], data()[i - 1]);
  }

  void erase(const T* position) {
    for (auto i = static_cast<std::size_t>(position - data()); i + 1 < size_; ++i) data()[i] = std::move(data()[i + 1]);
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
  [[gnu::noinline]] void grow() {
    auto larger = std::make_unique<T[]>(2 * capacity_);
    for (std::size_t i = 0; i < size_; ++i) larger[i] = std::move(data()[i]);
    heap_ = std::move(larger);
    capacity_ *= 2;
  }

  std::array<T, N> inline_{};
  std::unique_ptr<T[]> heap_;  // holds every element once there have been more than N
  std::size_t size_ = 0, capacity_ = N;
};

}  // namespace ferry
