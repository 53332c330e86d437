// cuBLAS's interface and its rules. product.cpp does the arithmetic.
#include <algorithm>
#include <cstring>

#include "cards.h"
#include "exports.h"
#include "handles.h"
#include "product.h"
#include "resources.h"
#include "streams.h"

namespace {

constexpr int EXACT_REDUCTION = CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;

// Like torch's handle, it is already set to the compute stream.
struct Blas {
  int card;
  int math_mode;
  int pointer_mode;
  void *workspace = nullptr; // that the caller has set
  size_t workspace_bytes = 0;
};

Handles<Blas> handles("cuBLAS handle");
bool comes_without_workspace;

const char *type_name(int type) {
  return type == CUDA_R_32F ? "float32" : type == CUDA_R_16F ? "float16" : "bfloat16";
}

// The floating-point combinations that cuBLAS lists for CUBLAS_COMPUTE_32F.
void check_types(int a, int b, int c, int compute, const Blas &blas) {
  bool known = a == CUDA_R_32F || a == CUDA_R_16F || a == CUDA_R_16BF;
  require(compute == CUBLAS_COMPUTE_32F && known && a == b && (c == a || c == CUDA_R_32F),
          "an unsupported combination of types");
  require(a != CUDA_R_16BF || CARD_ARCHS[blas.card] >= 80, "bf16 needs compute capability 8");
  require(c == CUDA_R_32F || (blas.math_mode & EXACT_REDUCTION),
          "this math mode lets cuBLAS reduce in 16 bits");
}

// `rows` and `cols` are those of op(matrix).
Operand checked_operand(const void *data, int type, int operation, int rows, int cols,
                        int leading) {
  require(operation == CUBLAS_OP_N || operation == CUBLAS_OP_T, "an unknown operation");
  require(rows >= 0 && cols >= 0, "a negative size");
  bool transposed = operation == CUBLAS_OP_T;
  if (transposed) {
    std::swap(rows, cols);
  }
  require(leading >= std::max(1, rows), "a leading dimension is less than its matrix's rows");
  require(data || rows == 0 || cols == 0, "a null matrix");
  require(reinterpret_cast<size_t>(data) % element_bytes(type) == 0, "a misaligned matrix");
  return {const_cast<void *>(data), type, rows, cols, leading, transposed};
}

} // namespace

long changed_blas_handles() {
  return std::count_if(handles.live.begin(), handles.live.end(), [](const auto &entry) {
    const Blas &blas = *entry.second;
    return blas.math_mode != 0 || blas.pointer_mode != 0 || blas.workspace;
  });
}

EXPORT void *sim_blas_handle(int card) {
  std::lock_guard guard(big_lock);
  thread_local std::map<int, void *> by_card;
  if (!by_card.count(card)) {
    by_card[card] = handles.add({card, 0, 0});
  }
  return by_card[card];
}

// As on a GPU that torch's cache has filled: a product has only the workspace that it is lent.
EXPORT void sim_blas_without_workspace(bool enabled) {
  std::lock_guard guard(big_lock);
  comes_without_workspace = enabled;
}

const char *cublasGetStatusString(int status) { return status_text(status); }

int cublasGetMathMode(void *handle, int *mode) {
  return cuda_call(Library::blas, __func__, [&] { *mode = handles.get(handle)->math_mode; });
}

int cublasSetMathMode(void *handle, int mode) {
  auto set = [&] {
    require((mode & ~EXACT_REDUCTION) == 0, "this math mode is not simulated");
    handles.get(handle)->math_mode = mode;
  };
  return cuda_call(Library::blas, __func__, set, mode == 0 ? OnFailure::proceed : OnFailure::skip);
}

int cublasGetPointerMode_v2(void *handle, int *mode) {
  return cuda_call(Library::blas, __func__, [&] { *mode = handles.get(handle)->pointer_mode; });
}

int cublasSetPointerMode_v2(void *handle, int mode) {
  auto set = [&] {
    require(mode == 0 || mode == CUBLAS_POINTER_MODE_DEVICE, "an unknown pointer mode");
    handles.get(handle)->pointer_mode = mode;
  };
  return cuda_call(Library::blas, __func__, set, mode == 0 ? OnFailure::proceed : OnFailure::skip);
}

int cublasSetStream_v2(void *handle, void *stream) {
  auto set = [&] {
    auto blas = handles.get(handle);
    require(find_stream(stream) == compute_stream(blas->card), "torch's handle left its stream");
    blas->workspace = nullptr;
    blas->workspace_bytes = 0;
  };
  return cuda_call(Library::blas, __func__, set, OnFailure::proceed);
}

int cublasSetWorkspace_v2(void *handle, void *workspace, size_t bytes) {
  return cuda_call(Library::blas, __func__, [&] {
    require(comes_without_workspace, "this replaces torch's own workspace");
    require(reinterpret_cast<size_t>(workspace) % 256 == 0, "a misaligned workspace");
    auto blas = handles.get(handle);
    blas->workspace = workspace;
    blas->workspace_bytes = bytes;
  });
}

int cublasGemmEx(void *handle, int a_operation, int b_operation, int m, int n, int k,
                 const void *alpha, const void *a, int a_type, int lda, const void *b, int b_type,
                 int ldb, const void *beta, void *c, int c_type, int ldc, int compute_type,
                 int algorithm) {
  return cuda_call(Library::blas, __func__, [&] {
    auto blas = handles.get(handle);
    require_current(blas->card);
    check_types(a_type, b_type, c_type, compute_type, *blas);
    require(blas->workspace || !comes_without_workspace, "no room for a workspace of its own");
    require(algorithm == CUBLAS_GEMM_DEFAULT, "this algorithm is not simulated");
    Operand left = checked_operand(a, a_type, a_operation, m, k, lda);
    Operand right = checked_operand(b, b_type, b_operation, k, n, ldb);
    Operand result = checked_operand(c, c_type, CUBLAS_OP_N, m, n, ldc);
    // Factors on the host are read now, and those on the device when the product runs.
    bool on_device = blas->pointer_mode == CUBLAS_POINTER_MODE_DEVICE;
    auto scale_at = static_cast<const float *>(alpha), kept_at = static_cast<const float *>(beta);
    float scale = on_device ? 0.0f : *scale_at;
    // While counting, no kernel has written a ProductScale, so its layout tells which this is.
    float kept = on_device ? float(kept_at - scale_at == 2) : *kept_at;

    trace("gemms", std::to_string(m) + " " + std::to_string(n) + " " + std::to_string(k) + " " +
                       type_name(a_type) + " " + type_name(c_type) +
                       (kept == 0.0f ? " set" : " add"));
    if (!counting_only) {
      compute_stream(blas->card)->enqueue([=, lent = *blas] {
        if (lent.workspace) {
          std::memset(lent.workspace, 0xff, lent.workspace_bytes);
        }
        multiply(on_device ? *scale_at : scale, left, right, on_device ? *kept_at : kept, result);
      });
    }
  });
}
