#include "arrays.h"

#define NPY_NO_DEPRECATED_API NPY_1_23_API_VERSION
#define NPY_TARGET_VERSION NPY_1_23_API_VERSION
#include <numpy/arrayobject.h>

#include "ops/transfers/spilling_heap.h"

static const char STORE_CAPSULE[] = "leantrainer.store";
static const char ALLOCATOR_CAPSULE[] = "mem_handler"; // the name that NumPy expects

bool import_numpy(void) { return _import_array() == 0; }

PyObject *array_over_matrix(Matrix matrix, bool transposed) {
  npy_intp dims[2], strides[2];
  dims[transposed] = matrix.rows;
  dims[!transposed] = matrix.cols;
  strides[transposed] = matrix.stride * 4;
  strides[!transposed] = 4;
  return PyArray_New(&PyArray_Type, 2, dims, NPY_FLOAT32, strides, matrix.data, 0,
                     NPY_ARRAY_WRITEABLE, NULL);
}

void keep_alive_with(PyObject *array, PyObject *owner) {
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  PyArray_SetBaseObject((PyArrayObject *)array, Py_NewRef(owner));
  PyErr_Restore(type, value, traceback);
}

bool describe_items(PyObject *padding, Column *column, char item[MAX_ITEM_BYTES]) {
  PyArrayObject *array = (PyArrayObject *)padding;
  if (!PyArray_Check(padding) || PyArray_SIZE(array) != 1 || !PyArray_ISNUMBER(array) ||
      !PyArray_ISNOTSWAPPED(array) || PyArray_ITEMSIZE(array) > MAX_ITEM_BYTES) {
    PyErr_SetString(PyExc_TypeError, "padding must be an array of one number");
    return false;
  }
  int type = PyArray_TYPE(array);
  column->item_bytes = PyArray_ITEMSIZE(array);
  column->float_type = type == NPY_FLOAT32 ? TYPE_F32 : type == NPY_FLOAT16 ? TYPE_F16 : TYPE_BYTE;
  memcpy(item, PyArray_DATA(array), (size_t)column->item_bytes);
  return true;
}

static void free_store(PyObject *capsule) {
  Store *store = PyCapsule_GetPointer(capsule, STORE_CAPSULE);
  store_release(store);
  free(store);
}

static PyObject *take_store(Column *column) {
  Store *store = malloc(sizeof *store);
  if (!store) {
    return PyErr_NoMemory();
  }
  PyObject *capsule = PyCapsule_New(store, STORE_CAPSULE, free_store);
  if (!capsule) {
    free(store);
    return NULL;
  }
  *store = column->store;
  column->store = EMPTY_STORE;
  return capsule;
}

static PyObject *array_in(PyObject *owner, char *data, int type, int ndim, Shape shape) {
  npy_intp dims[MAX_DIMS];
  for (int axis = 0; axis < ndim; axis++) {
    dims[axis] = shape.dims[axis];
  }
  PyObject *array = PyArray_SimpleNewFromData(ndim, dims, type, data);
  if (array && PyArray_SetBaseObject((PyArrayObject *)array, Py_NewRef(owner)) != 0) {
    Py_CLEAR(array);
  }
  return array;
}

PyObject *array_over_bytes(PyObject *owner, char *data, i64 bytes) {
  return array_in(owner, data, NPY_UINT8, 1, (Shape){{bytes}});
}

PyObject *arrays_from_column(Column *column, PyObject *padding) {
  int type = PyArray_TYPE((PyArrayObject *)padding);
  char *data = column->store.data;
  PyObject *owner = take_store(column);
  if (!owner) {
    return NULL;
  }
  PyObject *result = column->joins ? array_in(owner, data, type, column->ndim,
                                              column->batches[column->count - 1].joined)
                                   : PyList_New(column->count);
  for (i64 index = 0; !column->joins && result && index < column->count; index++) {
    const Batch *batch = &column->batches[index];
    PyObject *array = array_in(owner, data + batch->offset, type, column->ndim, batch->shape);
    if (!array || PyList_SetItem(result, index, array) != 0) {
      Py_CLEAR(result);
    }
  }
  Py_DECREF(owner);
  return result;
}

typedef struct {
  PyDataMem_Handler handler; // first, since NumPy reads the capsule's pointer as one
  SpillingHeap heap;
} ArrayAllocator;

static void *allocate_array(void *heap, size_t bytes) { return heap_allocate(heap, bytes, false); }

static void *allocate_zeros(void *heap, size_t count, size_t item_bytes) {
  size_t bytes;
  return __builtin_mul_overflow(count, item_bytes, &bytes) ? NULL
                                                           : heap_allocate(heap, bytes, true);
}

static void *resize_array(void *heap, void *block, size_t bytes) {
  return heap_resize(heap, block, bytes);
}

static void free_array(void *heap, void *block, size_t bytes) {
  (void)bytes;
  heap_free(heap, block);
}

static void free_allocator(PyObject *capsule) {
  ArrayAllocator *allocator = PyCapsule_GetPointer(capsule, ALLOCATOR_CAPSULE);
  free(allocator->heap.spill_directory);
  free(allocator);
}

PyObject *new_array_allocator(i64 memory, i64 disk, const char *directory) {
  ArrayAllocator *allocator = malloc(sizeof *allocator);
  char *spill_directory = *directory ? strdup(directory) : NULL;
  PyObject *capsule = NULL;
  if (!allocator || (*directory && !spill_directory)) {
    PyErr_NoMemory();
  } else {
    PyDataMemAllocator functions = {&allocator->heap, allocate_array, allocate_zeros, resize_array,
                                    free_array};
    *allocator = (ArrayAllocator){{"leantrainer", 1, functions}, {memory, disk, spill_directory}};
    capsule = PyCapsule_New(allocator, ALLOCATOR_CAPSULE, free_allocator);
  }
  if (!capsule) {
    free(spill_directory);
    free(allocator);
  }
  return capsule; // NOLINT(clang-analyzer-unix.Malloc): the capsule frees it
}

PyObject *swap_array_allocator(PyObject *allocator) {
  if (allocator == Py_None) {
    return PyDataMem_SetHandler(NULL);
  }
  if (!PyCapsule_IsValid(allocator, ALLOCATOR_CAPSULE)) {
    PyErr_SetString(PyExc_TypeError, "allocator must be one of NumPy's allocators");
    return NULL;
  }
  return PyDataMem_SetHandler(allocator);
}
