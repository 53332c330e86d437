#include "spilling_heap.h"

#include <stdlib.h>
#include <string.h>

enum {
  HEADER_BYTES = 64,    // keeps the alignment of what follows
  LEAST_FILE = 1 << 20, // a smaller block is not worth a file
  LEAST_MAP = 32 << 20, // malloc would map one this large too, but not in huge pages
};
static const size_t ABSURD_BYTES = (size_t)1 << 56;

typedef struct {
  Store store; // holds this header, unless malloc does
  i64 bytes;
} Header;

_Static_assert(sizeof(Header) <= HEADER_BYTES, "the header must fit before its block");

static Header *header_of(void *block) { return (Header *)((char *)block - HEADER_BYTES); }

static char *in_memory(Store *store, i64 size, bool zeroed) {
  if (size >= LEAST_MAP) {
    return store_grow(store, size) == 0 ? store->data : NULL;
  }
  return zeroed ? calloc(1, (size_t)size) : malloc((size_t)size);
}

static char *on_disk(SpillingHeap *heap, Store *store, i64 size) {
  const char *directory = heap->spill_directory;
  if (!directory || size < LEAST_FILE || size > atomic_load(&heap->disk_left)) {
    return NULL;
  }
  i64 free_bytes = free_disk_bytes(directory);
  if ((free_bytes >= 0 && size > free_bytes) || store_move_to_disk(store, directory, size) != 0) {
    return NULL;
  }
  store_seal(store, size);
  return store->data;
}

void *heap_allocate(SpillingHeap *heap, size_t bytes, bool zeroed) {
  if (bytes > ABSURD_BYTES) {
    return NULL;
  }
  Header header = {EMPTY_STORE, (i64)bytes};
  i64 size = header.bytes + HEADER_BYTES;
  bool prefers_disk = size > atomic_load(&heap->memory_left);
  char *start = prefers_disk ? on_disk(heap, &header.store, size) : NULL;
  start = start ? start : in_memory(&header.store, size, zeroed);
  start = start || prefers_disk ? start : on_disk(heap, &header.store, size);
  if (!start) {
    return NULL;
  }
  atomic_fetch_sub(header.store.on_disk ? &heap->disk_left : &heap->memory_left, header.bytes);
  memcpy(start, &header, sizeof header);
  return start + HEADER_BYTES;
}

void *heap_resize(SpillingHeap *heap, void *block, size_t bytes) {
  void *moved = heap_allocate(heap, bytes, false);
  if (moved && block) {
    memcpy(moved, block, (size_t)min_i64(header_of(block)->bytes, (i64)bytes));
    heap_free(heap, block);
  }
  return moved;
}

void heap_free(SpillingHeap *heap, void *block) {
  if (!block) {
    return;
  }
  Header header = *header_of(block);
  atomic_fetch_add(header.store.on_disk ? &heap->disk_left : &heap->memory_left, header.bytes);
  if (header.store.data) {
    store_release(&header.store);
  } else {
    free(header_of(block));
  }
}
