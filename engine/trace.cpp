#include "engine/trace.h"

namespace ferry {

Trace*& Trace::active() {
  thread_local Trace* of_thread = nullptr;
  return of_thread;
}

void refuse_in_trace(std::string_view call, std::string_view why) {
  if (Trace::active() != nullptr) fail(call, "a compiled step cannot ", why);
}

void refuse_host_read(std::string_view call) {
  refuse_in_trace(
      call,
      "read a tensor's values on the host, since its C++ code runs once, before any kernel does; return the "
      "tensor and read it after the call, or choose between values with where()");
}

}  // namespace ferry
