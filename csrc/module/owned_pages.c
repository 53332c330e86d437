#include "owned_pages.h"

#include <errno.h>

#include "tensor.h"

static const char PAGES[] = "leantrainer.pages";
static const char CONVEYOR[] = "leantrainer.conveyor";

Pages *unwrap_pages(PyObject *capsule) { return PyCapsule_GetPointer(capsule, PAGES); }

static void free_pages(PyObject *capsule) {
  Pages *pages = unwrap_pages(capsule);
  store_release(&pages->store);
  free(pages);
}

static int reserve(Pages *pages, const char *directory, bool is_shared) {
  if (!*directory) {
    return (is_shared ? store_create_shared : store_grow)(&pages->store, pages->size);
  }
  // Asking first avoids filling the disk, even for a moment, under other programs.
  i64 free_bytes = free_disk_bytes(directory);
  if (free_bytes >= 0 && pages->size > free_bytes) {
    return ENOSPC;
  }
  int code = store_move_to_disk(&pages->store, directory, pages->size);
  if (code == 0) {
    store_seal(&pages->store,
               pages->size); // a model has more tensors than a process may have files
  }
  return code;
}

PyObject *new_pages(i64 size, const char *directory, bool is_shared) {
  Pages *pages = malloc(sizeof *pages);
  if (!pages) {
    return PyErr_NoMemory();
  }
  *pages = (Pages){EMPTY_STORE, size};
  PyObject *capsule = PyCapsule_New(pages, PAGES, free_pages);
  if (!capsule) {
    free(pages);
    return NULL;
  }
  PyThreadState *thread = PyEval_SaveThread();
  int code = reserve(pages, directory, is_shared);
  PyEval_RestoreThread(thread);
  if (code == 0) {
    return capsule; // NOLINT(clang-analyzer-unix.Malloc): the capsule frees it
  }
  Py_DECREF(capsule);
  errno = code;
  return *directory ? PyErr_SetFromErrnoWithFilename(PyExc_OSError, directory)
                    : PyErr_Format(PyExc_MemoryError, "out of host memory for %lld bytes", size);
}

static void free_conveyor(PyObject *capsule) {
  OwnedConveyor *owner = PyCapsule_GetPointer(capsule, CONVEYOR);
  if (owner->conveyor.downloads.host) {
    Call call = {.backend = owner->backend};
    owner->backend->enter(&call);
    bool entered = ok(&call);
    conveyor_close(&call, &owner->conveyor); // frees what it can even if that failed
    if (entered) {
      owner->backend->leave(&call);
    }
  }
  Py_XDECREF(owner->in_use);
  Py_XDECREF(owner->staging);
  Py_XDECREF(owner->backend_capsule);
  free(owner);
}

static bool open_rings(Session *session, OwnedConveyor *owner) {
  const Ring *ring = &owner->conveyor.downloads;
  i64 bytes = 2 * ring->slot_bytes * ring->slot_count;
  Matrix staging;
  owner->staging =
      PyObject_CallMethod(session->device, "empty", "LLs", 1LL, bytes, type_name(TYPE_BYTE));
  if (!owner->staging || !read_matrix(session, owner->staging, "the rings",
                                      (Expected){1, bytes, TYPE_BYTE, DENSE}, &staging)) {
    return false;
  }
  session_begin(session);
  if (ok(&session->call)) {
    conveyor_open(&session->call, &owner->conveyor, staging.data);
  }
  return session_end(session);
}

PyObject *new_conveyor(Session *session, i64 slot_bytes, int slot_count) {
  OwnedConveyor *owner = calloc(1, sizeof *owner);
  PyObject *capsule = owner ? PyCapsule_New(owner, CONVEYOR, free_conveyor) : PyErr_NoMemory();
  if (!capsule || !owner) {
    free(owner);
    return NULL;
  }
  Ring closed = {.slot_bytes = slot_bytes, .slot_count = slot_count};
  owner->conveyor = (Conveyor){closed, {closed, 0}};
  owner->backend = session->call.backend;
  owner->backend_capsule = Py_NewRef(session->backend);
  owner->in_use = PySet_New(NULL);
  if (!owner->in_use || (owner->backend->transfers && !open_rings(session, owner))) {
    Py_CLEAR(capsule);
  }
  return capsule; // NOLINT(clang-analyzer-unix.Malloc): the capsule frees it
}

OwnedConveyor *borrow_conveyor(Session *session, PyObject *capsule, PyObject *pages) {
  OwnedConveyor *owner = PyCapsule_GetPointer(capsule, CONVEYOR);
  if (!owner) {
    return NULL;
  }
  if (owner->backend != session->call.backend) {
    PyErr_Format(PyExc_ValueError, "the conveyor is not on %s", session->call.backend->name);
    return NULL;
  }
  if (owner->is_busy || owner->has_failed) {
    PyErr_SetString(PyExc_RuntimeError,
                    owner->is_busy ? "the conveyor is in use by another call"
                                   : "an earlier transfer failed, so what was paged may be "
                                     "incomplete: resume from a checkpoint");
    return NULL;
  }
  if (pages && PySet_Add(owner->in_use, pages) != 0) {
    return NULL;
  }
  owner->is_busy = true;
  session_begin(session);
  return owner;
}

PyObject *return_conveyor(Session *session, OwnedConveyor *owner) {
  owner->has_failed = !session_end(session);
  owner->is_busy = false;
  PyObject *held = owner->has_failed ? NULL : PySequence_List(owner->in_use);
  bool done = held != NULL;
  for (Py_ssize_t index = 0; done && index < PyList_Size(held); index++) {
    PyObject *pages = PyList_GetItem(held, index);
    done = conveyor_uses(&owner->conveyor, &unwrap_pages(pages)->store) ||
           PySet_Discard(owner->in_use, pages) >= 0;
  }
  Py_XDECREF(held);
  return done ? Py_NewRef(Py_None) : NULL;
}
