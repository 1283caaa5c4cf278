#include "engine/files/io.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <filesystem>
#include <system_error>

#include "engine/dispatch/stages/interceptor.h"
#include "engine/dispatch/stages/trace.h"
#include "engine/tensor/deferred.h"
#include "engine/tensor/sharded.h"

namespace ferry::files {

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

void File::check(bool succeeded, std::string_view action) const {
  if (!succeeded) refuse("cannot ", action, ": ", std::generic_category().message(errno));
}

Reader::Reader(const char* call, const std::string& path) : Input(call, path) {
  descriptor_ = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);  // a pipe would wait for its writer
  struct stat status {};
  check(descriptor_ >= 0 && fstat(descriptor_, &status) == 0, "open it");
  if (!S_ISREG(status.st_mode)) refuse("it is a folder, a pipe or a device; name a regular file");
  size_ = static_cast<std::uint64_t>(status.st_size);
}

std::size_t Reader::read_some(std::span<std::byte> into) {
  ssize_t count = 0;
  do {
    count = ::read(descriptor_, into.data(), into.size());
  } while (count < 0 && errno == EINTR);
  check(count >= 0, "read it");
  if (count == 0) refuse("it shrank while it was read; wait for its writer to finish");
  return count;
}

void Reader::read_at(std::uint64_t offset, std::span<std::byte> into) const {
  while (!into.empty()) {
    const ssize_t count = pread(descriptor_, into.data(), into.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    check(count >= 0, "read it");
    if (count == 0) refuse("it shrank while it was read; wait for its writer to finish");
    into = into.subspan(count);
    offset += count;
  }
}

void Input::require(std::uint64_t bytes, std::string_view what) const {
  if (bytes <= remaining()) return;
  refuse(what, " needs ", bytes, " bytes and only ", remaining(),
         " are left; the file is cut short or of another format, so fetch or save it again");
}

void Input::read(std::span<std::byte> into) {
  require(into.size(), "the data");
  position_ += into.size();
  while (!into.empty()) into = into.subspan(read_some(into));
}

std::string Input::read_text(std::uint64_t bytes, std::string_view what) {
  require(bytes, what);
  std::string text(bytes, '\0');
  read(std::as_writable_bytes(std::span(text)));
  return text;
}

std::uint64_t Input::read_number(std::size_t bytes, std::string_view what) {
  require(bytes, what);
  std::uint64_t number = 0;
  read(std::as_writable_bytes(std::span(&number, 1)).first(bytes));
  return number;
}

AtomicWriter::AtomicWriter(const char* call, const std::string& path) : File(call, path), target_(path) {
  struct stat old {};
  const bool replaces = stat(path.c_str(), &old) == 0;
  if (replaces && !S_ISREG(old.st_mode)) refuse("it is a folder, a pipe or a device; name a regular file");
  // A symbolic link stays one: the file that it points to is replaced.
  std::error_code error;
  if (const auto resolved = std::filesystem::canonical(path, error); !error) target_ = resolved;

  // Not mkstemp, which would ignore the umask.
  static std::atomic<std::uint64_t> drafts{0};
  do {
    draft_ = concat(target_, '.', getpid(), '-', drafts++, ".partial");
    descriptor_ = open(draft_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, replaces ? old.st_mode & 0777 : 0666);
  } while (descriptor_ < 0 && errno == EEXIST);
  check(descriptor_ >= 0, "create a file in its folder");
}

AtomicWriter::~AtomicWriter() {
  if (!draft_.empty()) unlink(draft_.c_str());
}

void AtomicWriter::write(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::write(descriptor_, bytes.data(), bytes.size());
    if (count < 0 && errno == EINTR) continue;
    check(count > 0, "write it");
    bytes = bytes.subspan(count);
  }
}

void AtomicWriter::write_elements(const Tensor& tensor) {
  if (is_modelled(tensor))
    refuse("a tensor on ", tensor.device(), " has no values in a DryRun; leave the save out of it");
  const bool is_unplaced = is_deferred(tensor) && !tensor.device().is_group();
  const Tensor host = (is_unplaced ? snapshot_of(tensor) : tensor.detach()).to(cpu()).contiguous();
  refuse_host_read("save");
  write({buffer_of(host).as<std::byte>(), host.numel() * itemsize(host.dtype())});
}

void AtomicWriter::commit() {
  check(fsync(descriptor_) == 0 && close(std::exchange(descriptor_, -1)) == 0, "write it");
  check(rename(draft_.c_str(), target_.c_str()) == 0, "replace it");
  draft_.clear();

  // The new name survives a power cut once its folder is flushed too. Some file systems cannot do that, and the file
  // is in place either way, so a failure here is not an error.
  const std::filesystem::path folder = std::filesystem::path(target_).parent_path();
  descriptor_ = open(folder.empty() ? "." : folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor_ >= 0) fsync(descriptor_);
}

void refuse_for_memory(const char* call, const std::string& path) {
  throw OutOfMemory(
      concat(call, ": ", path, ": the host ran out of memory while reading it; free some, or split the file"));
}

std::uint64_t checked_bytes(const File& file, const Shape& shape, DType dtype) {
  if (shape.size() > kMostDims) file.refuse("an array has ", shape.size(), " dims, and the limit is ", kMostDims);
  try {
    return checked_numel("", shape) * itemsize(dtype);
  } catch (const Error&) {
    file.refuse("no array can have the shape ", shape, "; the file is damaged, so fetch or save it again");
  }
}

Tensor read_elements(Layout layout, DType dtype, std::endian order,
                     const std::function<void(std::span<std::byte>)>& fill) {
  refuse_in_trace("load", "read a file; load it before the call");
  const Tensor tensor = allocate(std::move(layout), dtype, cpu());
  const std::size_t width = itemsize(dtype);
  const std::span bytes(buffer_of(tensor).as<std::byte>(), tensor.numel() * width);
  fill(bytes);
  if (order != std::endian::native && width > 1) {
    for (auto element = bytes.begin(); element != bytes.end(); element += width) std::reverse(element, element + width);
  }
  if (dtype == boolean) {  // kernels count on 0 and 1
    for (std::byte& byte : bytes) byte = std::byte{byte != std::byte{0}};
  }
  Interceptor::announce(tensor, bytes);
  return tensor;
}

std::optional<DType> dtype_coded(CodeColumn format, std::string_view code) {
  for (const DType dtype : kernels::all_dtypes()) {
    if (!code.empty() && detail::traits_of(dtype).*format == code) return dtype;
  }
  return std::nullopt;
}

std::string list_codes(CodeColumn format, const std::function<std::string(const char*)>& spell) {
  std::string list;
  for (const detail::DTypeTraits& row : detail::kDTypeTraits) {
    if (*(row.*format) != '\0') list += concat(list.empty() ? "" : ", ", spell(row.*format));
  }
  return list.replace(list.rfind(','), 1, " or");
}

std::string printable(std::string_view text) {
  constexpr std::size_t kLongest = 200;
  std::string shown(text.substr(0, kLongest));
  std::replace_if(
      shown.begin(), shown.end(), [](unsigned char c) { return c < ' ' || c == 0x7F; }, '?');
  return text.size() > kLongest ? shown + "..." : shown;
}

std::string excerpt(std::string_view text) { return concat('"', printable(text), '"'); }

}  // namespace ferry::files
