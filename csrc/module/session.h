// One operation called from Python: its device, the tensors it reads and the memory it takes.
//
// The device is a Python object (leantrainer.devices.Device). It supplies `backend`, `dlpack_id`,
// queue(), queue_without_products(), workspace_bytes(), export(tensor), empty(rows, cols, dtype),
// and gemm(...) on a CPU or kernel_code(file) elsewhere.
#pragma once

#include "cpython.h"

#include "backend.h"

typedef struct {
  Call call; // first, so that the host callbacks find their session
  PyObject *device, *backend, *exporter;
  int device_type, device_id;
  PyObject *exports;     // keeps each tensor's memory alive
  PyObject *allocations; // address -> tensor
  PyThreadState *thread; // set while the GIL is released
  bool entered;
} Session;

// On failure an exception is set. Close the session either way.
bool session_open(Session *session, PyObject *device, const Host *host);
bool session_open_without_products(Session *session, PyObject *device, const Host *host); // faster
void session_close(Session *session);

// These bracket the work, which runs without the GIL. Do the work only while ok(&session->call).
// session_end returns false with an exception set if anything failed.
void session_begin(Session *session);
bool session_end(Session *session);

// The tensor behind memory that the operation allocated, or None for null. Borrowed.
PyObject *session_tensor(const Session *session, const void *data);
