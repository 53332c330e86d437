// An accumulator with the Python objects it depends on, held in a capsule.
#pragma once

#include "cpython.h"

#include "ops/transfers/accumulator.h"

typedef struct {
  Column column;
  PyObject *padding; // null once the column is finished
  char padding_item[MAX_ITEM_BYTES];
} OwnedColumn;

typedef struct {
  Accumulator accumulator;
  OwnedColumn **columns;
  Py_ssize_t column_count;
  PyObject *backend_capsule, *staging; // what the ring needs, once a device has written
  Backend *backend;
  bool is_busy;       // the GIL is released while it works
  bool has_abandoned; // chunks of a dropped batch may still be in the ring
} OwnedAccumulator;

// A capsule that owns an empty accumulator. `directory` is where it may spill, or empty.
PyObject *new_accumulator(i64 host_memory, i64 disk, const char *directory, i64 slot_bytes);

// Closes the ring and frees every column. The capsule stays valid.
void release_accumulator(OwnedAccumulator *owner);

// These raise and return null for a wrong object, a busy accumulator or a finished column.
OwnedAccumulator *idle_accumulator(PyObject *capsule);
OwnedColumn *open_column(const OwnedAccumulator *owner, Py_ssize_t index);

// Waits until everything sent has reached its store. Needs no GIL, and any call will do.
void flush_accumulator(Call *call, OwnedAccumulator *owner);
