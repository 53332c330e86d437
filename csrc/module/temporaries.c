#include "temporaries.h"

#include "arrays.h"

static PyObject *allocator_create(PyObject *module, PyObject *args) {
  (void)module;
  i64 memory, disk;
  const char *directory; // in the file system's encoding; empty for none
  if (!PyArg_ParseTuple(args, "LLy:allocator_create", &memory, &disk, &directory)) {
    return NULL;
  }
  if (memory < 0) {
    return PyErr_Format(PyExc_ValueError, "memory (%lld) must not be negative", memory);
  }
  return new_array_allocator(memory, max_i64(disk, 0), directory);
}

static PyObject *allocator_swap(PyObject *module, PyObject *allocator) {
  (void)module;
  return swap_array_allocator(allocator);
}

PyMethodDef temporaries_functions[] = {
    {"allocator_create", allocator_create, METH_VARARGS, NULL},
    {"allocator_swap", allocator_swap, METH_O, NULL},
    {0},
};
