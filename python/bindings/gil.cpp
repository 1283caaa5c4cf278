#include "python/bindings/gil.h"

#include <unistd.h>

#include <utility>

#include "engine/dispatch/interrupt.h"

namespace nb = nanobind;

namespace ferry::python {
namespace {

int open_scopes = 0;  // the GIL guards it

/// It runs no handler, since one might call ferry from inside the wait. The signal stays pending for Python, and counts
/// only if that will raise KeyboardInterrupt: a program with a handler of its own wants to stop in its own time.
bool ctrl_c_is_pending() {
  const nb::gil_scoped_acquire gil;
  if (PyOS_InterruptOccurred() == 0) return false;
  const nb::module_ signals = nb::module_::import_("_signal");
  const bool raises = signals.attr("getsignal")(signals.attr("SIGINT")).is(signals.attr("default_int_handler"));
  PyErr_SetInterrupt();
  return raises;
}

}  // namespace

WithoutGil::WithoutGil() : outer_check_(std::exchange(interrupt_check, ctrl_c_is_pending)) {
  ++open_scopes;
  thread_ = PyEval_SaveThread();
}

WithoutGil::~WithoutGil() {
  try {
    PyEval_RestoreThread(thread_);
  } catch (...) {
    // Python is exiting, and ends this daemon thread by unwinding it, which would abort the process from here.
    while (true) pause();
  }
  --open_scopes;
  interrupt_check = outer_check_;
}

bool WithoutGil::is_open_anywhere() { return open_scopes > 0; }

Kept keep_for_library(nb::object object) {
  return {new nb::object(std::move(object)), [](const nb::object* kept) {
            if (!nb::is_alive()) return;
            const nb::gil_scoped_acquire gil;
            delete kept;
          }};
}

}  // namespace ferry::python
