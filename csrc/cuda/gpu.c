#include "gpu.h"

#include <unistd.h>

static bool report(Call *call, const char *function, int status, const char *text,
                   bool out_of_memory) {
  return fail(call, out_of_memory ? ERROR_MEMORY : ERROR_DEVICE, "%s failed: %s (status %d)",
              function, text ? text : "unknown error", status);
}

bool driver_succeeded(Call *call, const char *function, int status) {
  if (status == 0) {
    return true;
  }
  const char *text = NULL;
  (void)gpu_of(call)->driver.cuGetErrorString(status, &text);
  return report(call, function, status, text, status == CUDA_ERROR_OUT_OF_MEMORY);
}

bool runtime_succeeded(Call *call, const char *function, int status) {
  if (status == 0) {
    return true;
  }
  const RuntimeApi *runtime = &gpu_of(call)->runtime;
  (void)runtime->cudaGetLastError(); // or torch's next launch would report our error as its own
  return report(call, function, status, runtime->cudaGetErrorString(status),
                status == cudaErrorMemoryAllocation);
}

bool blas_succeeded(Call *call, const char *function, int status) {
  return status == 0 ||
         report(call, function, status, gpu_of(call)->blas.cublasGetStatusString(status),
                status == CUBLAS_STATUS_ALLOC_FAILED);
}

// A DataLoader's worker inherits handles that it can neither use nor release.
bool in_forked_child(const Gpu *gpu) { return gpu->process != getpid(); }

// An autograd thread may have no current context.
bool push_context(Call *call) { return DRIVER(call, cuCtxPushCurrent_v2, gpu_of(call)->context); }

void pop_context(Call *call) {
  void *context = NULL;
  DRIVER(call, cuCtxPopCurrent_v2, &context);
}
