#include "accumulator.h"

#include "arrays.h"
#include "errors.h"
#include "host.h"
#include "owned_accumulator.h"
#include "tensor.h"
#include "writer.h"

static PyObject *accumulator_create(PyObject *module, PyObject *args) {
  (void)module;
  i64 host_memory, disk, slot_bytes;
  const char *directory; // in the file system's encoding; empty for none
  if (!PyArg_ParseTuple(args, "LLyL:accumulator_create", &host_memory, &disk, &directory,
                        &slot_bytes)) {
    return NULL;
  }
  if (host_memory < 0 || slot_bytes < 16 || slot_bytes > 1 << 30 || slot_bytes % 16 != 0) {
    return PyErr_Format(PyExc_ValueError,
                        "host_memory (%lld) must not be negative, and slot_bytes (%lld) must be a "
                        "multiple of 16 up to 1 GiB",
                        host_memory, slot_bytes);
  }
  return new_accumulator(host_memory, max_i64(disk, 0), directory, slot_bytes);
}

static PyObject *accumulator_add_column(PyObject *module, PyObject *args) {
  (void)module;
  PyObject *capsule;
  OwnedColumn draft = {.column.store = EMPTY_STORE};
  int joins;
  if (!PyArg_ParseTuple(args, "OOip:accumulator_add_column", &capsule, &draft.padding,
                        &draft.column.ndim, &joins)) {
    return NULL;
  }
  OwnedAccumulator *owner = idle_accumulator(capsule);
  if (!owner || !describe_items(draft.padding, &draft.column, draft.padding_item)) {
    return NULL;
  }
  if (draft.column.ndim < 1 || draft.column.ndim > MAX_DIMS) {
    return PyErr_Format(PyExc_ValueError, "an output must have 1 to %d dimensions, not %d",
                        MAX_DIMS, draft.column.ndim);
  }
  draft.column.joins = joins;
  OwnedColumn **columns = (OwnedColumn **)realloc(
      (void *)owner->columns, (size_t)(owner->column_count + 1) * sizeof *columns);
  if (!columns) {
    return PyErr_NoMemory();
  }
  owner->columns = columns;
  OwnedColumn *column = malloc(sizeof *column);
  if (!column) {
    return PyErr_NoMemory();
  }
  *column = draft;
  Py_INCREF(column->padding);
  columns[owner->column_count] = column;
  return PyLong_FromSsize_t(owner->column_count++);
}

static bool append_tensor(Session *session, Writer *writer, PyObject *object) {
  Tensor tensor;
  if (!read_tensor(session, object, "the batch", &tensor)) {
    return false;
  }
  Column *column = writer->column;
  bool widens = tensor.type == TYPE_BF16 && column->float_type == TYPE_F32;
  bool same_shape = tensor.ndim == column->ndim &&
                    memcmp(&tensor.shape, &writer->shape, sizeof tensor.shape) == 0;
  if (!tensor.is_dense || !same_shape || (!widens && tensor.item_bytes != column->item_bytes)) {
    PyErr_SetString(PyExc_ValueError,
                    "the batch must be contiguous, of the shape given and of the column's dtype");
    return false;
  }
  Call *call = &session->call;
  session_begin(session);
  writer_begin(writer, call);
  if (ok(call) && widens) {
    i64 items = shape_bytes(column, tensor.shape) / column->item_bytes;
    Tile tile = {.logits = {tensor.data, 1, items, items, TYPE_BF16}, .transform.scale = 1.0f};
    accumulator_write_tile(call, writer->accumulator, column, &tile, items, TYPE_F32);
  } else if (ok(call)) {
    accumulator_write_bytes(call, writer->accumulator, column, tensor.data);
  }
  return session_end(session);
}

static PyObject *accumulator_append(PyObject *module, PyObject *args) {
  (void)module;
  PyObject *device, *sink, *tensor;
  if (!PyArg_ParseTuple(args, "OOO:accumulator_append", &device, &sink, &tensor)) {
    return NULL;
  }
  Session session;
  Writer writer = {0};
  bool written = session_open(&session, device, &PYTHON_HOST) &&
                 writer_open(&writer, &session, sink) && append_tensor(&session, &writer, tensor);
  writer_close(&writer, written);
  session_close(&session);
  return written ? Py_NewRef(Py_None) : NULL;
}

static OwnedColumn *column_with_batches(PyObject *args, OwnedAccumulator **owner) {
  PyObject *capsule;
  Py_ssize_t index;
  *owner = PyArg_ParseTuple(args, "On", &capsule, &index) ? idle_accumulator(capsule) : NULL;
  OwnedColumn *column = *owner ? open_column(*owner, index) : NULL;
  if (column && column->column.count == 0) {
    PyErr_Format(PyExc_ValueError, "column %zd has no batches", index);
    return NULL;
  }
  return column;
}

static PyObject *accumulator_retract(PyObject *module, PyObject *args) {
  (void)module;
  OwnedAccumulator *owner;
  OwnedColumn *owned = column_with_batches(args, &owner);
  if (!owned) {
    return NULL;
  }
  owned->column.count--;
  owner->has_abandoned = true;
  Py_RETURN_NONE;
}

// Waits for what is on its way, then seals the column if `seals`. Raises on failure.
static bool settle_column(OwnedAccumulator *owner, OwnedColumn *owned, bool seals) {
  Call call = {0};
  owner->is_busy = true;
  PyThreadState *thread = PyEval_SaveThread();
  flush_accumulator(&call, owner);
  if (ok(&call) && seals) {
    column_seal(&owned->column, owned->padding_item);
  }
  PyEval_RestoreThread(thread);
  owner->is_busy = false;
  if (!ok(&call)) {
    raise_error(&call.error);
  }
  return ok(&call);
}

static PyObject *accumulator_discard(PyObject *module, PyObject *args) {
  (void)module;
  PyObject *capsule;
  Py_ssize_t index;
  if (!PyArg_ParseTuple(args, "On:accumulator_discard", &capsule, &index)) {
    return NULL;
  }
  OwnedAccumulator *owner = idle_accumulator(capsule);
  OwnedColumn *owned = owner ? open_column(owner, index) : NULL;
  if (!owned || !settle_column(owner, owned, false)) {
    return NULL;
  }
  const Store *store = &owned->column.store;
  Budget *budget = &owner->accumulator.budget;
  *(store->on_disk ? &budget->disk_left : &budget->memory_left) += store->capacity;
  column_release(&owned->column);
  Py_CLEAR(owned->padding);
  Py_RETURN_NONE;
}

static PyObject *accumulator_finish(PyObject *module, PyObject *args) {
  (void)module;
  OwnedAccumulator *owner;
  OwnedColumn *owned = column_with_batches(args, &owner);
  if (!owned || !settle_column(owner, owned, true)) {
    return NULL;
  }
  Column *column = &owned->column;
  bool on_disk = column->store.on_disk;
  PyObject *arrays = arrays_from_column(column, owned->padding);
  column_release(column);
  Py_CLEAR(owned->padding);
  return arrays ? Py_BuildValue("NN", arrays, PyBool_FromLong(on_disk)) : NULL;
}

static PyObject *accumulator_close(PyObject *module, PyObject *capsule) {
  (void)module;
  OwnedAccumulator *owner = idle_accumulator(capsule);
  if (!owner) {
    return NULL;
  }
  release_accumulator(owner);
  Py_RETURN_NONE;
}

PyMethodDef accumulator_functions[] = {
    {"accumulator_create", accumulator_create, METH_VARARGS, NULL},
    {"accumulator_add_column", accumulator_add_column, METH_VARARGS, NULL},
    {"accumulator_append", accumulator_append, METH_VARARGS, NULL},
    {"accumulator_retract", accumulator_retract, METH_VARARGS, NULL},
    {"accumulator_discard", accumulator_discard, METH_VARARGS, NULL},
    {"accumulator_finish", accumulator_finish, METH_VARARGS, NULL},
    {"accumulator_close", accumulator_close, METH_O, NULL},
    {0},
};
