// Builds error messages of the form "call: what is wrong; the fix".
#pragma once

#include <ferry/error.h>

#include <cstddef>
#include <initializer_list>
#include <sstream>
#include <string>
#include <string_view>

namespace ferry {

/// A reference to anything that a stream can print. Its type is erased, so that thousands of messages share their code.
struct Printable {
  explicit Printable(const char* text)
      : value(text), print([](std::ostream& out, const void* what) { out << static_cast<const char*>(what); }) {}

  template <class T>  // a function too, such as std::fixed
  explicit Printable(const T& part)
      : value(reinterpret_cast<const void*>(&part)), print([](std::ostream& out, const void* what) {
          out << *reinterpret_cast<const T*>(const_cast<void*>(what));
        }) {}

  const void* value;
  void (*print)(std::ostream&, const void*);
};

[[gnu::noinline]] inline std::string concat_printables(std::initializer_list<Printable> parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());  // the host's locale must not put separators into sizes or generated code
  for (const Printable& part : parts) part.print(text, part.value);
  return text.str();
}

[[noreturn, gnu::cold, gnu::noinline]] inline void throw_error(std::initializer_list<Printable> parts) {
  throw Error(concat_printables(parts));
}

template <class... Parts>
std::string concat(const Parts&... parts) {
  return concat_printables({Printable(parts)...});
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(std::string_view call, const Parts&... parts) {
  throw_error({Printable(call), Printable(": "), Printable(parts)...});
}

/// A byte count for people: "1.50 GiB".
std::string format_bytes(std::size_t bytes);

}  // namespace ferry
