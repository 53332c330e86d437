#include "paging.h"

#include "arrays.h"
#include "host.h"
#include "ops/steps.h"
#include "owned_pages.h"
#include "tensor.h"

enum { SLOT_UNIT = PAGE_SPAN * 4 }; // so that no item of the kernel straddles two slots

static PyObject *pages_create(PyObject *module, PyObject *args) {
  (void)module;
  i64 size;
  const char *directory; // in the file system's encoding
  int is_shared;
  if (!PyArg_ParseTuple(args, "Lyp:pages_create", &size, &directory, &is_shared)) {
    return NULL;
  }
  if (size < 0 || size > 1LL << 60) {
    return PyErr_Format(PyExc_ValueError, "%lld bytes is not a size for pages", size);
  }
  return new_pages(size, directory, is_shared);
}

static PyObject *pages_array(PyObject *module, PyObject *capsule) {
  (void)module;
  const Pages *pages = unwrap_pages(capsule);
  return pages ? array_over_bytes(capsule, pages->store.data, pages->size) : NULL;
}

static PyObject *pages_evict(PyObject *module, PyObject *capsule) {
  (void)module;
  const Pages *pages = unwrap_pages(capsule);
  if (!pages) {
    return NULL;
  }
  store_evict(&pages->store);
  Py_RETURN_NONE;
}

static PyObject *create(PyObject *module, PyObject *args) {
  (void)module;
  PyObject *device;
  i64 slot_bytes;
  int slot_count;
  if (!PyArg_ParseTuple(args, "OLi:conveyor_create", &device, &slot_bytes, &slot_count)) {
    return NULL;
  }
  if (slot_bytes <= 0 || slot_bytes > 1 << 30 || slot_bytes % SLOT_UNIT != 0 || slot_count < 1 ||
      slot_count > MAX_RING_SLOTS) {
    return PyErr_Format(PyExc_ValueError,
                        "a ring has 1 to %d slots, each a multiple of %d bytes up to 1 GiB, not "
                        "%d of %lld",
                        MAX_RING_SLOTS, SLOT_UNIT, slot_count, slot_bytes);
  }
  Session session;
  PyObject *capsule = session_open(&session, device, &PYTHON_HOST)
                          ? new_conveyor(&session, slot_bytes, slot_count)
                          : NULL;
  session_close(&session);
  return capsule;
}

static bool read_factors(Session *session, PyObject *object, Factors *factors) {
  Matrix row;
  bool read = read_matrix(session, object, "the factors",
                          (Expected){1, ANY, TYPE_F32, DENSE | OPTIONAL}, &row);
  *factors = (Factors){row.data, row.cols};
  return read;
}

// The sums are doubles that only kernels read, so an int64 tensor holds them.
static bool read_squares(Session *session, PyObject *object, i64 count, int flags, Matrix *row) {
  return read_matrix(session, object, "the squares", (Expected){1, count, TYPE_I64, flags}, row);
}

// The arguments that sending and fetching have in common.
typedef struct {
  PyObject *device, *conveyor, *pages, *tensor, *factors, *squares;
  i64 offset;
  int adds;
} Request;

static bool read_parcel(Session *session, const Request *request, Parcel *parcel) {
  const Pages *pages = unwrap_pages(request->pages);
  bool computes = request->adds || request->factors != Py_None || request->squares != Py_None;
  Expected expected = {1, ANY, computes ? ANY : TYPE_BYTE, DENSE};
  Matrix squares;
  *parcel = (Parcel){.offset = request->offset, .adds = request->adds};
  if (!pages || !read_matrix(session, request->tensor, "the tensor", expected, &parcel->tensor) ||
      !read_factors(session, request->factors, &parcel->factors) ||
      !read_squares(session, request->squares, divide_up(parcel->tensor.cols, PAGE_SPAN),
                    DENSE | OPTIONAL, &squares)) {
    return false;
  }
  i64 item = type_size(parcel->tensor.type);
  i64 bytes = parcel->tensor.cols * item;
  if (parcel->offset < 0 || parcel->offset > pages->size - bytes || parcel->offset % item != 0) {
    PyErr_Format(PyExc_ValueError,
                 "%lld bytes at offset %lld are misaligned or outside pages of %lld bytes", bytes,
                 parcel->offset, pages->size);
    return false;
  }
  parcel->store = &pages->store;
  parcel->squares = squares.data;
  return true;
}

static PyObject *carry(const Request *request, void (*move)(Call *, Conveyor *, const Parcel *)) {
  Session session;
  Parcel parcel;
  bool read = session_open(&session, request->device, &PYTHON_HOST) &&
              read_parcel(&session, request, &parcel);
  OwnedConveyor *owner = read ? borrow_conveyor(&session, request->conveyor, request->pages) : NULL;
  PyObject *result = NULL;
  if (owner) {
    move(&session.call, &owner->conveyor, &parcel);
    result = return_conveyor(&session, owner);
  }
  session_close(&session);
  return result;
}

static PyObject *send_tensor(PyObject *module, PyObject *args) {
  (void)module;
  Request request;
  return PyArg_ParseTuple(args, "OOOLOOOp:conveyor_send", &request.device, &request.conveyor,
                          &request.pages, &request.offset, &request.tensor, &request.factors,
                          &request.squares, &request.adds)
             ? carry(&request, conveyor_send)
             : NULL;
}

static PyObject *fetch_tensor(PyObject *module, PyObject *args) {
  (void)module;
  Request request = {.squares = Py_None};
  return PyArg_ParseTuple(args, "OOOLOO:conveyor_fetch", &request.device, &request.conveyor,
                          &request.pages, &request.offset, &request.tensor, &request.factors)
             ? carry(&request, conveyor_fetch)
             : NULL;
}

// Fetches `ahead` if there is one, and otherwise waits for all that was sent.
static PyObject *prefetch_or_flush(PyObject *device, PyObject *capsule, PyObject *ahead) {
  const Pages *pages = ahead ? unwrap_pages(ahead) : NULL;
  if (ahead && !pages) {
    return NULL;
  }
  Session session;
  OwnedConveyor *owner = session_open(&session, device, &PYTHON_HOST)
                             ? borrow_conveyor(&session, capsule, ahead)
                             : NULL;
  if (owner && pages) {
    conveyor_prefetch(&session.call, &owner->conveyor, &pages->store, pages->size);
  } else if (owner) {
    ring_flush(&session.call, &owner->conveyor.downloads);
  }
  PyObject *result = owner ? return_conveyor(&session, owner) : NULL;
  session_close(&session);
  return result;
}

static PyObject *prefetch(PyObject *module, PyObject *args) {
  (void)module;
  PyObject *device, *capsule, *pages;
  return PyArg_ParseTuple(args, "OOO:conveyor_prefetch", &device, &capsule, &pages)
             ? prefetch_or_flush(device, capsule, pages)
             : NULL;
}

static PyObject *flush(PyObject *module, PyObject *args) {
  (void)module;
  PyObject *device, *capsule;
  return PyArg_ParseTuple(args, "OO:conveyor_flush", &device, &capsule)
             ? prefetch_or_flush(device, capsule, NULL)
             : NULL;
}

static PyObject *pages_norm(PyObject *module, PyObject *args) {
  (void)module;
  PyObject *device, *squares_object, *factors_object, *result_object;
  if (!PyArg_ParseTuple(args, "OOOO:pages_norm", &device, &squares_object, &factors_object,
                        &result_object)) {
    return NULL;
  }
  Session session;
  Matrix squares, result;
  Factors factors;
  bool done = session_open(&session, device, &PYTHON_HOST) &&
              read_squares(&session, squares_object, ANY, DENSE, &squares) &&
              read_factors(&session, factors_object, &factors) &&
              read_matrix(&session, result_object, "the result", (Expected){1, 2, TYPE_F32, DENSE},
                          &result);
  if (done) {
    PageNormArgs norm = {squares.data, squares.cols, factors, result.data};
    session_begin(&session);
    launch(&session.call, KERNEL_page_norm, &norm, 1, width_over_rows(squares.cols));
    done = session_end(&session);
  }
  session_close(&session);
  return done ? Py_NewRef(Py_None) : NULL;
}

PyMethodDef paging_functions[] = {
    {"pages_create", pages_create, METH_VARARGS, NULL},
    {"pages_array", pages_array, METH_O, NULL},
    {"pages_evict", pages_evict, METH_O, NULL},
    {"pages_norm", pages_norm, METH_VARARGS, NULL},
    {"conveyor_create", create, METH_VARARGS, NULL},
    {"conveyor_send", send_tensor, METH_VARARGS, NULL},
    {"conveyor_fetch", fetch_tensor, METH_VARARGS, NULL},
    {"conveyor_prefetch", prefetch, METH_VARARGS, NULL},
    {"conveyor_flush", flush, METH_VARARGS, NULL},
    {0},
};
