#include "gemm.h"

#include <limits.h>
#include <stdint.h>

#include "gpu.h"

enum {
  VECTOR_BYTES = 16, // the fastest tensor-core kernels need every row to be made of these
  VECTOR_HALVES = 8,
  LEAST_SPLIT_EXTENT = 256, // below this, a second launch costs more than alignment gains
  WORKSPACE_ALIGNMENT = 256,
};

typedef struct {
  i64 first, count;
} Span;

static i64 depth_of(const Gemm *gemm) {
  return gemm->transpose_left ? gemm->left.rows : gemm->left.cols;
}

static Matrix operand_part(Matrix matrix, bool transposed, Span rows, Span cols) {
  return transposed ? submatrix(matrix, cols.first, cols.count, rows.first, rows.count)
                    : submatrix(matrix, rows.first, rows.count, cols.first, cols.count);
}

static Gemm gemm_part(const Gemm *gemm, Span rows, Span cols, Span depth) {
  Gemm part = *gemm;
  part.left = operand_part(gemm->left, gemm->transpose_left, rows, depth);
  part.right = operand_part(gemm->right, gemm->transpose_right, depth, cols);
  part.product = operand_part(gemm->product, false, rows, cols);
  part.accumulate = gemm->accumulate || depth.first > 0;
  return part;
}

// A lone row's stride means nothing, but cuBLAS still checks its range and alignment.
static i64 leading_dimension(Matrix matrix) {
  return matrix.rows == 1 ? round_up(matrix.cols, VECTOR_HALVES) : matrix.stride;
}

static bool check_matrix(Call *call, const char *role, Matrix matrix) {
  i64 stride = leading_dimension(matrix);
  if (matrix.rows < 0 || matrix.rows > INT_MAX || matrix.cols < 0 || stride > INT_MAX ||
      (matrix.rows > 0 && stride < matrix.cols)) {
    return fail(call, ERROR_VALUE, "cuBLAS cannot take a %lld x %lld %s with a row stride of %lld",
                matrix.rows, matrix.cols, role, matrix.stride);
  }
  return true;
}

static bool check_gemm(Call *call, const Gemm *gemm) {
  int type = gemm->left.type;
  if ((type != TYPE_F32 && type != TYPE_F16 && type != TYPE_BF16) || gemm->right.type != type ||
      (gemm->product.type != type && gemm->product.type != TYPE_F32)) {
    return fail(call, ERROR_VALUE, "cuBLAS needs float operands of one type, and that or fp32 out");
  }
  if (gemm->scale && type == TYPE_F32) {
    return fail(call, ERROR_VALUE, "only a product of 16-bit operands can be scaled");
  }
  i64 rows = gemm->transpose_left ? gemm->left.cols : gemm->left.rows;
  i64 depth = gemm->transpose_right ? gemm->right.cols : gemm->right.rows;
  i64 cols = gemm->transpose_right ? gemm->right.rows : gemm->right.cols;
  if (rows != gemm->product.rows || cols != gemm->product.cols || depth != depth_of(gemm)) {
    return fail(call, ERROR_VALUE, "%lld x %lld times %lld x %lld does not give %lld x %lld", rows,
                depth_of(gemm), depth, cols, gemm->product.rows, gemm->product.cols);
  }
  if (!call->blas) {
    return fail(call, ERROR_VALUE, "a matrix product on a GPU needs a cuBLAS handle");
  }
  return check_matrix(call, "left operand", gemm->left) &&
         check_matrix(call, "right operand", gemm->right) &&
         check_matrix(call, "product", gemm->product);
}

static int data_type(Matrix matrix) {
  return matrix.type == TYPE_F32 ? CUDA_R_32F : matrix.type == TYPE_F16 ? CUDA_R_16F : CUDA_R_16BF;
}

// cuBLAS is column-major, so it sees each matrix transposed: product' = right' x left'.
static void multiply(Call *call, Gemm gemm) {
  if (!ok(call)) {
    return;
  }
  static const ProductScale unscaled = {1.0f, 0.0f, 1.0f};
  const ProductScale *scale = gemm.scale ? gemm.scale : &unscaled;
  const float *beta = gemm.accumulate ? &scale->one : &scale->zero;
  BLAS(call, cublasGemmEx, call->blas, gemm.transpose_right ? CUBLAS_OP_T : CUBLAS_OP_N,
       gemm.transpose_left ? CUBLAS_OP_T : CUBLAS_OP_N, (int)gemm.product.cols,
       (int)gemm.product.rows, (int)depth_of(&gemm), &scale->factor, gemm.right.data,
       data_type(gemm.right), (int)leading_dimension(gemm.right), gemm.left.data,
       data_type(gemm.left), (int)leading_dimension(gemm.left), beta, gemm.product.data,
       data_type(gemm.product), (int)leading_dimension(gemm.product), CUBLAS_COMPUTE_32F,
       CUBLAS_GEMM_DEFAULT);
}

static bool rows_are_vectors(Matrix matrix) {
  i64 size = type_size(matrix.type);
  return (uintptr_t)matrix.data % VECTOR_BYTES == 0 && matrix.cols * size % VECTOR_BYTES == 0 &&
         leading_dimension(matrix) * size % VECTOR_BYTES == 0;
}

static Span aligned_span(i64 extent, bool may_split) {
  return (Span){0, may_split && extent >= LEAST_SPLIT_EXTENT ? extent - extent % VECTOR_HALVES
                                                             : extent};
}

static Span span_after(Span span, i64 extent) { return (Span){span.count, extent - span.count}; }

// An odd vocabulary size would slow the whole product, so the last few classes go separately.
// Only an extent that runs along some matrix's rows affects alignment.
static void multiply_in_aligned_parts(Call *call, const Gemm *gemm) {
  Span all_cols = {0, gemm->product.cols};
  Span all_depth = {0, depth_of(gemm)};
  bool depth_along_rows = !gemm->transpose_left || gemm->transpose_right;
  bool sums_exactly = gemm->product.type == TYPE_F32; // a 16-bit product would be rounded twice
  Span rows = aligned_span(gemm->product.rows, gemm->transpose_left);
  Span cols = aligned_span(all_cols.count, true);
  Span depth = aligned_span(all_depth.count, depth_along_rows && sums_exactly);

  Gemm bulk = gemm_part(gemm, rows, cols, depth);
  if (!rows_are_vectors(bulk.left) || !rows_are_vectors(bulk.right) ||
      !rows_are_vectors(bulk.product)) {
    multiply(call, *gemm);
    return;
  }
  multiply(call, bulk);
  if (depth.count < all_depth.count) {
    multiply(call, gemm_part(gemm, rows, cols, span_after(depth, all_depth.count)));
  }
  if (cols.count < all_cols.count) {
    multiply(call, gemm_part(gemm, rows, span_after(cols, all_cols.count), all_depth));
  }
  if (rows.count < gemm->product.rows) {
    multiply(call, gemm_part(gemm, span_after(rows, gemm->product.rows), all_cols, all_depth));
  }
}

// cuBLAS reads a scale on the device, which spares a wait or a further pass over the result.
static void multiply_with_scale(Call *call, const Gemm *gemm) {
  int torch_mode = 0;
  if (!gemm->scale) {
    multiply_in_aligned_parts(call, gemm);
  } else if (BLAS(call, cublasGetPointerMode_v2, call->blas, &torch_mode) &&
             BLAS(call, cublasSetPointerMode_v2, call->blas, CUBLAS_POINTER_MODE_DEVICE)) {
    multiply_in_aligned_parts(call, gemm);
    BLAS(call, cublasSetPointerMode_v2, call->blas, torch_mode);
  }
}

static void fill_with_zeros(Call *call, Matrix matrix) {
  i64 rows_at_once = matrix.stride == matrix.cols ? matrix.rows : 1;
  size_t bytes = (size_t)(rows_at_once * matrix.cols * type_size(matrix.type));
  for (i64 row = 0; row < matrix.rows; row += rows_at_once) {
    call->backend->zero(call, row_range(matrix, row, rows_at_once).data, bytes);
  }
}

static void multiply_with_exact_sums(Call *call, const Gemm *gemm) {
  if (gemm->left.type == TYPE_F32) {
    multiply(call, *gemm); // in torch's math mode, so TF32 is used only if the user allows it
    return;
  }
  // Left to itself, cuBLAS may add the partial sums of a long product in 16 bits.
  const unsigned exact_sums = CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
  int torch_mode = 0;
  if (BLAS(call, cublasGetMathMode, call->blas, &torch_mode) &&
      BLAS(call, cublasSetMathMode, call->blas, (int)((unsigned)torch_mode | exact_sums))) {
    multiply_with_scale(call, gemm);
    BLAS(call, cublasSetMathMode, call->blas, torch_mode);
  }
}

// Without one, cuBLAS allocates for itself, which fails once torch's cache has filled the GPU.
static void multiply_in_own_workspace(Call *call, const Gemm *gemm) {
  if (!call->workspace) {
    call->workspace = call->host->allocate(call, 1, call->workspace_bytes, TYPE_BYTE);
  }
  if (!ok(call)) {
    return;
  }
  size_t skipped = -(uintptr_t)call->workspace % WORKSPACE_ALIGNMENT;
  size_t bytes = (size_t)call->workspace_bytes - skipped;
  if (BLAS(call, cublasSetWorkspace_v2, call->blas, call->workspace + skipped, bytes)) {
    multiply_with_exact_sums(call, gemm);
    // This is the only way to make the handle forget memory that will soon be another tensor's.
    BLAS(call, cublasSetStream_v2, call->blas, call->stream);
  }
}

void cuda_gemm(Call *call, const Gemm *gemm) {
  if (!ok(call) || !check_gemm(call, gemm) || gemm->product.rows == 0 || gemm->product.cols == 0) {
    return;
  }
  if (depth_of(gemm) == 0) {
    if (!gemm->accumulate) {
      fill_with_zeros(call, gemm->product);
    }
  } else if (call->workspace_bytes >= WORKSPACE_ALIGNMENT) {
    multiply_in_own_workspace(call, gemm);
  } else {
    multiply_with_exact_sums(call, gemm);
  }
}
