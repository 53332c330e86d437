#include "owned_accumulator.h"

static const char CAPSULE[] = "leantrainer.accumulator";

OwnedAccumulator *idle_accumulator(PyObject *capsule) {
  OwnedAccumulator *owner = PyCapsule_GetPointer(capsule, CAPSULE);
  if (owner && owner->is_busy) {
    PyErr_SetString(PyExc_RuntimeError, "the accumulator is in use by another call");
    return NULL;
  }
  return owner;
}

OwnedColumn *open_column(const OwnedAccumulator *owner, Py_ssize_t index) {
  if (index < 0 || index >= owner->column_count || !owner->columns[index]->padding) {
    PyErr_Format(PyExc_ValueError, "column %zd does not exist or is finished", index);
    return NULL;
  }
  return owner->columns[index];
}

void flush_accumulator(Call *call, OwnedAccumulator *owner) {
  if (!owner->accumulator.ring.host || !ok(call)) {
    return;
  }
  Call on_device = {.backend = owner->backend};
  owner->backend->enter(&on_device);
  if (ok(&on_device)) {
    ring_flush(&on_device, &owner->accumulator.ring);
    owner->backend->leave(&on_device);
  }
  call->error = on_device.error;
  owner->has_abandoned &= !ok(call);
}

static void close_ring(OwnedAccumulator *owner) {
  if (owner->accumulator.ring.host) {
    Call call = {.backend = owner->backend};
    owner->backend->enter(&call);
    bool entered = ok(&call);
    ring_close(&call, &owner->accumulator.ring); // frees what it can even if that failed
    if (entered) {
      owner->backend->leave(&call);
    }
  }
  Py_CLEAR(owner->staging);
  Py_CLEAR(owner->backend_capsule);
  owner->backend = NULL;
}

void release_accumulator(OwnedAccumulator *owner) {
  close_ring(owner);
  for (Py_ssize_t index = 0; index < owner->column_count; index++) {
    column_release(&owner->columns[index]->column);
    Py_XDECREF(owner->columns[index]->padding);
    free(owner->columns[index]);
  }
  free((void *)owner->columns);
  owner->columns = NULL;
  owner->column_count = 0;
}

static void free_accumulator(PyObject *capsule) {
  OwnedAccumulator *owner = PyCapsule_GetPointer(capsule, CAPSULE);
  release_accumulator(owner);
  free(owner->accumulator.budget.spill_directory);
  free(owner);
}

PyObject *new_accumulator(i64 host_memory, i64 disk, const char *directory, i64 slot_bytes) {
  OwnedAccumulator *owner = calloc(1, sizeof *owner);
  char *spill_directory = *directory ? strdup(directory) : NULL;
  if (!owner || (*directory && !spill_directory)) {
    free(spill_directory);
    free(owner);
    return PyErr_NoMemory();
  }
  owner->accumulator = (Accumulator){{host_memory, disk, spill_directory},
                                     {.slot_bytes = slot_bytes, .slot_count = RING_SLOTS}};
  PyObject *capsule = PyCapsule_New(owner, CAPSULE, free_accumulator);
  if (!capsule) {
    free(spill_directory);
    free(owner);
  }
  return capsule; // NOLINT(clang-analyzer-unix.Malloc): the capsule frees it
}
