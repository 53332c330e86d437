#include "store.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/statvfs.h>
#include <unistd.h>

// Linux reads no more for one request than the disk's read-ahead size, and this is its default.
enum { READ_AHEAD_BYTES = 128 << 10 };

static i64 whole_pages(i64 bytes) { return round_up(max_i64(bytes, 1), sysconf(_SC_PAGESIZE)); }

i64 free_disk_bytes(const char *directory) {
  struct statvfs status;
  if (statvfs(directory, &status) != 0 || status.f_blocks == 0) {
    return -1;
  }
  return (i64)status.f_bavail * (i64)status.f_frsize;
}

// Writing through a map to a full disk is SIGBUS, so the blocks are taken first.
static int reserve_blocks(int file, i64 from, i64 to) {
#ifdef __linux__
  int code;
  do {
    code = posix_fallocate(file, from, to - from);
  } while (code == EINTR);
#else
  static const char zeros[1 << 16];
  int code = 0;
  for (i64 at = from; at < to && code == 0;) {
    ssize_t written = pwrite(file, zeros, (size_t)min_i64(sizeof zeros, to - at), at);
    code = written < 0 && errno != EINTR ? errno : 0;
    at += max_i64(written, 0);
  }
#endif
  if (code != 0 && ftruncate(file, from) != 0) { // a failed attempt may hold some blocks
    return errno;
  }
  return code;
}

static void *map_again(const Store *store, size_t capacity) {
#ifdef MREMAP_MAYMOVE
  if (store->data) {
    return mremap(store->data, (size_t)store->capacity, capacity, MREMAP_MAYMOVE);
  }
#endif
  int flags = store->on_disk ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS;
  void *data = mmap(NULL, capacity, PROT_READ | PROT_WRITE, flags, store->file, 0);
  if (data != MAP_FAILED && store->data) {
    if (!store->on_disk) {
      memcpy(data, store->data, (size_t)store->capacity);
    }
    munmap(store->data, (size_t)store->capacity);
  }
  return data;
}

int store_grow(Store *store, i64 capacity) {
  capacity = whole_pages(capacity);
  if (capacity <= store->capacity) {
    return 0;
  }
  int code = store->on_disk ? reserve_blocks(store->file, store->capacity, capacity) : 0;
  if (code != 0) {
    return code;
  }
  void *data = map_again(store, (size_t)capacity);
  if (data == MAP_FAILED) {
    return errno;
  }
#ifdef MADV_HUGEPAGE
  madvise(data, (size_t)capacity, MADV_HUGEPAGE); // page faults are most of the cost of a result
#endif
  store->data = data;
  store->capacity = capacity;
  return 0;
}

int store_create_shared(Store *store, i64 capacity) {
  capacity = whole_pages(capacity);
  void *data =
      mmap(NULL, (size_t)capacity, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) {
    return errno;
  }
  *store = (Store){.data = data, .capacity = capacity, .file = -1};
  return 0;
}

// The file has no name, so nothing is left behind however the process ends.
static int open_unlinked(const char *directory) {
#ifdef O_TMPFILE
  int nameless = open(directory, O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
  if (nameless >= 0) {
    return nameless;
  }
#endif
  char path[PATH_MAX];
  if (snprintf(path, sizeof path, "%s/leantrainer-XXXXXX", directory) >= (int)sizeof path) {
    errno = ENAMETOOLONG;
    return -1;
  }
  int file = mkostemp(path, O_CLOEXEC);
  if (file >= 0) {
    unlink(path);
  }
  return file;
}

int store_move_to_disk(Store *store, const char *directory, i64 capacity) {
  Store moved = {.on_disk = true, .file = open_unlinked(directory)};
  if (moved.file < 0) {
    return errno;
  }
  int code = store_grow(&moved, capacity);
  if (code != 0) {
    store_release(&moved);
    return code;
  }
  if (store->data && moved.data) {
    memcpy(moved.data, store->data, (size_t)min_i64(store->capacity, moved.capacity));
  }
  store_release(store);
  *store = moved;
  return 0;
}

static void advise(const Store *store, i64 offset, i64 bytes, int advice) {
  if (store->on_disk && store->data) {
    i64 start = offset - offset % sysconf(_SC_PAGESIZE);
    madvise(store->data + start, (size_t)(offset + bytes - start), advice);
  }
}

void store_evict(const Store *store) { advise(store, 0, store->capacity, MADV_DONTNEED); }

void store_evict_range(const Store *store, i64 offset, i64 bytes) {
  advise(store, offset, bytes, MADV_DONTNEED);
}

void store_read_ahead(const Store *store, i64 offset, i64 bytes) {
  for (i64 done = 0; store->on_disk && done < bytes; done += READ_AHEAD_BYTES) {
    advise(store, offset + done, min_i64(bytes - done, READ_AHEAD_BYTES), MADV_WILLNEED);
  }
}

void store_seal(Store *store, i64 size) {
  size = whole_pages(size);
  if (size < store->capacity && munmap(store->data + size, (size_t)(store->capacity - size)) == 0) {
    store->capacity = size;
  }
  if (store->file >= 0) {
    int ignored = ftruncate(store->file, store->capacity); // failing only wastes the spare blocks
    (void)ignored;
    close(store->file);
    store->file = -1;
  }
}

void store_release(Store *store) {
  if (store->data) {
    munmap(store->data, (size_t)store->capacity);
  }
  if (store->file >= 0) {
    close(store->file);
  }
  *store = EMPTY_STORE;
}
