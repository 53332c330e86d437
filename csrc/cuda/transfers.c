#include "transfers.h"

#include <stdlib.h>

#include "gpu.h"

// Cleanup also runs from destructors and after `enter` has failed, so it brings its own context.
static void clean_up(Call *call, const char *name, int (*function)(void *), void *handle) {
  if (in_forked_child(gpu_of(call))) {
    return;
  }
  bool pushed = push_context(call);
  runtime_succeeded(call, name, function(handle));
  if (pushed) {
    pop_context(call);
  }
}

#define CLEAN_UP(call, function, handle)                                                           \
  clean_up(call, #function, gpu_of(call)->runtime.function, handle)

static void *host_allocate(Call *call, size_t bytes, bool *pinned) {
  *pinned = false;
  if (!ok(call)) {
    return NULL;
  }
  const RuntimeApi *runtime = &gpu_of(call)->runtime;
  size_t size = bytes ? bytes : 1;
  void *memory = NULL;
  if (runtime->cudaHostAlloc(&memory, size, cudaHostAllocDefault) == 0) {
    *pinned = true;
    return memory;
  }
  (void)runtime->cudaGetLastError(); // or torch's next launch would report it
  memory = malloc(size); // pinning can fail under a memory limit, and pageable memory still works
  if (!memory) {
    fail(call, ERROR_MEMORY, "out of host memory for a %zu-byte transfer buffer", bytes);
  }
  return memory;
}

static void host_free(Call *call, void *memory, bool pinned) {
  if (!pinned) {
    free(memory);
  } else if (memory) {
    CLEAN_UP(call, cudaFreeHost, memory);
  }
}

// Non-blocking, because torch usually runs on the default stream, which others would wait for.
static void *stream_create(Call *call) {
  void *stream = NULL;
  return ok(call) && RUNTIME(call, cudaStreamCreateWithFlags, &stream, cudaStreamNonBlocking)
             ? stream
             : NULL;
}

static void stream_destroy(Call *call, void *stream) {
  if (stream) {
    CLEAN_UP(call, cudaStreamDestroy, stream);
  }
}

static void stream_finish(Call *call, void *stream) {
  CLEAN_UP(call, cudaStreamSynchronize, stream);
}

static void stream_wait(Call *call, void *stream, void *event) {
  if (ok(call)) {
    RUNTIME(call, cudaStreamWaitEvent, stream, event, 0);
  }
}

static void *event_create(Call *call) {
  void *event = NULL;
  return ok(call) && RUNTIME(call, cudaEventCreateWithFlags, &event, cudaEventDisableTiming) ? event
                                                                                             : NULL;
}

static void event_destroy(Call *call, void *event) {
  if (event) {
    CLEAN_UP(call, cudaEventDestroy, event);
  }
}

static void event_record(Call *call, void *event, void *stream) {
  if (ok(call)) {
    RUNTIME(call, cudaEventRecord, event, stream);
  }
}

static void event_finish(Call *call, void *event) {
  if (event) {
    CLEAN_UP(call, cudaEventSynchronize, event);
  }
}

static void download(Call *call, void *host, const void *device, size_t bytes, void *stream) {
  if (ok(call) && bytes > 0) {
    RUNTIME(call, cudaMemcpyAsync, host, device, bytes, cudaMemcpyDeviceToHost, stream);
  }
}

static void upload(Call *call, void *device, const void *host, size_t bytes, void *stream) {
  if (ok(call) && bytes > 0) {
    RUNTIME(call, cudaMemcpyAsync, device, host, bytes, cudaMemcpyHostToDevice, stream);
  }
}

void cuda_zero(Call *call, void *memory, size_t bytes) {
  if (ok(call) && bytes > 0) {
    RUNTIME(call, cudaMemsetAsync, memory, 0, bytes, call->stream);
  }
}

void cuda_copy(Call *call, void *target, const void *source, size_t bytes) {
  if (ok(call) && bytes > 0) {
    RUNTIME(call, cudaMemcpyAsync, target, source, bytes, cudaMemcpyDeviceToDevice, call->stream);
  }
}

void cuda_read(Call *call, void *host, const void *device, size_t bytes) {
  download(call, host, device, bytes, call->stream);
  if (ok(call)) {
    RUNTIME(call, cudaStreamSynchronize, call->stream);
  }
}

const Transfers cuda_transfers = {
    .host_allocate = host_allocate,
    .host_free = host_free,
    .stream_create = stream_create,
    .stream_destroy = stream_destroy,
    .stream_finish = stream_finish,
    .stream_wait = stream_wait,
    .event_create = event_create,
    .event_destroy = event_destroy,
    .event_record = event_record,
    .event_finish = event_finish,
    .download = download,
    .upload = upload,
};
