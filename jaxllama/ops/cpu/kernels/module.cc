// The Python module.

#include <Python.h>

#include "handlers.h"
#include "kernels.h"

namespace jaxllama {
namespace {

PyObject* Handlers(PyObject*, PyObject*) {
  PyObject* found = PyDict_New();
  for (const auto& [name, handler] : NamedHandlers()) {
    PyObject* capsule = PyCapsule_New(handler, nullptr, nullptr);
    if (found && (!capsule || PyDict_SetItemString(found, name, capsule))) Py_CLEAR(found);
    Py_XDECREF(capsule);
  }
  return found;
}

PyObject* Variants(PyObject*, PyObject*) {
  PyObject* names = PyTuple_New(SupportedVariants().size());
  for (size_t i = 0; names && i < SupportedVariants().size(); ++i) {
    PyTuple_SetItem(names, i, PyUnicode_FromString(SupportedVariants()[i].name));
  }
  return names;
}

PyObject* SetThreads(PyObject*, PyObject* count) {
  const long value = PyLong_AsLong(count);
  if (PyErr_Occurred()) return nullptr;
  SetThreadCount(std::max(1L, value));
  Py_RETURN_NONE;
}

// quantization/rounding.py makes the arrays, in the sizes that Int4Search describes.
PyObject* SearchInt4(PyObject*, PyObject* arguments) {
  const char *variant, *dtype;
  Py_buffer values, weights, ranges, codes, scales, zeros;
  if (!PyArg_ParseTuple(arguments, "ssy*y*y*w*w*w*", &variant, &dtype, &values, &weights, &ranges,
                        &codes, &scales, &zeros)) {
    return nullptr;
  }
  const int64_t depth = weights.len / 4, candidates = ranges.len / 8;
  const float* under = static_cast<const float*>(ranges.buf);
  const Int4Search op{values.buf, ParseType(dtype), codes.len / depth, depth,
                      static_cast<const float*>(weights.buf), under, under + candidates, candidates,
                      static_cast<int8_t*>(codes.buf), static_cast<F16*>(scales.buf),
                      static_cast<int8_t*>(zeros.buf)};
  Py_BEGIN_ALLOW_THREADS
  Find(variant).int4_search(op);
  Py_END_ALLOW_THREADS
  for (Py_buffer* held : {&values, &weights, &ranges, &codes, &scales, &zeros}) {
    PyBuffer_Release(held);
  }
  Py_RETURN_NONE;
}

PyMethodDef methods[] = {
    {"search_int4", SearchInt4, METH_VARARGS, "Fills in int4 codes, scales and zero points."},
    {"handlers", Handlers, METH_NOARGS, "Each XLA handler, by name."},
    {"variants", Variants, METH_NOARGS, "The variants that this processor can run, best first."},
    {"set_threads", SetThreads, METH_O, "Sizes the thread pool, before its first use."},
    {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernels", nullptr, 0, methods};

}  // namespace
}  // namespace jaxllama

PyMODINIT_FUNC PyInit__kernels() { return PyModule_Create(&jaxllama::definition); }
