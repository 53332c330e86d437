// Host bytes that grow without being copied: anonymous memory, or a map of an unlinked file.
#pragma once

#include "backend.h"

typedef struct {
  char *data;
  i64 capacity;
  bool on_disk;
  int file; // open while an on-disk store can still grow, else -1
} Store;

static const Store EMPTY_STORE = {.file = -1};

// These return 0 or an errno. The contents survive a failure.
int store_grow(Store *store, i64 capacity);
int store_move_to_disk(Store *store, const char *directory, i64 capacity);

// For an empty store that will not grow. A forked child shares this RAM, where it would otherwise
// keep a copy of each page that the parent writes later.
int store_create_shared(Store *store, i64 capacity);

// Bytes free in the directory's file system, or -1 if that is not known.
i64 free_disk_bytes(const char *directory);

// Takes an on-disk store's pages out of this process's resident set. They stay in the file.
void store_evict(const Store *store);
void store_evict_range(const Store *store, i64 offset, i64 bytes);

// Asks the system to start reading a range of an on-disk store.
void store_read_ahead(const Store *store, i64 offset, i64 bytes);

// Gives back what lies past `size`. The store cannot grow afterwards.
void store_seal(Store *store, i64 size);
void store_release(Store *store);
