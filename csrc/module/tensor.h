// Reads tensors through DLPack, so that one build serves every torch, and checks what it reads.
// Each function returns false with an exception that names the argument.
#pragma once

#include "ops/transfers/column.h"
#include "session.h"

typedef struct {
  void *data;
  int ndim;
  Shape shape, strides;
  int type; // -1 for a dtype that no kernel knows
  i64 item_bytes;
  bool is_dense;
} Tensor;

enum { ANY = -1 }; // as a size, or as a type: any of the three floats
enum {
  DENSE = 1,
  OPTIONAL = 2, // None gives a matrix without data
  STACKED = 4,  // every axis but the last counts rows
};

typedef struct {
  i64 rows, cols;
  int type, flags;
} Expected;

const char *type_name(int type);

// The index of `name` among `names`.
bool read_choice(const char *name, const char *what, const char *const *names, int count,
                 int *index);
bool read_float_type(const char *name, const char *what, int *type);

bool read_tensor(Session *session, PyObject *object, const char *name, Tensor *tensor);
bool read_typed_tensor(Session *session, PyObject *object, const char *name, int type,
                       Tensor *tensor);

// A tensor of fewer than two dimensions is one row.
bool read_matrix(Session *session, PyObject *object, const char *name, Expected expected,
                 Matrix *matrix);
