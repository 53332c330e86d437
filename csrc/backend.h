// The one table through which ops/ reaches a device.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "integers.h"
#include "kernels/args.h"
#include "threads.h"
#include "traits.h"

typedef enum {
#define KERNEL_ID(name, Args, file) KERNEL_##name,
  FOR_EACH_KERNEL(KERNEL_ID)
#undef KERNEL_ID
      KERNEL_COUNT
} Kernel;

typedef enum {
  ERROR_NONE,
  ERROR_VALUE,
  ERROR_MEMORY,
  ERROR_DISK,
  ERROR_DEVICE,
  ERROR_HOST, // a host callback failed and holds the cause
} ErrorKind;

typedef struct {
  ErrorKind kind;
  int system_code; // errno, for ERROR_DISK
  char message[1024];
} Error;

// product (+)= scale x op(left) x op(right)
typedef struct {
  Matrix left, right, product;
  bool transpose_left, transpose_right, accumulate;
  const ProductScale *scale; // optional, in device memory, and only for 16-bit operands
} Gemm;

typedef struct Backend Backend;
typedef struct Call Call;

// What the embedding program lends to a call.
typedef struct {
  // Dense device memory that lives until the call ends.
  void *(*allocate)(Call *call, i64 rows, i64 cols, int type);
  // An fp32 product in host memory.
  void (*gemm)(Call *call, const Gemm *gemm);
  // Fails the call if the user has interrupted it.
  void (*poll)(Call *call);
  // A kernel file's code for this GPU, which lives until the call ends. It may have to be compiled.
  const void *(*kernel_code)(Call *call, const char *file);
} Host;

// One operation on one device. The first error sticks, and later steps then do nothing.
struct Call {
  Backend *backend;
  const Host *host;
  void *stream, *blas; // CUDA
  i64 workspace_bytes; // that products must lend to `blas`, or 0 if it comes with a workspace
  char *workspace;     // allocated for the first product
  int threads;         // on the host
  Error error;
};

// How to copy to and from the host while the device computes. Releases work after an error too.
typedef struct {
  // Sets *pinned to false if it had to give pageable memory.
  void *(*host_allocate)(Call *call, size_t bytes, bool *pinned);
  void (*host_free)(Call *call, void *memory, bool pinned);
  void *(*stream_create)(Call *call);
  void (*stream_destroy)(Call *call, void *stream);
  void (*stream_finish)(Call *call, void *stream);
  void (*stream_wait)(Call *call, void *stream, void *event);
  void *(*event_create)(Call *call);
  void (*event_destroy)(Call *call, void *event);
  void (*event_record)(Call *call, void *event, void *stream);
  void (*event_finish)(Call *call, void *event);
  void (*download)(Call *call, void *host, const void *device, size_t bytes, void *stream);
  void (*upload)(Call *call, void *device, const void *host, size_t bytes, void *stream);
} Transfers;

struct Backend {
  char name[96];
  Traits traits;
  ThreadPool pool; // the host's threads

  // Bracket every call. `leave` follows only an `enter` that succeeded.
  void (*enter)(Call *call);
  void (*leave)(Call *call);
  void (*destroy)(Backend *backend);

  // These are ordered on the call's stream. `width` is about how many elements an item covers.
  void (*launch)(Call *call, Kernel kernel, const void *args, i64 items, i64 width);
  void (*gemm)(Call *call, const Gemm *gemm);
  void (*zero)(Call *call, void *memory, size_t bytes);
  void (*copy)(Call *call, void *target, const void *source, size_t bytes);
  void (*read)(Call *call, void *host, const void *device, size_t bytes); // waits

  const Transfers *transfers; // null where kernels can write host memory themselves
};

// The file that holds a kernel on a GPU, such as "convert.cu".
const char *kernel_file(Kernel kernel);

static inline bool ok(const Call *call) { return call->error.kind == ERROR_NONE; }

// Records the first error. Returns false, for `return fail(...)`.
__attribute__((format(printf, 3, 4))) bool fail(Call *call, ErrorKind kind, const char *format,
                                                ...);

static inline i64 type_size(int type) {
  static const i64 sizes[] = {
      [TYPE_F32] = 4, [TYPE_F16] = 2, [TYPE_BF16] = 2, [TYPE_I64] = 8, [TYPE_BYTE] = 1};
  return sizes[type];
}

static inline Matrix submatrix(Matrix matrix, i64 row, i64 rows, i64 col, i64 cols) {
  matrix.data = (char *)matrix.data + (row * matrix.stride + col) * type_size(matrix.type);
  matrix.rows = rows;
  matrix.cols = cols;
  return matrix;
}

static inline Matrix row_range(Matrix matrix, i64 row, i64 rows) {
  return submatrix(matrix, row, rows, 0, matrix.cols);
}
static inline Matrix column_range(Matrix matrix, i64 col, i64 cols) {
  return submatrix(matrix, 0, matrix.rows, col, cols);
}
