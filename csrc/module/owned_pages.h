// The capsules that own paging's memory: pages on the host, and a conveyor with its rings.
// Functions return null, with an exception set, on failure.
#pragma once

#include "ops/transfers/conveyor.h"
#include "session.h"

typedef struct {
  Store store;
  i64 size;
} Pages;

typedef struct {
  Conveyor conveyor;
  Backend *backend;
  PyObject *backend_capsule, *staging;
  PyObject *in_use; // a set of the pages that the rings name
  bool is_busy;
  bool has_failed; // a chunk may be missing or half sent, so nothing read after that is trusted
} OwnedConveyor;

// In RAM if `directory` is empty. A file's blocks are taken now, so that no later write can fail.
PyObject *new_pages(i64 size, const char *directory, bool is_shared);
Pages *unwrap_pages(PyObject *capsule);

PyObject *new_conveyor(Session *session, i64 slot_bytes, int slot_count);

// For one call on the session's device. `pages` may be null.
OwnedConveyor *borrow_conveyor(Session *session, PyObject *capsule, PyObject *pages);

// Ends the session's work, and lets go of the pages that the rings are done with.
PyObject *return_conveyor(Session *session, OwnedConveyor *owner);
