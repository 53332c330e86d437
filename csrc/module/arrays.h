// Everything that touches NumPy's C API. Functions return new references, or null on failure.
#pragma once

#include "cpython.h"

#include "ops/transfers/column.h"

bool import_numpy(void);

// A view of an fp32 matrix in host memory. It does not keep that memory alive.
PyObject *array_over_matrix(Matrix matrix, bool transposed);

// Makes such a view hold `owner`. Leaves a pending exception as it is.
void keep_alive_with(PyObject *array, PyObject *owner);

// Sets a column's item type from `padding`, a one-item array. Returns false on failure.
bool describe_items(PyObject *padding, Column *column, char item[MAX_ITEM_BYTES]);

// A view of bytes that `owner` keeps alive.
PyObject *array_over_bytes(PyObject *owner, char *data, i64 bytes);

// Hands the column's store to an array of `padding`'s dtype, or to a list with one for each batch.
PyObject *arrays_from_column(Column *column, PyObject *padding);

// An allocator for NumPy's arrays that takes `memory` bytes of RAM, and then `disk` bytes of
// files in `directory` unless that is empty. Each array that it made keeps it alive.
PyObject *new_array_allocator(i64 memory, i64 disk, const char *directory);

// Makes NumPy use `allocator` in this thread's context, or its own for None, and returns the
// one that it replaces.
PyObject *swap_array_allocator(PyObject *allocator);
