#include "session.h"

#include "backends.h"
#include "errors.h"

static bool read_queue(Session *session, const char *method) {
  PyObject *queue = PyObject_CallMethod(session->device, method, NULL);
  PyObject *stream, *blas;
  Call *call = &session->call;
  if (queue && PyArg_ParseTuple(queue, "OOi:queue", &stream, &blas, &call->threads)) {
    call->stream = PyLong_AsVoidPtr(stream);
    call->blas = PyErr_Occurred() ? NULL : PyLong_AsVoidPtr(blas);
  }
  Py_XDECREF(queue);
  return !PyErr_Occurred();
}

static bool read_workspace_bytes(Session *session) {
  PyObject *bytes = PyObject_CallMethod(session->device, "workspace_bytes", NULL);
  session->call.workspace_bytes = bytes ? PyLong_AsLongLong(bytes) : 0;
  Py_XDECREF(bytes);
  return !PyErr_Occurred();
}

static bool read_device(Session *session, PyObject *device, const Host *host) {
  *session = (Session){.call.host = host, .device = device};
  session->backend = PyObject_GetAttrString(device, "backend");
  session->call.backend = session->backend ? unwrap_backend(session->backend) : NULL;
  PyObject *identity = session->call.backend ? PyObject_GetAttrString(device, "dlpack_id") : NULL;
  bool known = identity && PyArg_ParseTuple(identity, "ii:dlpack_id", &session->device_type,
                                            &session->device_id);
  Py_XDECREF(identity);
  session->exporter = known ? PyObject_GetAttrString(device, "export") : NULL;
  session->exports = session->exporter ? PyList_New(0) : NULL;
  session->allocations = session->exports ? PyDict_New() : NULL;
  return session->allocations != NULL;
}

bool session_open(Session *session, PyObject *device, const Host *host) {
  return read_device(session, device, host) && read_queue(session, "queue") &&
         read_workspace_bytes(session);
}

bool session_open_without_products(Session *session, PyObject *device, const Host *host) {
  return read_device(session, device, host) && read_queue(session, "queue_without_products");
}

void session_close(Session *session) {
  Py_CLEAR(session->exporter);
  Py_CLEAR(session->exports);
  Py_CLEAR(session->allocations);
  Py_CLEAR(session->backend);
}

void session_begin(Session *session) {
  session->thread = PyEval_SaveThread();
  session->call.backend->enter(&session->call);
  session->entered = ok(&session->call);
}

bool session_end(Session *session) {
  if (session->entered) {
    session->call.backend->leave(&session->call);
    session->entered = false;
  }
  PyEval_RestoreThread(session->thread);
  if (!ok(&session->call)) {
    raise_error(&session->call.error);
  }
  return ok(&session->call);
}

PyObject *session_tensor(const Session *session, const void *data) {
  if (!data) {
    return Py_None;
  }
  PyObject *address = PyLong_FromVoidPtr((void *)data);
  PyObject *tensor = address ? PyDict_GetItemWithError(session->allocations, address) : NULL;
  Py_XDECREF(address);
  return tensor;
}
