// A heap whose large blocks go to nameless files once its share of memory is used. Any thread may
// call it, and a block may outlive the work that it was made for.
#pragma once

#include <stdatomic.h>

#include "store.h"

typedef struct {
  _Atomic i64 memory_left, disk_left;
  char *spill_directory; // null if there is none
} SpillingHeap;

// These return null if there is room neither in memory nor on disk. A failed resize keeps `block`.
void *heap_allocate(SpillingHeap *heap, size_t bytes, bool zeroed);
void *heap_resize(SpillingHeap *heap, void *block, size_t bytes);

void heap_free(SpillingHeap *heap, void *block);
