#include "layers.h"

#include <string.h>

#include "host.h"
#include "ops/layers.h"
#include "tensor.h"

static const Expected ANY_ROWS = {ANY, ANY, ANY, STACKED};

static bool read_like(Session *session, PyObject *tensor, const char *name, Matrix like, int flags,
                      Matrix *matrix) {
  return read_matrix(session, tensor, name, (Expected){like.rows, like.cols, ANY, STACKED | flags},
                     matrix);
}

static bool read_weight(Session *session, PyObject *tensor, const char *name, Matrix input,
                        Matrix *matrix) {
  return read_matrix(session, tensor, name, (Expected){1, input.cols, ANY, DENSE | OPTIONAL},
                     matrix);
}

// (input, weight or None, epsilon, the weight's offset, whether to round before the weight)
static bool read_norm(Session *session, PyObject *tuple, RmsNorm *norm) {
  PyObject *input, *weight;
  return PyArg_ParseTuple(tuple, "OOffp:norm", &input, &weight, &norm->epsilon,
                          &norm->weight_offset, &norm->rounds) &&
         read_matrix(session, input, "the input", ANY_ROWS, &norm->input) &&
         read_weight(session, weight, "the weight", norm->input, &norm->weight);
}

// (gate, up, activation)
static bool read_gating(Session *session, PyObject *tuple, Gating *gating) {
  static const char *const names[] = {"silu", "gelu", "gelu_tanh"};
  PyObject *gate, *up;
  const char *activation;
  return PyArg_ParseTuple(tuple, "OOs:gating", &gate, &up, &activation) &&
         read_choice(activation, "activation", names, sizeof names / sizeof *names,
                     &gating->activation) &&
         read_matrix(session, gate, "the gate", ANY_ROWS, &gating->gate) &&
         read_like(session, up, "up", gating->gate, 0, &gating->up);
}

// The last axis must be dense, and the others may have any strides.
static bool read_strided(Session *session, PyObject *object, const char *name, int ndim,
                         Tensor *tensor) {
  if (!read_typed_tensor(session, object, name, ANY, tensor)) {
    return false;
  }
  if (tensor->ndim != ndim || (!tensor->is_dense && tensor->strides.dims[ndim - 1] != 1)) {
    PyErr_Format(PyExc_ValueError, "%s must have %d dimensions, and the last must be contiguous",
                 name, ndim);
    return false;
  }
  return true;
}

// [batch, heads, length, dim]
static TokenMatrices heads_by_token(const Tensor *heads) {
  const i64 *shape = heads->shape.dims;
  const i64 *strides = heads->strides.dims;
  Matrix first = {heads->data, shape[1], shape[3], strides[1], heads->type};
  return (TokenMatrices){first, strides[0], strides[2]};
}

static bool read_angles(Session *session, PyObject *object, const char *name,
                        const RotateArgs *args, TokenMatrices *angles) {
  Tensor tensor;
  if (!read_strided(session, object, name, 3, &tensor)) {
    return false;
  }
  const i64 *shape = tensor.shape.dims;
  if ((shape[0] != 1 && shape[0] != args->sequences) || shape[1] != args->length ||
      shape[2] % 2 != 0 || shape[2] > args->input.first.cols) {
    PyErr_Format(PyExc_ValueError,
                 "%s has shape (%lld, %lld, %lld), but the input needs (%lld or 1, %lld, an even "
                 "number up to %lld)",
                 name, shape[0], shape[1], shape[2], args->sequences, args->length,
                 args->input.first.cols);
    return false;
  }
  Matrix first = {tensor.data, 1, shape[2], shape[2], tensor.type};
  *angles =
      (TokenMatrices){first, shape[0] == 1 ? 0 : tensor.strides.dims[0], tensor.strides.dims[1]};
  return true;
}

static bool read_heads(Session *session, PyObject *input, PyObject *result, RotateArgs *args) {
  Tensor source, target;
  if (!read_strided(session, input, "the input", 4, &source) ||
      !read_strided(session, result, "the result", 4, &target)) {
    return false;
  }
  if (memcmp(source.shape.dims, target.shape.dims, 4 * sizeof(i64)) != 0) {
    PyErr_SetString(PyExc_ValueError, "the result must have the input's shape");
    return false;
  }
  args->input = heads_by_token(&source);
  args->result = heads_by_token(&target);
  args->sequences = source.shape.dims[0];
  args->length = source.shape.dims[2];
  return true;
}

// Ends the work, if valid arguments let it begin.
static PyObject *finish(Session *session, bool has_begun) {
  bool done = has_begun && session_end(session);
  session_close(session);
  return done ? Py_NewRef(Py_None) : NULL;
}

static PyObject *rms_norm(PyObject *module, PyObject *tuple) {
  (void)module;
  PyObject *device, *norm, *result;
  if (!PyArg_ParseTuple(tuple, "OO!O:rms_norm", &device, &PyTuple_Type, &norm, &result)) {
    return NULL;
  }
  Session session;
  RmsNormArgs args = {0};
  bool valid = session_open_without_products(&session, device, &PYTHON_HOST) &&
               read_norm(&session, norm, &args.norm) &&
               read_like(&session, result, "the result", args.norm.input, 0, &args.result);
  if (valid) {
    session_begin(&session);
    run_rms_norm(&session.call, args);
  }
  return finish(&session, valid);
}

static PyObject *rms_norm_backward(PyObject *module, PyObject *tuple) {
  (void)module;
  PyObject *device, *norm, *upstream, *grad_input, *grad_weight;
  if (!PyArg_ParseTuple(tuple, "OO!OOO:rms_norm_backward", &device, &PyTuple_Type, &norm, &upstream,
                        &grad_input, &grad_weight)) {
    return NULL;
  }
  Session session;
  RmsNormBackwardArgs args = {0};
  const Matrix *input = &args.norm.input;
  Matrix total = {0};
  bool valid =
      session_open_without_products(&session, device, &PYTHON_HOST) &&
      read_norm(&session, norm, &args.norm) &&
      read_like(&session, upstream, "the upstream gradient", *input, 0, &args.upstream) &&
      read_like(&session, grad_input, "the input's gradient", *input, OPTIONAL, &args.grad_input) &&
      read_weight(&session, grad_weight, "the weight's gradient", *input, &total);
  if (valid) {
    session_begin(&session);
    run_rms_norm_backward(&session.call, args, total);
  }
  return finish(&session, valid);
}

static PyObject *gate(PyObject *module, PyObject *tuple) {
  (void)module;
  PyObject *device, *gating, *result;
  if (!PyArg_ParseTuple(tuple, "OO!O:gate", &device, &PyTuple_Type, &gating, &result)) {
    return NULL;
  }
  Session session;
  GateArgs args = {0};
  bool valid = session_open_without_products(&session, device, &PYTHON_HOST) &&
               read_gating(&session, gating, &args.gating) &&
               read_like(&session, result, "the result", args.gating.gate, 0, &args.result);
  if (valid) {
    session_begin(&session);
    run_gate(&session.call, args);
  }
  return finish(&session, valid);
}

static PyObject *gate_backward(PyObject *module, PyObject *tuple) {
  (void)module;
  PyObject *device, *gating, *upstream, *grad_gate, *grad_up;
  if (!PyArg_ParseTuple(tuple, "OO!OOO:gate_backward", &device, &PyTuple_Type, &gating, &upstream,
                        &grad_gate, &grad_up)) {
    return NULL;
  }
  Session session;
  GateBackwardArgs args = {0};
  const Matrix *like = &args.gating.gate;
  bool valid =
      session_open_without_products(&session, device, &PYTHON_HOST) &&
      read_gating(&session, gating, &args.gating) &&
      read_like(&session, upstream, "the upstream gradient", *like, 0, &args.upstream) &&
      read_like(&session, grad_gate, "the gate's gradient", *like, OPTIONAL, &args.grad_gate) &&
      read_like(&session, grad_up, "up's gradient", *like, OPTIONAL, &args.grad_up);
  if (valid) {
    session_begin(&session);
    run_gate_backward(&session.call, args);
  }
  return finish(&session, valid);
}

static PyObject *rotate(PyObject *module, PyObject *tuple) {
  (void)module;
  PyObject *device, *input, *cosines, *sines, *result;
  RotateArgs args = {0};
  if (!PyArg_ParseTuple(tuple, "OOOOpO:rotate", &device, &input, &cosines, &sines,
                        &args.is_transposed, &result)) {
    return NULL;
  }
  Session session;
  bool valid = session_open_without_products(&session, device, &PYTHON_HOST) &&
               read_heads(&session, input, result, &args) &&
               read_angles(&session, cosines, "cos", &args, &args.cos) &&
               read_angles(&session, sines, "sin", &args, &args.sin);
  if (valid && args.cos.first.cols != args.sin.first.cols) {
    PyErr_SetString(PyExc_ValueError, "cos and sin must have the same width");
    valid = false;
  }
  if (valid) {
    session_begin(&session);
    run_rotation(&session.call, args);
  }
  return finish(&session, valid);
}

PyMethodDef layer_functions[] = {
    {"rms_norm", rms_norm, METH_VARARGS, NULL},
    {"rms_norm_backward", rms_norm_backward, METH_VARARGS, NULL},
    {"gate", gate, METH_VARARGS, NULL},
    {"gate_backward", gate_backward, METH_VARARGS, NULL},
    {"rotate", rotate, METH_VARARGS, NULL},
    {0},
};
