#pragma once

#include <ferry/data.h>

#include <memory>

namespace ferry::python {

/// A loader whose workers may call Python. Its destructor waits for them, so they must be able to finish.
class LoaderObject {
 public:
  explicit LoaderObject(data::Loader loader) : loader_(std::make_unique<data::Loader>(std::move(loader))) {}
  LoaderObject(const LoaderObject&) = delete;
  LoaderObject& operator=(const LoaderObject&) = delete;
  ~LoaderObject();

  data::Loader& get() const { return *loader_; }

 private:
  std::unique_ptr<data::Loader> loader_;
};

}  // namespace ferry::python
