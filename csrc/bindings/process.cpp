// What Python cannot do for itself as a rank starts and ends: learn the status of an exit in time,
// and keep a deadline while another thread holds the GIL.
#include <pybind11/stl.h>
#include <signal.h>
#include <unistd.h>

#include <condition_variable>
#include <cstdio>
#include <cstring>
#include <mutex>
#include <optional>
#include <thread>

#include "bindings/bindings.h"

namespace py = pybind11;

namespace horosign {
namespace {

using Seconds = std::chrono::duration<double>;

// A negative code stands for death by that signal.
[[noreturn]] void end_process(int code) {
  if (code < 0) kill(getpid(), -code);
  _exit(code);
}

#if PY_VERSION_HEX < 0x030C0000
// Before Python 3.12, sys.exit(3) raises a bare 3, which nothing may ever turn into a SystemExit.
// The function is changed in its table, which also reaches `from sys import exit`.
void have_sys_exit_raise_instances() {
  using Function = PyObject* (*)(PyObject*, PyObject* const*, Py_ssize_t);
  static Function original;
  const Function replacement = [](PyObject* sys, PyObject* const* args, Py_ssize_t count) {
    PyObject* const result = original(sys, args, count);
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    PyErr_Restore(type, value, traceback);
    return result;
  };
  PyMethodDef* method = PyModule_GetDef(py::module_::import("sys").ptr())->m_methods;
  while (method->ml_name && std::strcmp(method->ml_name, "exit") != 0) ++method;
  if (method->ml_flags != METH_FASTCALL) throw std::logic_error("sys.exit is not CPython's");
  original = reinterpret_cast<Function>(reinterpret_cast<void (*)()>(method->ml_meth));
  method->ml_meth = reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(replacement));
}
#endif

// This patches a built-in type, as no hook of Python's is told the status of an exit.
// The interpreter reads the `code` of an uncaught SystemExit, and only that read has no Python
// frame.
void on_system_exit(const py::function& callback) {
  auto* const type = reinterpret_cast<PyTypeObject*>(PyExc_SystemExit);
#if PY_VERSION_HEX < 0x030C0000
  have_sys_exit_raise_instances();
  const auto members = py::reinterpret_borrow<py::dict>(type->tp_dict);
#else
  const auto members = py::reinterpret_steal<py::dict>(PyType_GetDict(type));
#endif
  const py::object field = members["code"];
  const py::cpp_function get([field, callback](py::handle exception) {
    const py::object code = field.attr("__get__")(exception);
    if (!PyEval_GetFrame()) callback(code);
    return code;
  });
  const py::handle property(reinterpret_cast<PyObject*>(&PyProperty_Type));
  members["code"] = property(get, field.attr("__set__"), field.attr("__delete__"));
  PyType_Modified(type);
}

// Ends the process once Python has cleaned up, or after `seconds`. That is before mpi4py's own
// Py_AtExit function, whose MPI_Finalize would wait for every rank, and before the libraries that
// the engine's thread still calls are torn down.
void exit_after_python(int code, double seconds) {
  static int final_code;
  final_code = code;
  std::thread([=] {
    std::this_thread::sleep_for(Seconds(seconds));
    end_process(code);
  }).detach();
  // If Python's table of these is full, the thread still ends the process.
  Py_AtExit([] {
    std::fflush(nullptr);
    end_process(final_code);
  });
}

// Unless it is cancelled within `seconds`, writes `text` to stderr and exits with `code`, if any.
class Alarm {
 public:
  Alarm(double seconds, std::string text, std::optional<int> code)
      : thread_([this, seconds, text = std::move(text), code] {
          std::unique_lock lock(mutex_);
          if (wakes_.wait_for(lock, Seconds(seconds), [this] { return cancelled_; })) return;
          std::fputs(text.c_str(), stderr);
          if (code) end_process(*code);
        }) {}
  Alarm(const Alarm&) = delete;
  ~Alarm() { cancel(); }

  void cancel() {
    {
      const std::lock_guard lock(mutex_);
      cancelled_ = true;
    }
    wakes_.notify_one();
    if (thread_.joinable()) thread_.join();
  }

 private:
  std::mutex mutex_;  // Guards `cancelled_`.
  std::condition_variable wakes_;
  bool cancelled_ = false;
  std::thread thread_;
};

}  // namespace

void bind_process(py::module_& module) {
  module.def("on_system_exit", &on_system_exit);
  module.def("exit_after_python", &exit_after_python);
  py::class_<Alarm>(module, "Alarm")
      .def(py::init<double, std::string, std::optional<int>>())
      .def("cancel", &Alarm::cancel);
}

}  // namespace horosign
