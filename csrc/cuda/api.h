// The part of NVIDIA's libraries that we call, declared here so that building needs no toolkit.
// Handles are `void *`, enums are `int`, and a function returns 0 for success unless it gives text.
// tests/toolkit checks every line against NVIDIA's headers and libraries.
#pragma once

#include <stddef.h>

// X(result, exported symbol, parameters). A legacy symbol still resolves, so `_v2` is spelled out.
#define FOR_EACH_DRIVER_FUNCTION(X)                                                                \
  X(int, cuInit, (unsigned flags))                                                                 \
  X(int, cuGetErrorString, (int status, const char **text))                                        \
  X(int, cuDeviceGet, (int *device, int ordinal))                                                  \
  X(int, cuDeviceGetName, (char *name, int capacity, int device))                                  \
  X(int, cuDeviceGetAttribute, (int *value, int attribute, int device))                            \
  X(int, cuDevicePrimaryCtxRetain, (void **context, int device))                                   \
  X(int, cuDevicePrimaryCtxRelease_v2, (int device))                                               \
  X(int, cuCtxPushCurrent_v2, (void *context))                                                     \
  X(int, cuCtxPopCurrent_v2, (void **context))                                                     \
  X(int, cuModuleLoadData, (void **module, const void *image))                                     \
  X(int, cuModuleUnload, (void *module))                                                           \
  X(int, cuModuleGetFunction, (void **function, void *module, const char *name))                   \
  X(int, cuLaunchKernel,                                                                           \
    (void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,          \
     unsigned block_y, unsigned block_z, unsigned shared_bytes, void *stream, void **parameters,   \
     void **extra))

#define FOR_EACH_RUNTIME_FUNCTION(X)                                                               \
  X(const char *, cudaGetErrorString, (int status))                                                \
  X(int, cudaGetLastError, (void))                                                                 \
  X(int, cudaMemsetAsync, (void *memory, int value, size_t bytes, void *stream))                   \
  X(int, cudaMemcpyAsync,                                                                          \
    (void *target, const void *source, size_t bytes, int direction, void *stream))                 \
  X(int, cudaHostAlloc, (void **memory, size_t bytes, unsigned flags))                             \
  X(int, cudaFreeHost, (void *memory))                                                             \
  X(int, cudaStreamCreateWithFlags, (void **stream, unsigned flags))                               \
  X(int, cudaStreamDestroy, (void *stream))                                                        \
  X(int, cudaStreamSynchronize, (void *stream))                                                    \
  X(int, cudaStreamWaitEvent, (void *stream, void *event, unsigned flags))                         \
  X(int, cudaEventCreateWithFlags, (void **event, unsigned flags))                                 \
  X(int, cudaEventDestroy, (void *event))                                                          \
  X(int, cudaEventRecord, (void *event, void *stream))                                             \
  X(int, cudaEventSynchronize, (void *event))

#define FOR_EACH_BLAS_FUNCTION(X)                                                                  \
  X(const char *, cublasGetStatusString, (int status))                                             \
  X(int, cublasGetMathMode, (void *handle, int *mode))                                             \
  X(int, cublasSetMathMode, (void *handle, int mode))                                              \
  X(int, cublasGetPointerMode_v2, (void *handle, int *mode))                                       \
  X(int, cublasSetPointerMode_v2, (void *handle, int mode))                                        \
  X(int, cublasSetStream_v2, (void *handle, void *stream))                                         \
  X(int, cublasSetWorkspace_v2, (void *handle, void *workspace, size_t bytes))                     \
  X(int, cublasGemmEx,                                                                             \
    (void *handle, int a_operation, int b_operation, int m, int n, int k, const void *alpha,       \
     const void *a, int a_type, int lda, const void *b, int b_type, int ldb, const void *beta,     \
     void *c, int c_type, int ldc, int compute_type, int algorithm))

#define FOR_EACH_NVRTC_FUNCTION(X)                                                                 \
  X(const char *, nvrtcGetErrorString, (int status))                                               \
  X(int, nvrtcVersion, (int *major, int *minor))                                                   \
  X(int, nvrtcGetNumSupportedArchs, (int *count))                                                  \
  X(int, nvrtcGetSupportedArchs, (int *archs))                                                     \
  X(int, nvrtcCreateProgram,                                                                       \
    (void **program, const char *source, const char *name, int header_count,                       \
     const char *const *headers, const char *const *header_names))                                 \
  X(int, nvrtcDestroyProgram, (void **program))                                                    \
  X(int, nvrtcCompileProgram, (void *program, int option_count, const char *const *options))       \
  X(int, nvrtcGetProgramLogSize, (void *program, size_t *bytes))                                   \
  X(int, nvrtcGetProgramLog, (void *program, char *log))                                           \
  X(int, nvrtcGetCUBINSize, (void *program, size_t *bytes))                                        \
  X(int, nvrtcGetCUBIN, (void *program, char *cubin))                                              \
  X(int, nvrtcGetPTXSize, (void *program, size_t *bytes))                                          \
  X(int, nvrtcGetPTX, (void *program, char *ptx))

// X(NVIDIA's name, value)
#define FOR_EACH_CUDA_CONSTANT(X)                                                                  \
  X(CUDA_ERROR_OUT_OF_MEMORY, 2)                                                                   \
  X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75)                                              \
  X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76)                                              \
  X(cudaErrorMemoryAllocation, 2)                                                                  \
  X(cudaMemcpyHostToDevice, 1)                                                                     \
  X(cudaMemcpyDeviceToHost, 2)                                                                     \
  X(cudaMemcpyDeviceToDevice, 3)                                                                   \
  X(cudaHostAllocDefault, 0)                                                                       \
  X(cudaStreamNonBlocking, 1)                                                                      \
  X(cudaEventDisableTiming, 2)                                                                     \
  X(CUDA_R_32F, 0)                                                                                 \
  X(CUDA_R_16F, 2)                                                                                 \
  X(CUDA_R_16BF, 14)                                                                               \
  X(CUBLAS_STATUS_ALLOC_FAILED, 3)                                                                 \
  X(CUBLAS_OP_N, 0)                                                                                \
  X(CUBLAS_OP_T, 1)                                                                                \
  X(CUBLAS_POINTER_MODE_DEVICE, 1)                                                                 \
  X(CUBLAS_COMPUTE_32F, 68)                                                                        \
  X(CUBLAS_GEMM_DEFAULT, -1)                                                                       \
  X(CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION, 16)                                          \
  X(NVRTC_ERROR_OUT_OF_MEMORY, 1)

#define DECLARE_CONSTANT(name, value) name = (value),
enum { FOR_EACH_CUDA_CONSTANT(DECLARE_CONSTANT) };
#undef DECLARE_CONSTANT

// NOLINTNEXTLINE(bugprone-macro-parentheses): a declarator
#define DECLARE_POINTER(Result, name, parameters) Result(*name) parameters;
typedef struct {
  FOR_EACH_DRIVER_FUNCTION(DECLARE_POINTER)
} DriverApi;
typedef struct {
  FOR_EACH_RUNTIME_FUNCTION(DECLARE_POINTER)
} RuntimeApi;
typedef struct {
  FOR_EACH_BLAS_FUNCTION(DECLARE_POINTER)
} BlasApi;
typedef struct {
  FOR_EACH_NVRTC_FUNCTION(DECLARE_POINTER)
} NvrtcApi;
#undef DECLARE_POINTER
