#include "tensor.h"

#include <stdint.h>
#include <string.h>

// The start of what a "dltensor" capsule points to.
typedef struct {
  void *data;
  int32_t device_type, device_id;
  int32_t ndim;
  uint8_t type_code, type_bits;
  uint16_t type_lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
} DlpackTensor;

enum { DLPACK_INT = 0, DLPACK_UINT = 1, DLPACK_FLOAT = 2, DLPACK_BFLOAT = 4 };

static const char *const TYPE_NAMES[] = {"float32", "float16", "bfloat16", "int64", "uint8"};

const char *type_name(int type) { return TYPE_NAMES[type]; }

bool read_choice(const char *name, const char *what, const char *const *names, int count,
                 int *index) {
  for (*index = 0; *index < count; ++*index) {
    if (strcmp(name, names[*index]) == 0) {
      return true;
    }
  }
  PyErr_Format(PyExc_ValueError, "'%s' is not a valid %s", name, what);
  return false;
}

bool read_float_type(const char *name, const char *what, int *type) {
  return read_choice(name, what, TYPE_NAMES, TYPE_BF16 + 1, type);
}

static int known_type(const DlpackTensor *tensor) {
  static const uint8_t codes[] = {DLPACK_FLOAT, DLPACK_FLOAT, DLPACK_BFLOAT, DLPACK_INT,
                                  DLPACK_UINT};
  for (int type = 0; type <= TYPE_BYTE; type++) {
    if (tensor->type_code == codes[type] && tensor->type_bits == 8 * type_size(type)) {
      return type;
    }
  }
  return -1;
}

static Tensor describe(const DlpackTensor *source) {
  Tensor tensor = {
      .data = source->data ? (char *)source->data + source->byte_offset : NULL,
      .ndim = source->ndim,
      .type = known_type(source),
      .item_bytes = source->type_bits / 8,
      .is_dense = true,
  };
  i64 items = 1;
  for (int axis = tensor.ndim - 1; axis >= 0; axis--) {
    i64 length = source->shape[axis];
    // The stride of an axis with one index means nothing, and exporters fill it in freely.
    i64 stride = source->strides && length > 1 && items > 0 ? source->strides[axis] : items;
    tensor.shape.dims[axis] = length;
    tensor.strides.dims[axis] = stride;
    tensor.is_dense &= stride == items;
    items *= length;
  }
  tensor.is_dense |= items == 0;
  return tensor;
}

static bool is_empty(const Tensor *tensor) {
  for (int axis = 0; axis < tensor->ndim; axis++) {
    if (tensor->shape.dims[axis] == 0) {
      return true;
    }
  }
  return false;
}

bool read_tensor(Session *session, PyObject *object, const char *name, Tensor *tensor) {
  PyObject *capsule = PyObject_CallFunctionObjArgs(session->exporter, object, NULL);
  bool kept = capsule && PyList_Append(session->exports, capsule) == 0;
  const DlpackTensor *source = kept ? PyCapsule_GetPointer(capsule, "dltensor") : NULL;
  Py_XDECREF(capsule);
  if (!source) {
    return false;
  }
  if (source->device_type != session->device_type || source->device_id != session->device_id) {
    PyErr_Format(PyExc_ValueError, "%s is not on the device %s", name, session->call.backend->name);
    return false;
  }
  if (source->ndim > MAX_DIMS || source->type_lanes != 1) {
    PyErr_Format(PyExc_ValueError, "%s has packed items or more than %d dimensions", name,
                 MAX_DIMS);
    return false;
  }
  *tensor = describe(source);
  if (!is_empty(tensor) &&
      (!tensor->data ||
       (tensor->type >= 0 && (uintptr_t)tensor->data % (uintptr_t)tensor->item_bytes))) {
    PyErr_Format(PyExc_ValueError, "%s has no memory, or is not aligned to its dtype", name);
    return false;
  }
  return true;
}

bool read_typed_tensor(Session *session, PyObject *object, const char *name, int type,
                       Tensor *tensor) {
  if (!read_tensor(session, object, name, tensor)) {
    return false;
  }
  if (type == ANY ? tensor->type < 0 || tensor->type > TYPE_BF16 : tensor->type != type) {
    PyErr_Format(PyExc_TypeError, "%s must be %s", name,
                 type == ANY ? "float32, float16 or bfloat16" : type_name(type));
    return false;
  }
  return true;
}

// Makes one axis of all but the last, if equal steps reach each of their rows.
static void join_leading_axes(Tensor *tensor) {
  int last = tensor->ndim - 1;
  i64 rows = 1;
  i64 stride = tensor->shape.dims[last];
  for (int axis = last - 1; axis >= 0; axis--) {
    i64 length = tensor->shape.dims[axis];
    if (rows == 1 && length > 1) {
      stride = tensor->strides.dims[axis];
    }
    if (length > 1 && !tensor->is_dense && tensor->strides.dims[axis] != rows * stride) {
      return;
    }
    rows *= length;
  }
  tensor->shape = (Shape){{rows, tensor->shape.dims[last]}};
  tensor->strides = (Shape){{stride, tensor->strides.dims[last]}};
  tensor->ndim = 2;
}

bool read_matrix(Session *session, PyObject *object, const char *name, Expected expected,
                 Matrix *matrix) {
  *matrix = (Matrix){0};
  if (object == Py_None && (expected.flags & OPTIONAL)) {
    return true;
  }
  Tensor tensor;
  if (!read_typed_tensor(session, object, name, expected.type, &tensor)) {
    return false;
  }
  if ((expected.flags & STACKED) && tensor.ndim > 2) {
    join_leading_axes(&tensor);
  }
  int last = tensor.ndim - 1;
  i64 rows = last == 1 ? tensor.shape.dims[0] : 1;
  i64 cols = last >= 0 ? tensor.shape.dims[last] : 1;
  if (last > 1 || (expected.rows != ANY && rows != expected.rows) ||
      (expected.cols != ANY && cols != expected.cols)) {
    PyErr_Format(
        PyExc_ValueError,
        "%s has %d dimensions and %lld x %lld items, where %lld x %lld were expected (-1: any)",
        name, tensor.ndim, rows, cols, expected.rows, expected.cols);
    return false;
  }
  i64 stride = last == 1 && !tensor.is_dense ? tensor.strides.dims[0] : cols;
  if (!tensor.is_dense &&
      ((expected.flags & DENSE) || tensor.strides.dims[last] != 1 || stride < cols)) {
    PyErr_Format(PyExc_ValueError, "%s must be contiguous", name);
    return false;
  }
  *matrix = (Matrix){tensor.data, rows, cols, stride, tensor.type};
  return true;
}
